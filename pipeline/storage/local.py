"""Atomic writes and content fingerprints on the local file system."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from pipeline.storage.permissions import create_private_file

PARTIAL_SUFFIX = ".partial"
"""Suffix of the temporary file that a crash during `write_atomically` can leave behind."""


def write_atomically(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write a file so that a reader, even after a crash, sees all of `content` or none.

    Raises:
        FileExistsError: If `path` exists and `overwrite` is false.
    """
    # The leading dot hides the incomplete file from Parquet readers.
    partial_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        create_private_file(partial_path)
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            partial_path.replace(path)
        else:
            path.hardlink_to(partial_path)
    finally:
        partial_path.unlink(missing_ok=True)


def compute_fingerprint(settings: object, paths: Iterable[Path]) -> str:
    """Hash the `repr` of `settings` and the content of `paths`. File names and timestamps do not count."""
    digest = hashlib.sha256(ascii(settings).encode())
    for path in dict.fromkeys(paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
