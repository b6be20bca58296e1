"""An exclusive write lock on a directory. A killed writer never leaves it locked."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from pipeline.core.errors import ErrorCode, StorageError
from pipeline.storage.paths import (
    Location,
    create_directory,
    is_local,
    list_names,
    read_bytes,
    remove_file,
    translate_io_errors,
    write_bytes,
)
from pipeline.storage.permissions import create_private_file
from pipeline.storage.s3 import is_s3_outage, retry_s3_request, split_s3_path

logger = logging.getLogger(__name__)

_LOCK_NAME = ".lock"
# The kernel releases a killed run's lock shortly after its replacement has started.
_FILE_LOCK_TIMEOUT_S = 2
_HEARTBEAT_INTERVAL_S = 2
_LEASE_TIMEOUT_S = 12
_LEASE_POLL_INTERVAL_S = 0.5
_RELEASED = b"released"
_STAGING_PREFIX = "staging-"


class WriteLock(Protocol):
    """A lock that is held from its construction."""

    def verify(self) -> None:
        """Raise `StorageError` if another run has taken over the directory."""

    def write_file(self, path: Location, content: bytes) -> None:
        """Write a file atomically. After a takeover the write has no effect, even if its request is under way."""

    def remove_file(self, path: Location) -> None:
        """Remove a file if it exists, unless another run has taken over the directory."""

    def release(self) -> None: ...


@contextmanager
def acquire_write_lock(directory: Location) -> Iterator[WriteLock]:
    """Hold a file lock on a local directory, or a lease on an S3 prefix.

    Raises:
        StorageError: With `ErrorCode.LOCK_HELD`, if another run is writing to `directory`.
    """
    with translate_io_errors(directory, "write results to"):
        lock: WriteLock = _LocalLock(directory) if is_local(directory) else _S3Lease(directory)
    try:
        yield lock
    finally:
        lock.release()


def _create_lock_held_error(directory: Location) -> StorageError:
    return StorageError(
        f"another run is writing to {directory}",
        public_message="another run is writing to the results",
        code=ErrorCode.LOCK_HELD,
    )


class _LocalLock:
    def __init__(self, directory: Path) -> None:
        create_directory(directory)
        create_private_file(directory / _LOCK_NAME)
        self._file_lock = FileLock(directory / _LOCK_NAME, thread_local=False)
        try:
            self._file_lock.acquire(timeout=_FILE_LOCK_TIMEOUT_S)
        except Timeout:
            raise _create_lock_held_error(directory) from None

    def verify(self) -> None:
        """The kernel never revokes the lock of a live process."""

    def write_file(self, path: Location, content: bytes) -> None:
        write_bytes(path, content)

    def remove_file(self, path: Location) -> None:
        remove_file(path)

    def release(self) -> None:
        self._file_lock.release()


def _copy_object(source: Any, destination: Any) -> None:
    source_bucket, source_key = split_s3_path(source)
    bucket, key = split_s3_path(destination)
    copy_source = {"Bucket": source_bucket, "Key": source_key}
    destination.fs.call_s3("copy_object", Bucket=bucket, Key=key, CopySource=copy_source)


class _S3Lease:
    """S3 has no locks. The holder is the run that created the highest-numbered object in `.lock/`.

    The holder rewrites that object as a heartbeat. The waiting run measures the timeout on its own clock, so clocks
    need not be synchronized.

    Checking the lease before a PUT would not stop a request that arrives late. So content is uploaded to a staging
    object, and then copied to its key by the server. A new holder deletes all staging objects, which makes every copy
    of an earlier holder fail. This needs no conditional overwrite, which many servers lack.
    """

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._lease_directory = directory / _LOCK_NAME
        self._stop_event = threading.Event()

        previous_names = self._list_lease_names()
        if previous_names and self._has_heartbeat(self._lease_directory / previous_names[-1]):
            raise _create_lock_held_error(directory)
        generation = int(previous_names[-1]) + 1 if previous_names else 1
        self._lease_path = self._lease_directory / f"{generation:012}"
        try:
            write_bytes(self._lease_path, secrets.token_bytes(16), overwrite=False)
        except FileExistsError:
            raise _create_lock_held_error(directory) from None
        # Listed before the check, so that the objects of a later holder are never among them.
        staging_names = [name for name in list_names(self._lease_directory) if name.startswith(_STAGING_PREFIX)]
        self.verify()

        for name in (*staging_names, *previous_names):
            remove_file(self._lease_directory / name)
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._heartbeat_thread.start()

    def verify(self) -> None:
        retry_s3_request(self._verify_once)

    def write_file(self, path: Any, content: bytes) -> None:
        staging_path: Any = self._lease_directory / f"{_STAGING_PREFIX}{secrets.token_hex(16)}"
        write_bytes(staging_path, content)
        # After the upload: a run that takes over later than this check sees the staging object.
        self.verify()
        try:
            retry_s3_request(lambda: _copy_object(staging_path, path))
        except OSError as error:
            if not is_s3_outage(error):
                # Servers report a deleted staging object in different ways.
                self.verify()
            raise
        remove_file(staging_path)

    def remove_file(self, path: Any) -> None:
        def remove_if_held() -> None:
            self._verify_once()
            path.fs.rm_file(path.path)

        # Each attempt checks the lease, since a takeover is most likely during an outage.
        with suppress(FileNotFoundError):
            retry_s3_request(remove_if_held)

    def release(self) -> None:
        self._stop_event.set()
        self._heartbeat_thread.join(_HEARTBEAT_INTERVAL_S)

    def _verify_once(self) -> None:
        lease_names = self._list_lease_names()
        if not lease_names or lease_names[-1] != self._lease_path.name:
            raise _create_lock_held_error(self._directory)

    def _list_lease_names(self) -> list[str]:
        return [name for name in list_names(self._lease_directory) if name.isdigit()]

    def _has_heartbeat(self, lease_path: Location) -> bool:
        try:
            initial_content = read_bytes(lease_path)
            deadline = time.monotonic() + _LEASE_TIMEOUT_S
            while initial_content != _RELEASED and time.monotonic() < deadline:
                time.sleep(_LEASE_POLL_INTERVAL_S)
                content = read_bytes(lease_path)
                if content != initial_content:
                    return content != _RELEASED
        except FileNotFoundError:
            # Only a newer holder removes a lease.
            return True
        return False

    def _send_heartbeats(self) -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = self._stop_event.wait(_HEARTBEAT_INTERVAL_S)
            try:
                self._lease_path.write_bytes(_RELEASED if is_stopped else secrets.token_bytes(16))
            except Exception as error:
                # During an outage, the run's own writes raise the error.
                logger.info("lease heartbeat failed: %r", error)
