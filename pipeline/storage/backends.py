"""The operations in which a local disk and S3 differ. Callers use the functions of `pipeline.storage.paths`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from pipeline.core.errors import SonofleetError
from pipeline.storage.local import write_atomically
from pipeline.storage.permissions import create_private_directory
from pipeline.storage.s3 import list_s3_objects, retry_s3_request, split_s3_path

if TYPE_CHECKING:
    from upath import UPath

type NameFilter = Callable[[str], bool]


class StorageBackend(Protocol):
    """`pipeline.storage.paths` documents each operation."""

    def read_bytes(self, path: Any) -> bytes: ...

    def open_for_reading(self, path: Any) -> IO[bytes]: ...

    def write_bytes(self, path: Any, content: bytes, overwrite: bool) -> None: ...

    def remove_file(self, path: Any) -> None: ...

    def list_names(self, directory: Any) -> list[str]: ...

    def has_file(self, path: Any) -> bool: ...

    def create_directory(self, directory: Any) -> None: ...

    def resolve_address(self, path: Any) -> str: ...

    def open_local_copy(self, path: Any, name_filter: NameFilter) -> AbstractContextManager[Path]: ...


class LocalBackend:
    def read_bytes(self, path: Path) -> bytes:
        return path.read_bytes()

    def open_for_reading(self, path: Path) -> IO[bytes]:
        return path.open("rb")

    def write_bytes(self, path: Path, content: bytes, overwrite: bool) -> None:
        self.create_directory(path.parent)
        write_atomically(path, content, overwrite=overwrite)

    def remove_file(self, path: Path) -> None:
        path.unlink()

    def list_names(self, directory: Path) -> list[str]:
        return sorted(child.name for child in directory.iterdir())

    def has_file(self, path: Path) -> bool:
        return path.is_file()

    def create_directory(self, directory: Path) -> None:
        create_private_directory(directory)

    def resolve_address(self, path: Path) -> str:
        return str(path.resolve())

    def open_local_copy(self, path: Path, name_filter: NameFilter) -> AbstractContextManager[Path]:
        return nullcontext(path)


class S3Backend:
    def read_bytes(self, path: "UPath") -> bytes:
        # One request: a file object fails if the object is replaced between opening and reading.
        return bytes(path.fs.cat_file(path.path))

    def open_for_reading(self, path: "UPath") -> IO[bytes]:
        # Without read-ahead, a Parquet reader fetches only the requested columns.
        return path.open("rb", cache_type="none")

    def write_bytes(self, path: "UPath", content: bytes, overwrite: bool) -> None:
        mode = "overwrite" if overwrite else "create"
        try:
            retry_s3_request(lambda: path.fs.pipe_file(path.path, content, mode=mode))
        except OSError:
            # Servers report a lost race in different ways, and a retry can conflict with its own first attempt.
            if overwrite or not self.has_file(path):
                raise
            if self.read_bytes(path) != content:
                raise FileExistsError from None

    def remove_file(self, path: "UPath") -> None:
        retry_s3_request(lambda: path.fs.rm_file(path.path))

    def list_names(self, directory: "UPath") -> list[str]:
        return sorted({name.rstrip("/") for name in list_s3_objects(directory, recursive=False)})

    def has_file(self, path: "UPath") -> bool:
        # Under an IAM policy that is limited to a prefix, a HEAD request for a missing key is answered with 403.
        bucket, key = split_s3_path(path)
        response = path.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        return any(entry["Key"] == key for entry in response.get("Contents", ()))

    def create_directory(self, directory: "UPath") -> None:
        """S3 has no directories: a prefix exists once it has an object."""

    def resolve_address(self, path: "UPath") -> str:
        return str(path).rstrip("/")

    @contextmanager
    def open_local_copy(self, path: "UPath", name_filter: NameFilter) -> Iterator[Path]:
        prefix = path.path.rstrip("/")
        keys = [key for key in path.fs.find(prefix) if not key.endswith("/") and ".." not in key.split("/")]
        if not keys:
            raise FileNotFoundError
        selected_keys = [key for key in keys if name_filter(key)]
        with tempfile.TemporaryDirectory(prefix="sonofleet-") as temporary_directory:
            local_path = Path(temporary_directory, prefix.rpartition("/")[2])
            if selected_keys:
                path.fs.get(selected_keys, [f"{local_path}{key.removeprefix(prefix)}" for key in selected_keys])
            try:
                yield local_path
            except SonofleetError as error:
                # The user knows the S3 address, not the temporary path.
                error.message = error.message.replace(str(local_path), f"s3://{prefix}")
                raise
