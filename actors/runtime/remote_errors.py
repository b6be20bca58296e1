"""Errors as return values. Ray sends the text of a raised exception to the head node, so actors never raise."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.core.errors import SonofleetError, WorkerError, attach_traceback


@dataclass(frozen=True)
class RemoteError:
    """An error that only the caller of the actor method receives. Its traceback is attached as a note."""

    error: SonofleetError


def capture_errors[**P, R](stage: str) -> Callable[[Callable[P, R]], Callable[P, R | RemoteError]]:
    """Decorate an actor method to return a `RemoteError` instead of raising.

    A `SonofleetError` keeps its type. Any other exception becomes a `WorkerError` that names `stage` and the
    exception's type, but not its text, which may quote the file.
    """

    def decorator(method: Callable[P, R]) -> Callable[P, R | RemoteError]:
        @functools.wraps(method)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R | RemoteError:
            try:
                return method(*args, **kwargs)
            except SonofleetError as error:
                return RemoteError(attach_traceback(error))
            except Exception as error:
                worker_error = WorkerError(f"{stage} failed with {type(error).__name__}; see the site's log")
                return RemoteError(attach_traceback(worker_error, error))

        return wrapper

    return decorator


def unwrap_result[R](result: R | RemoteError) -> R:
    """Return the result of a method decorated with `capture_errors`, or raise its error."""
    if isinstance(result, RemoteError):
        raise result.error
    return result
