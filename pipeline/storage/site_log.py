"""Logging to files that stay at the site.

Log records may name files, and Ray forwards a process's stdout and stderr to the head node. So records go only to
the node log, which takes warnings and errors, and to the log of the screening run that is in progress.
"""

import logging
import os
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from pipeline.storage.paths import Location, create_directory, is_local, list_names
from pipeline.storage.permissions import PRIVATE_FILE_MODE

logger = logging.getLogger(__name__)

NODE_LOG_VARIABLE = "SONOFLEET_NODE_LOG"
"""Overrides the node log's path. An embedded Ray sets it, since its processes have a temporary HOME."""
DEFAULT_NODE_LOG = "~/.cache/sonofleet/errors.log"

_PROJECT_LOGGERS = ("pipeline", "actors", "jobs")
# These libraries log the tag values that they cannot parse.
_DECODER_LOGGERS = ("pydicom", "highdicom", "PIL", "libav")
_MAX_NODE_LOG_BYTES = 16 * 2**20


class _UTCFormatter(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def __init__(self) -> None:
        super().__init__("%(asctime)s UTC %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")


class _PrivateFileHandler(RotatingFileHandler):
    """Creates its file at the first record, with mode 0600."""

    def __init__(self, path: Path, level: int, max_bytes: int = 0) -> None:
        super().__init__(
            path, maxBytes=max_bytes, backupCount=1, encoding="utf-8", errors="backslashreplace", delay=True
        )
        self.setLevel(level)
        self.setFormatter(_UTCFormatter())

    def _open(self):  # type: ignore[no-untyped-def]
        _create_owner_only_file(Path(self.baseFilename))
        return super()._open()

    def close(self) -> None:
        # On a full disk, the final flush would hide the error that stopped the run.
        with suppress(OSError):
            super().close()

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Drop the record. The default would print it to stderr."""


def _create_owner_only_file(path: Path) -> None:
    """A traceback can quote a tag value, so a log is not shared with the directory's group."""
    create_directory(path.parent)
    path.touch(PRIVATE_FILE_MODE)


def get_node_log_path() -> Path:
    """Return the path of this node's log."""
    return Path(os.environ.get(NODE_LOG_VARIABLE) or DEFAULT_NODE_LOG).expanduser()


def configure_logging() -> None:
    """Send warnings to the node log, and keep all project and decoder records off stderr.

    Every command, actor and training worker calls this first. Further calls have no effect.
    """
    project_loggers = [logging.getLogger(name) for name in _PROJECT_LOGGERS]
    if not project_loggers[0].propagate:
        return
    node_handler = _PrivateFileHandler(get_node_log_path(), logging.WARNING, _MAX_NODE_LOG_BYTES)
    for project_logger in project_loggers:
        project_logger.propagate = False
        project_logger.setLevel(logging.INFO)
        project_logger.addHandler(node_handler)
    for name in _DECODER_LOGGERS:
        decoder_logger = logging.getLogger(name)
        decoder_logger.propagate = False
        decoder_logger.addHandler(logging.NullHandler())


@contextmanager
def open_run_log(results_directory: Location) -> Iterator[None]:
    """Write this process's records to `logs/TIME.log` in `results_directory`, and to no other file, until exit.

    An exception that ends the block is logged with its traceback. On S3, which cannot append, the log is uploaded at
    exit. A log that cannot be written never fails the run.
    """
    log_path = results_directory / "logs" / f"{_format_timestamp(datetime.now(UTC))}.log"
    with ExitStack() as stack:
        if is_local(log_path):
            local_path = log_path
        else:
            local_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sonofleet-")), "run.log")
            stack.callback(_upload_log, local_path, log_path)
        handler = _PrivateFileHandler(local_path, logging.INFO)
        stack.callback(handler.close)
        for name in _PROJECT_LOGGERS:
            stack.enter_context(_redirect_logger(logging.getLogger(name), handler))
        try:
            yield
        except (Exception, KeyboardInterrupt):
            logger.exception("the run stopped")
            raise


@contextmanager
def _redirect_logger(target: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    previous_handlers = target.handlers
    previous_level = target.level
    target.handlers = [handler]
    target.setLevel(handler.level)
    try:
        yield
    finally:
        target.handlers = previous_handlers
        target.setLevel(previous_level)


def _upload_log(local_path: Path, log_path: Location) -> None:
    with suppress(Exception):
        _write_once(log_path, local_path.read_bytes())


def _write_once(path: Location, content: bytes) -> None:
    """Write without retrying, since the run may have just stopped after retrying through an outage."""
    if is_local(path):
        _create_owner_only_file(path)
    path.write_bytes(content)


def save_error_at_site(error: BaseException, results_directory: Location | None = None) -> str:
    """Store the full text of an error that ends a command, for when the command's output leaves the site.

    It goes to `errors/` in `results_directory` if that holds results, and otherwise to the node log.

    Returns:
        Constant text that says where it is stored.
    """
    now = datetime.now(UTC)
    entry = f"{now:%Y-%m-%d %H:%M:%S} UTC {''.join(traceback.format_exception(error))}"
    content = entry.encode(errors="backslashreplace")
    # The results store itself may be what failed.
    with suppress(Exception):
        if results_directory is not None and list_names(results_directory / "setups"):
            error_path = results_directory / "errors" / f"{_format_timestamp(now)}.txt"
            _write_once(error_path, content)
            return "details in errors/ beside its results"
    with suppress(OSError):
        node_log_path = get_node_log_path()
        _create_owner_only_file(node_log_path)
        with node_log_path.open("ab") as file:
            file.write(content)
        return f"details in {DEFAULT_NODE_LOG} on its node"
    return "the details could not be stored"


def _format_timestamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H%M%S.%f}"
