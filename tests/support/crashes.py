"""Simulate `kill -9` between two writes to a local results directory."""

from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

from pipeline.storage import lock


class SimulatedCrash(BaseException):
    pass


@dataclass
class CrashState:
    remaining_count: int
    has_crashed: bool = False


@contextmanager
def crash_after_operations(operation_count):
    """Let `operation_count` writes and deletions succeed. All later ones raise, so that no cleanup has an effect."""
    state = CrashState(operation_count)

    def wrap_operation(operation):
        def run_or_crash(*args, **kwargs):
            if state.remaining_count == 0:
                state.has_crashed = True
                raise SimulatedCrash
            state.remaining_count -= 1
            return operation(*args, **kwargs)

        return run_or_crash

    wrappers = {name: wrap_operation(getattr(lock, name)) for name in ("write_bytes", "remove_file")}
    with suppress(SimulatedCrash), mock.patch.multiple(lock, **wrappers):
        yield state
