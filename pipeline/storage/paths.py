"""File operations on a `Location`: a local path or an S3 address."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from pipeline.core.errors import ConfigError, StorageError
from pipeline.storage.backends import LocalBackend, NameFilter, S3Backend, StorageBackend
from pipeline.storage.s3 import classify_s3_error, create_s3_path

if TYPE_CHECKING:
    from typing_extensions import TypeIs
    from upath import UPath

type Location = Path | UPath


def parse_location(address: str | Path, s3_options: Mapping[str, str] | None = None) -> Location:
    """Parse a local path or an `s3://BUCKET/PATH` address.

    Args:
        address: A leading `~` is expanded in a local path.
        s3_options: s3fs options. Without credentials among them, the standard AWS variables apply.

    Raises:
        ConfigError: If `address` has another URL scheme, or no bucket.
    """
    text = str(address)
    if "://" not in text:
        return Path(address).expanduser()
    bucket = text.removeprefix("s3://").partition("/")[0]
    if not text.startswith("s3://") or not bucket:
        raise ConfigError(f"{text} is neither a local path nor an s3://BUCKET/PATH address")
    return create_s3_path(text, s3_options or {})


def is_local(location: Location) -> "TypeIs[Path]":
    """Whether `location` is on the local file system."""
    return isinstance(location, Path)


def _get_backend(location: Location) -> StorageBackend:
    return LocalBackend() if is_local(location) else S3Backend()


def read_bytes(path: Location) -> bytes:
    """Read one complete version of a file, even while another process replaces it."""
    return _get_backend(path).read_bytes(path)


def open_for_reading(path: Location) -> IO[bytes]:
    """Open a file for random access. On S3, only the ranges that are read are downloaded."""
    return _get_backend(path).open_for_reading(path)


def write_bytes(path: Location, content: bytes, *, overwrite: bool = True) -> None:
    """Write a file atomically, creating its parent directories.

    Raises:
        FileExistsError: If `overwrite` is false and another writer created the file first.
    """
    _get_backend(path).write_bytes(path, content, overwrite)


def remove_file(path: Location) -> None:
    """Remove a file if it exists."""
    with suppress(FileNotFoundError):
        _get_backend(path).remove_file(path)


def list_names(directory: Location) -> list[str]:
    """List the sorted names in a directory. A missing directory is empty."""
    try:
        return _get_backend(directory).list_names(directory)
    except FileNotFoundError:
        return []


def has_file(path: Location) -> bool:
    """Whether a file exists. Unlike `exists`, this works under an IAM policy that is limited to a prefix."""
    return _get_backend(path).has_file(path)


def create_directory(directory: Location) -> None:
    """Create a directory and its parents, closed to other users, unless it exists or is on S3."""
    _get_backend(directory).create_directory(directory)


def resolve_address(location: Location) -> str:
    """Return the canonical text of a location: absolute, with links resolved and no trailing slash."""
    return _get_backend(location).resolve_address(location)


@contextmanager
def open_local_copy(location: Location, name_filter: NameFilter = lambda _: True) -> Iterator[Path]:
    """Yield a file or directory as a local path. S3 keys that pass `name_filter` are downloaded to a temporary one.

    Raises:
        StorageError: If the download fails, or `location` has no object.
    """
    with ExitStack() as stack:
        with translate_io_errors(location, "read the data"):
            local_path = stack.enter_context(_get_backend(location).open_local_copy(location, name_filter))
        yield local_path


@contextmanager
def translate_io_errors(location: Location, action: str) -> Iterator[None]:
    """Convert a disk or S3 exception to a one-line `StorageError`, and keep the original as its cause.

    Args:
        location: What is being accessed. Only the private message names it.
        action: Constant text that completes "cannot ...", such as "write results to". It may leave the site.
    """
    try:
        yield
    except Exception as error:
        s3_failure = None if is_local(location) else classify_s3_error(error)
        if s3_failure is None and not isinstance(error, OSError):
            raise
        cause = s3_failure.message if s3_failure else describe_os_error(error)
        raise StorageError(
            f"cannot {action} {location}: {cause}",
            public_message=f"cannot {action.removesuffix(' to')}: {cause}",
            code=s3_failure.code if s3_failure else None,
        ) from error


def describe_os_error(error: BaseException) -> str:
    """Return the system's text for an error number. The exception's own text may name a file."""
    error_number = getattr(error, "errno", None)
    if error_number:
        return os.strerror(error_number)
    return "not found" if isinstance(error, FileNotFoundError) else type(error).__name__
