"""File access that all annotation formats share."""

import os
from pathlib import Path

from pipeline.core.errors import DataError
from pipeline.storage.paths import describe_os_error

MAX_ANNOTATION_FILE_BYTES = 2**30
# Hidden files, and the metadata directory that macOS adds to a ZIP archive.
_IGNORED_NAME_PREFIXES = (".", "__MACOSX")


def read_annotation_bytes(path: Path) -> bytes:
    """Read a whole file. Raises `DataError` if it is unreadable or larger than `MAX_ANNOTATION_FILE_BYTES`."""
    try:
        if path.stat().st_size > MAX_ANNOTATION_FILE_BYTES:
            raise DataError(f"{path}: label files are limited to {MAX_ANNOTATION_FILE_BYTES // 2**30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read the labels {path}: {describe_os_error(error)}") from error


def read_annotation_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark. Raises `DataError` for another encoding."""
    try:
        return read_annotation_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_name_list(path: Path) -> list[str]:
    """Read the lines of a subset's list, without blank lines, surrounding spaces and quotes."""
    names = (line.strip().strip('"') for line in read_annotation_text(path).splitlines())
    return [name for name in names if name]


def is_existing_path(path: Path) -> bool:
    """Test a path from a label file, which may be too long, invalid, or in another user's directory."""
    # Before Python 3.14, `Path.exists` raises in those cases.
    return os.path.exists(path)  # noqa: PTH110


def list_visible_files(directory: Path) -> list[Path]:
    """List the files below `directory`, recursively and sorted, without those that macOS and editors leave."""
    visible_paths = []
    for path in directory.rglob("*"):
        is_ignored = any(part.startswith(_IGNORED_NAME_PREFIXES) for part in path.relative_to(directory).parts)
        if not is_ignored and path.is_file():
            visible_paths.append(path)
    return sorted(visible_paths)
