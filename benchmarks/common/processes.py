"""Measure the wall time and peak memory of commands, including all their child processes. Linux only."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

_MEMORY_SAMPLE_INTERVAL_S = 2


@dataclass(frozen=True)
class Command:
    """A `python -m` invocation.

    Attributes:
        arguments: The module name and its arguments. Each is converted with `str`.
        cpu_ids: The cores to pin it to. Empty means all.
        environment: Variables to set in addition to this process's.
        expected_exit_status: Any other status is an error.
    """

    arguments: Sequence[object]
    cpu_ids: Sequence[int] = ()
    environment: Mapping[str, str] | None = None
    expected_exit_status: int = 0


@dataclass(frozen=True)
class ResourceUsage:
    """Wall time, and the peak proportional set size (PSS) summed over all processes.

    Memory is sampled, so it is 0 for a run shorter than the sampling interval.
    """

    duration_s: float
    peak_memory_mb: float


def measure_commands(*commands: Command) -> ResourceUsage:
    """Run the commands concurrently, and measure them together.

    Raises:
        RuntimeError: A command exited with an unexpected status. The message includes the commands' output.
    """
    with tempfile.TemporaryFile("a+", errors="backslashreplace") as log_file:
        start_time = time.monotonic()
        processes = [_start_process(command, log_file.fileno()) for command in commands]
        peak_memory_bytes = _wait_and_sample_memory(processes)
        duration_s = time.monotonic() - start_time
        for command, process in zip(commands, processes, strict=True):
            if process.returncode != command.expected_exit_status:
                log_file.seek(0)
                raise RuntimeError(f"{process.args} exited with status {process.returncode}:\n{log_file.read()}")
    return ResourceUsage(duration_s, peak_memory_bytes / 1e6)


def get_cpu_ids() -> list[int]:
    """Return the cores that this process may run on."""
    return sorted(os.sched_getaffinity(0))


def _start_process(command: Command, output_descriptor: int) -> psutil.Popen:
    argv = [sys.executable, "-m", *map(str, command.arguments)]
    if command.cpu_ids:
        argv = ["taskset", "-c", ",".join(map(str, command.cpu_ids)), *argv]
    environment = {**os.environ, **(command.environment or {})}
    return psutil.Popen(argv, stdout=output_descriptor, stderr=subprocess.STDOUT, env=environment)


def _wait_and_sample_memory(processes: Sequence[psutil.Process]) -> int:
    """Wait for all processes to exit, and return the peak PSS in bytes of them and their descendants."""
    peak_bytes = 0
    running = list(processes)
    while running:
        _, running = psutil.wait_procs(running, timeout=_MEMORY_SAMPLE_INTERVAL_S)
        # A process can exit between listing and reading. That sample is dropped.
        with suppress(psutil.Error):
            descendants = itertools.chain.from_iterable(process.children(recursive=True) for process in running)
            total_bytes = sum(process.memory_full_info().pss for process in (*running, *descendants))
            peak_bytes = max(peak_bytes, total_bytes)
    return peak_bytes
