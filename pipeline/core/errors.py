"""The exception hierarchy, and the part of an error that may leave a site.

The type tells a caller what to do: an `InputError` fails one file, and every other error ends the command. The
`ErrorCode` tells it why, so no code has to inspect a message.
"""

import traceback
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import ClassVar


class ErrorCode(StrEnum):
    """Machine-readable cause of an error. Codes may leave a site."""

    # Configuration and data.
    INVALID_CONFIG = auto()
    INVALID_DATA = auto()
    MISSING_DEPENDENCY = auto()
    UNSUPPORTED_FORMAT_VERSION = auto()

    # One input file.
    UNSUPPORTED_FILE = auto()
    NO_SCAN = auto()
    FILE_UNREADABLE = auto()
    FILE_CHANGED = auto()
    FILE_EMPTY = auto()
    DECODE_FAILED = auto()
    DECODE_TIMEOUT = auto()
    LIMIT_EXCEEDED = auto()
    OUT_OF_MEMORY = auto()
    READER_CRASHED = auto()
    DETECTOR_CRASHED = auto()
    DETECTOR_TIMEOUT = auto()

    # Storage.
    STORAGE_FAILED = auto()
    STORAGE_UNAVAILABLE = auto()
    CREDENTIALS_MISSING = auto()
    CREDENTIALS_REJECTED = auto()
    CERTIFICATE_UNTRUSTED = auto()
    LOCK_HELD = auto()
    DETECTIONS_LOST = auto()

    # Compute.
    CLUSTER_FAILED = auto()
    CLUSTER_UNAVAILABLE = auto()
    UNSCHEDULABLE = auto()
    DEVICE_FAILED = auto()
    WORKER_FAILED = auto()
    INTERNAL = auto()


class SonofleetError(Exception):
    """Base class of every error whose message is written for the user.

    Args:
        message: One line that names the cause. It may name a site's files unless the class `is_public`.
        public_message: Text that may leave the site: constants, counts and opaque ids only.
        code: The cause, if it is more specific than the class's `default_code`.
        details: Further lines, if there are several causes.
    """

    default_code: ClassVar[ErrorCode] = ErrorCode.INTERNAL
    is_public: ClassVar[bool] = False
    """Whether every message of this class is free of site data, and so is its own `public_message`."""

    def __init__(
        self,
        message: str,
        *,
        public_message: str | None = None,
        code: ErrorCode | None = None,
        details: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.message = message
        self.public_message = message if self.is_public else public_message
        self.code = code or self.default_code
        self.details = details

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.details])


class ConfigError(SonofleetError):
    """A flag, a YAML file or a model is invalid. The message holds only constants and what an operator typed."""

    default_code = ErrorCode.INVALID_CONFIG
    is_public = True


class DataError(SonofleetError):
    """Labels, stored results or a set of images cannot be used. The message may name the site's files."""

    default_code = ErrorCode.INVALID_DATA


class InputError(SonofleetError):
    """One input file cannot be screened; the run continues. The message never names the file or its content."""

    default_code = ErrorCode.DECODE_FAILED


class UnsupportedInputError(InputError):
    """One input file is intact but is not an ultrasound image, so it is skipped instead of failed."""

    default_code = ErrorCode.UNSUPPORTED_FILE


class InfrastructureError(SonofleetError):
    """Storage, the cluster or a worker failed. No input file is at fault, so none is marked as failed."""


class StorageError(InfrastructureError):
    """A disk or S3 operation failed. The message may name a path."""

    default_code = ErrorCode.STORAGE_FAILED


class DeviceError(InfrastructureError):
    """A model cannot run on its device at all. The message quotes the library's exception."""

    default_code = ErrorCode.DEVICE_FAILED


class ClusterError(InfrastructureError):
    """Ray cannot be started, reached or used."""

    default_code = ErrorCode.CLUSTER_FAILED
    is_public = True


class UnschedulableError(ClusterError):
    """The cluster has no node, or no free resources, for a site's work."""

    default_code = ErrorCode.UNSCHEDULABLE


class WorkerError(InfrastructureError):
    """An actor or a training worker crashed or raised an unexpected exception."""

    default_code = ErrorCode.WORKER_FAILED
    is_public = True


def get_public_message(error: BaseException) -> str:
    """Describe an exception in text that may leave the site.

    The text of a third-party exception may quote a path or a tag value, so only its type is reported.
    """
    if isinstance(error, SonofleetError):
        return error.public_message or f"error {error.code}, whose message names the site's files"
    return f"an unexpected {type(error).__name__}"


def attach_traceback[E: BaseException](error: E, origin: BaseException | None = None) -> E:
    """Store the traceback of `origin`, by default of `error` itself, as a note on `error`.

    Pickling drops an exception's traceback and cause but keeps its notes. So an error that an actor returns can still
    be logged in full by the site coordinator. `str(error)` is unchanged.
    """
    error.add_note("".join(traceback.format_exception(origin or error)))
    return error


def create_internal_input_error(stage: str, cause: Exception) -> InputError:
    """Wrap an unexpected exception that one file triggered in `stage`, so that it fails that file only."""
    error = InputError(f"{stage} failed with {type(cause).__name__}", code=ErrorCode.INTERNAL)
    return attach_traceback(error, cause)


def create_device_error(network_name: str, device_type: str, error: Exception) -> DeviceError:
    """Return the error for a network that cannot run on any image. Only the type of `error` may leave the site."""
    summary = f"{network_name} cannot run on {device_type}: {type(error).__name__}"
    first_line = str(error).partition("\n")[0]
    return DeviceError(f"{summary}: {first_line}", public_message=summary)
