"""Read a CSV file of per-image labels, whose type is told by its columns."""

import csv
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import DataError
from pipeline.core.planes import MERGED_BRAIN_PLANE, PLANE_NAMES
from pipeline.data.annotations.files import read_annotation_text
from pipeline.data.annotations.plane_classes import PLANE_CLASSES_FILENAME, read_plane_classes
from pipeline.data.annotations.planes import read_plane_labels
from pipeline.data.annotations.spreadsheet import read_columns


@dataclass(frozen=True)
class StandardLabels:
    """Whether each image is a standard plane."""

    is_standard_by_name: dict[str, bool]


@dataclass(frozen=True)
class PlaneClassLabels:
    """Which plane each image shows: one of `PLANE_NAMES`, or `brain`."""

    planes_by_name: dict[str, str]


def read_label_table(path: Path) -> StandardLabels | PlaneClassLabels:
    """Read the column `standard` or `plane`. If both exist, `plane` is read only from a `plane_labels.csv`.

    Raises:
        DataError: If the file is unreadable, has neither column, or has an invalid row.
    """
    # An unreadable file raises here, so that `_has_label_column` cannot take it for a missing column.
    read_annotation_text(path)
    has_standard_column = _has_label_column(path, "standard")
    prefers_plane_column = not has_standard_column or path.name.lower() == PLANE_CLASSES_FILENAME
    if prefers_plane_column and _has_label_column(path, "plane"):
        return PlaneClassLabels(read_plane_classes(path, (*PLANE_NAMES, MERGED_BRAIN_PLANE)))
    if has_standard_column:
        return StandardLabels(read_plane_labels(path))
    raise DataError(
        f"{path} needs a header row with the columns file_name and plane, or file_name and standard, once each,"
        " saved as UTF-8"
    )


def _has_label_column(path: Path, column_name: str) -> bool:
    try:
        read_columns(path, ("file_name", column_name))
    except DataError as error:
        if isinstance(error.__cause__, csv.Error):
            raise
        return False
    return True
