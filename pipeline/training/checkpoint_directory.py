"""The files through which a run communicates with its workers and with a later attempt.

ROOT/                     one per output location; see `open_checkpoint_root`
    lock
    scans/                adaptation only: the decoded images
    FINGERPRINT/          one per task; see `CheckpointDirectory`
        initial/          the `InitialState`
        checkpoint.pt     the trainer's state
        progress.jsonl    the metrics of each step of the current attempt
        error.json        the error that ended the run, if a retry would not help
        result/           the finished model
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self

from filelock import FileLock, Timeout

from pipeline.core.errors import ConfigError, ErrorCode, SonofleetError
from pipeline.core.schema import FrozenModel
from pipeline.models.artifact import (
    CHECKPOINT_DIRECTORY_NAME,
    MANIFEST_FILENAME,
    ManifestT,
    Model,
    read_model,
    save_model,
)
from pipeline.storage.local import compute_fingerprint, write_atomically
from pipeline.storage.paths import Location, is_local, write_bytes

CHECKPOINT_FORMAT_VERSION = 2
"""Part of every task's fingerprint, so that checkpoints in another format are ignored."""

_IMAGE_INDICES_FILENAME = "image_indices.json"
_OUTPUT_HASH_LENGTH = 16


def compute_task_fingerprint(settings: object, paths: Iterable[Path]) -> str:
    """Hash the checkpoint format version, the `repr` of `settings` and the content of `paths`."""
    return compute_fingerprint((CHECKPOINT_FORMAT_VERSION, settings), paths)


@dataclass(frozen=True)
class InitialState(Generic[ManifestT]):  # noqa: UP046 - Python 3.12 has no syntax for its default.
    """What a task computes once before step 0, and every worker and every resumed attempt starts from."""

    model: Model[ManifestT]
    image_indices: tuple[int, ...] | None = None
    """The subset of the task's images to train on. None means all of them."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the result of `save`."""
        image_indices = json.loads((directory / _IMAGE_INDICES_FILENAME).read_bytes())
        return cls(read_model(directory), None if image_indices is None else tuple(image_indices))

    @staticmethod
    def is_saved(directory: Path) -> bool:
        """Return whether a call of `save` on `directory` has completed."""
        return (directory / MANIFEST_FILENAME).exists()

    def save(self, directory: Path) -> None:
        """Write the state. The model's manifest is written last, and marks it as complete."""
        write_bytes(directory / _IMAGE_INDICES_FILENAME, json.dumps(self.image_indices).encode())
        save_model(self.model, directory)


class _ErrorRecord(FrozenModel):
    message: str
    public_message: str | None
    code: ErrorCode
    details: tuple[str, ...]


class CheckpointDirectory:
    """The files of one task, in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.initial_state_directory = path / "initial"
        self.checkpoint_path = path / "checkpoint.pt"
        self.progress_path = path / "progress.jsonl"
        self.error_path = path / "error.json"
        self.result_directory = path / "result"

    def has_result(self) -> bool:
        """Return whether the finished model has been saved completely."""
        return (self.result_directory / MANIFEST_FILENAME).exists()

    def save_error(self, error: SonofleetError) -> None:
        """Store an error for `read_error`."""
        record = _ErrorRecord(
            message=error.message, public_message=error.public_message, code=error.code, details=tuple(error.details)
        )
        # The json module escapes the surrogates of an undecodable file name, which pydantic's encoder rejects.
        write_atomically(self.error_path, json.dumps(record.model_dump()).encode())

    def read_error(self) -> SonofleetError | None:
        """Return the stored error, or None if there is none."""
        if not self.error_path.exists():
            return None
        record = _ErrorRecord.model_validate(json.loads(self.error_path.read_bytes()))
        return SonofleetError(
            record.message, public_message=record.public_message, code=record.code, details=record.details
        )


@contextmanager
def open_checkpoint_root(output_location: Location, parent_directory: Path | None = None) -> Iterator[Path]:
    """Create and lock the directory for the checkpoints of the model at `output_location`.

    The directory can contain copies of patient images, so it is deleted on exit, unless the block raised and left a
    run that can be resumed.

    Args:
        output_location: The model directory or model store that the run writes to.
        parent_directory: Where to create the directory. By default, inside a local `output_location`, and in
            `~/.cache/sonofleet` for one on S3.

    Raises:
        ConfigError: Another run holds the lock.
    """
    root = _get_checkpoint_root_path(output_location, parent_directory)
    is_output_new = is_local(output_location) and not output_location.exists()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(root / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ConfigError(f"another run is writing a model to {output_location}", code=ErrorCode.LOCK_HELD) from None

    has_succeeded = False
    try:
        yield root.resolve()
        has_succeeded = True
    finally:
        if has_succeeded or not _has_resumable_run(root):
            shutil.rmtree(root, ignore_errors=True)
            if is_output_new:
                # This succeeds only if no model was written.
                with suppress(OSError):
                    output_location.rmdir()
        lock.release()


def _get_checkpoint_root_path(output_location: Location, parent_directory: Path | None) -> Path:
    if parent_directory is None:
        if is_local(output_location):
            return output_location / CHECKPOINT_DIRECTORY_NAME
        parent_directory = Path.home() / ".cache" / "sonofleet"
    output_hash = hashlib.sha256(str(output_location).encode()).hexdigest()[:_OUTPUT_HASH_LENGTH]
    return parent_directory / f"{CHECKPOINT_DIRECTORY_NAME}-{output_hash}"


def _has_resumable_run(root: Path) -> bool:
    """Return whether any task has saved its initial state or its result."""
    return any(root.glob(f"*/*/{MANIFEST_FILENAME}"))
