"""Input sources: list the files of an input, and provide each one as a local path.

To add a kind of source, subclass `InputSource` and return it from `create_input_source`.
"""

import errno
import os
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import DataError, ErrorCode, InputError, UnsupportedInputError
from pipeline.data.decoders.file_types import (
    HEADER_SIZE_BYTES,
    detect_file_type,
    get_file_type_by_suffix,
    require_file_type,
)
from pipeline.data.decoders.limits import check_file_size
from pipeline.storage.paths import Location, describe_os_error, is_local, translate_io_errors
from pipeline.storage.s3 import (
    get_outage_timeout_s,
    get_s3_error_code,
    has_invalid_credentials,
    is_s3_outage,
    list_s3_objects,
    retry_s3_request,
    split_s3_path,
)

if TYPE_CHECKING:
    from upath import UPath

# Browsers and transfer tools use these suffixes until a copy is complete.
_PARTIAL_FILE_SUFFIXES = (".part", ".partial", ".filepart", ".crdownload")
# Hadoop and some S3 clients create an empty object with this suffix for each directory.
_DIRECTORY_MARKER_SUFFIX = "_$folder$"
_HIDDEN_REASON = "hidden file or directory"


@dataclass(frozen=True, slots=True)
class InputFile:
    """One entry of a listing.

    Attributes:
        name: The path relative to the source's directory, with forward slashes.
        size_bytes: The size of the content.
        modified_at: The modification time, as a POSIX timestamp.
        signature: Text that changes whenever the file does.
        error: Why the file is skipped or failed, if that is known without opening it.
    """

    name: str
    size_bytes: int = 0
    modified_at: float = 0
    signature: str = ""
    error: InputError | None = None

    @property
    def source(self) -> str:
        """The value of the `source` column. Parquet strings are UTF-8, so other bytes in `name` are escaped."""
        if self.name.isascii():
            return self.name
        return os.fsencode(self.name).decode(errors="backslashreplace")

    @property
    def suffix(self) -> str:
        """The extension, with its dot."""
        return PurePosixPath(self.name).suffix


class InputSource(ABC):
    """A directory of input files. Instances are pickled to reader actors, so they hold no open resources."""

    @property
    @abstractmethod
    def directory(self) -> Location:
        """The location to which file names are relative."""

    @property
    def address(self) -> str:
        """The text that identifies this source in stored results."""
        return str(self.directory).rstrip("/") or "/"

    @property
    @abstractmethod
    def is_remote(self) -> bool:
        """Whether opening a file waits for the network."""

    @property
    @abstractmethod
    def outage_timeout_s(self) -> float:
        """How long `open_file` retries a request while the server is unavailable."""

    @abstractmethod
    def list_files(self, exclude: Location | None = None) -> "InputListing":
        """List all files recursively, without opening any. A location that is a file lists as that one file.

        Args:
            exclude: A directory to omit, such as a results directory inside the input.

        Raises:
            StorageError: If the location is missing or cannot be listed.
        """

    @abstractmethod
    def read_header(self, file: InputFile) -> bytes:
        """Read the first `HEADER_SIZE_BYTES` of a file, in one attempt. I/O errors are not translated."""

    @abstractmethod
    def open_file(self, file: InputFile) -> AbstractContextManager[Path]:
        """Provide a file as a local path, which is valid until the context exits.

        Raises:
            InputError: If this one file cannot be fetched, or is rejected before its download.
            StorageError: If the source as a whole is unavailable.
        """


@dataclass(frozen=True)
class InputListing:
    """The files of an input.

    Attributes:
        source: The source from which to read `files`. If the input is one file, this is its parent directory.
        files: Every entry, including those that will be skipped.
        is_directory: Whether the input is the whole directory, and not one file in it.
    """

    source: InputSource
    files: list[InputFile]
    is_directory: bool

    def require_supported_files(self) -> None:
        """Raise `DataError` if every file would be skipped, which suggests a wrong input path."""
        if not any(self._is_candidate_file(file) for file in self.files):
            raise DataError(
                f"no images, videos or DICOM files in {self.source.directory}",
                public_message="the input contains no images, videos or DICOM files",
            )

    def _is_candidate_file(self, file: InputFile) -> bool:
        """An unreadable file counts as supported, so that the run reports why it failed."""
        if file.error is not None:
            return not isinstance(file.error, UnsupportedInputError)
        if get_file_type_by_suffix(file.suffix) is not None:
            return True
        if not file.size_bytes:
            return False
        try:
            header = self.source.read_header(file)
        except OSError:
            return True
        return detect_file_type(header) is not None


