"""Read named columns from a CSV file as spreadsheet programs save it: any delimiter, encoding and title rows."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from pipeline.core.class_names import normalize_class_name
from pipeline.core.errors import DataError
from pipeline.data.annotations.files import read_annotation_text
from pipeline.data.annotations.types import InvalidAnnotationsError

_DELIMITERS = (",", ";", "\t", "|")
# Spreadsheets may have title rows above the header.
_MAX_TITLE_LINES = 20


class Row(NamedTuple):
    """The stripped cells of the requested columns. A cell that the line lacks is empty."""

    line_number: int
    cells: tuple[str, ...]


def read_image_labels(
    path: Path, column_name: str, parse_label: Callable[[str], str | None], hint: str
) -> dict[str, str]:
    """Read one label for each `file_name`.

    Args:
        path: The CSV file.
        column_name: The column of the labels.
        parse_label: Returns the label that a cell spells, or None if it is invalid.
        hint: The valid spellings, for the error message.

    Returns:
        The label of each image, keyed by its file name with forward slashes.

    Raises:
        InvalidAnnotationsError: If a row is incomplete, has an invalid label, or contradicts another.
        DataError: If the file is unreadable, or has no header or no rows.
    """
    labels_by_name: dict[str, str] = {}
    errors = []
    for line_number, (file_name, text) in read_columns(path, ("file_name", column_name)):
        label = parse_label(text)
        if not file_name:
            errors.append(f"line {line_number}: file_name is empty")
        elif label is None:
            errors.append(f"line {line_number}: {column_name} is '{text}' for {file_name}; write {hint}")
        else:
            first_label = labels_by_name.setdefault(PureWindowsPath(file_name).as_posix(), label)
            if first_label != label:
                errors.append(f"line {line_number}: {file_name} is listed as both {first_label} and {label}")
    if errors:
        raise InvalidAnnotationsError(path, errors)
    if not labels_by_name:
        raise DataError(f"{path} lists no images")
    return labels_by_name


def read_columns(path: Path, column_names: Sequence[str]) -> list[Row]:
    """Return the rows below the header, without empty rows and repetitions of the header.

    The delimiter is the first one that yields a header. Names are compared after `normalize_class_name`.

    Raises:
        DataError: If the file is unreadable, or no header has each of `column_names` once.
    """
    text = read_annotation_text(path)
    keys = _normalize_cells(column_names)
    for delimiter in _DELIMITERS:
        rows = _parse_rows(text, delimiter, keys, path)
        if rows is not None:
            return [row for row in rows if any(row.cells) and _normalize_cells(row.cells) != keys]
    raise DataError(
        f"{path} needs a header row with the columns {' and '.join(column_names)}, once each, saved as UTF-8"
    )


def _parse_rows(text: str, delimiter: str, keys: list[str], path: Path) -> list[Row] | None:
    """Return None if `delimiter` yields no header."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            header = _normalize_cells(cells)
            if all(header.count(key) == 1 for key in keys):
                indices = [header.index(key) for key in keys]
                return [Row(reader.line_num, _select_cells(row_cells, indices)) for row_cells in reader]
            if reader.line_num > _MAX_TITLE_LINES:
                break
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from error
    return None


def _normalize_cells(cells: Sequence[str]) -> list[str]:
    return [normalize_class_name(cell) for cell in cells]


def _select_cells(cells: list[str], indices: list[int]) -> tuple[str, ...]:
    return tuple(cells[index].strip() if index < len(cells) else "" for index in indices)