def create_input_source(location: Location) -> InputSource:
    """Return the source for a local or S3 location. No I/O is done."""
    return LocalSource(location) if is_local(location) else S3Source(location)


class LocalSource(InputSource):
    """A directory on a local or mounted file system. Symbolic links are followed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def directory(self) -> Path:
        return self._path

    @property
    def is_remote(self) -> bool:
        return False

    @property
    def outage_timeout_s(self) -> float:
        return 0

    def list_files(self, exclude: Location | None = None) -> InputListing:
        with translate_io_errors(self._path, "read the input"):
            if not stat.S_ISDIR(self._path.stat().st_mode):
                file = _describe_local_file(self._path, self._path.name)
                return InputListing(LocalSource(self._path.parent.resolve()), [file], is_directory=False)
            excluded_path = exclude.resolve() if exclude is not None and is_local(exclude) else None
            files = list(_walk_directory(self._path, excluded_path))
            return InputListing(LocalSource(self._path.resolve()), files, is_directory=True)

    def read_header(self, file: InputFile) -> bytes:
        with (self._path / file.name).open("rb") as stream:
            return stream.read(HEADER_SIZE_BYTES)

    def open_file(self, file: InputFile) -> AbstractContextManager[Path]:
        return nullcontext(self._path / file.name)


def _walk_directory(root: Path, excluded_path: Path | None) -> Iterator[InputFile]:
    """Yield the entries below `root`, visiting each real directory once."""
    # A link to an ancestor of `root` would list files that lie outside the input.
    visited_paths = set(root.resolve().parents)
    pending_directories = [""]
    # Links are visited last, so that a directory is listed under its real name if that is inside `root`.
    pending_links: list[str] = []
    while pending_directories or pending_links:
        directory_name = pending_directories.pop() if pending_directories else pending_links.pop(0)
        real_path = (root / directory_name).resolve()
        if real_path == excluded_path:
            continue
        if real_path in visited_paths:
            yield InputFile(directory_name, error=UnsupportedInputError("link to a directory that is already listed"))
            continue
        visited_paths.add(real_path)

        try:
            with os.scandir(real_path) as unsorted_entries:
                entries = sorted(unsorted_entries, key=lambda entry: entry.name)
        except OSError as error:
            if not directory_name:
                raise
            yield InputFile(directory_name, error=_wrap_os_error("cannot list the directory", error))
            continue

        for entry in entries:
            name = f"{directory_name}/{entry.name}" if directory_name else entry.name
            if entry.name.startswith("."):
                if Path(entry) != excluded_path:
                    yield InputFile(name, error=UnsupportedInputError(_HIDDEN_REASON))
            elif not _is_directory(entry):
                yield _describe_local_file(entry, name)
            elif entry.is_symlink():
                pending_links.append(name)
            else:
                pending_directories.append(name)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _describe_local_file(entry: Path | os.DirEntry[str], name: str) -> InputFile:
    try:
        status = entry.stat()
    except OSError as error:
        return InputFile(name, error=_wrap_os_error("cannot open the file", error))
    if not stat.S_ISREG(status.st_mode):
        return InputFile(name, error=UnsupportedInputError("not a regular file"))
    signature = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return InputFile(name, status.st_size, status.st_mtime, signature, _get_file_name_error(name))


class S3Source(InputSource):
    """A prefix of an S3 bucket."""

    def __init__(self, path: "UPath") -> None:
        self._path = path
        # Includes the bucket, as s3fs expects.
        self._prefix = path.path.rstrip("/")

    @property
    def directory(self) -> "UPath":
        return self._path

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def outage_timeout_s(self) -> float:
        return get_outage_timeout_s()

    def list_files(self, exclude: Location | None = None) -> InputListing:
        with translate_io_errors(self._path, "read the input"):
            objects = list_s3_objects(self._path, recursive=True)
            single_file = None if objects else self._describe_single_object()
        if single_file:
            return InputListing(S3Source(self._path.parent), [single_file], is_directory=False)

        excluded_prefixes = () if exclude is None or is_local(exclude) else (exclude.path.rstrip("/") + "/",)
        directory_names = {name.rpartition("/")[0] for name in objects}
        files = []
        for name, entry in sorted(objects.items()):
            # Clients mark a directory with an empty object, named with or without a trailing slash.
            is_directory_marker = name.endswith("/") or (not entry["Size"] and name in directory_names)
            if not is_directory_marker and not f"{self._prefix}/{name}".startswith(excluded_prefixes):
                files.append(_describe_s3_object(name, entry))
        return InputListing(self, files, is_directory=True)

    def _describe_single_object(self) -> InputFile | None:
        """Return the object whose key is this source's path, if there is one."""
        bucket, key = split_s3_path(self._path)
        if not key:
            return None
        try:
            response = self._path.fs.call_s3("head_object", Bucket=bucket, Key=key)
        except (FileNotFoundError, PermissionError):
            # The listing has succeeded, so a denial means that the key is outside the policy for `PREFIX/*`.
            return None
        return _describe_s3_object(key.rpartition("/")[2], response | {"Size": response["ContentLength"]})

    def read_header(self, file: InputFile) -> bytes:
        byte_count = min(HEADER_SIZE_BYTES, file.size_bytes)
        if not byte_count:
            return b""
        return bytes(self._path.fs.cat_file(self._get_key(file), start=0, end=byte_count))

    @contextmanager
    def open_file(self, file: InputFile) -> Iterator[Path]:
        # Decoders need random access, so the object is downloaded first.
        local_suffix = file.suffix if get_file_type_by_suffix(file.suffix) else ""
        with tempfile.TemporaryDirectory(prefix="sonofleet-") as temporary_directory:
            local_path = Path(temporary_directory, f"input{local_suffix}")
            with translate_io_errors(self._path, "read the input"):
                self._download_file(file, local_path)
            yield local_path

    def _download_file(self, file: InputFile, local_path: Path) -> None:
        try:
            if get_file_type_by_suffix(file.suffix) is None:
                # The header is enough to skip an unrelated object of any size.
                require_file_type(retry_s3_request(lambda: self.read_header(file)), file.suffix)
            check_file_size(file.size_bytes)
            retry_s3_request(lambda: self._path.fs.get_file(self._get_key(file), str(local_path)))
        except OSError as error:
            # A full temporary directory, like an outage, is not this file's fault.
            if is_s3_outage(error) or has_invalid_credentials(error) or error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            if get_s3_error_code(error) == "InvalidObjectState":
                message = "the object is in an archive storage class; restore it"
                raise InputError(message, code=ErrorCode.FILE_UNREADABLE) from error
            if isinstance(error, PermissionError):
                # Raises if access to the whole input has been revoked.
                retry_s3_request(lambda: list_s3_objects(self._path, recursive=False, max_count=1))
            raise _wrap_os_error("cannot fetch the file", error) from error

    def _get_key(self, file: InputFile) -> str:
        # Joined as text: a key may contain `//` or `..`, which a path object would normalize.
        return f"{self._prefix}/{file.name}"


def _describe_s3_object(name: str, metadata: dict[str, Any]) -> InputFile:
    etag = metadata.get("ETag", "").strip('"')
    signature = f"{metadata['Size']}:{etag}"
    is_hidden = any(part.startswith(".") for part in name.split("/"))
    error = UnsupportedInputError(_HIDDEN_REASON) if is_hidden else _get_file_name_error(name)
    return InputFile(name, metadata["Size"], metadata["LastModified"].timestamp(), signature, error)


def _get_file_name_error(name: str) -> InputError | None:
    if name.lower().endswith(_PARTIAL_FILE_SUFFIXES):
        return UnsupportedInputError("still being copied")
    if name.endswith(_DIRECTORY_MARKER_SUFFIX):
        return UnsupportedInputError("directory marker")
    return None


def _wrap_os_error(summary: str, cause: OSError) -> InputError:
    error = InputError(f"{summary}: {describe_os_error(cause)}", code=ErrorCode.FILE_UNREADABLE)
    error.__cause__ = cause
    return error
