"""Read plane classes: a CSV file that states which plane each image shows."""

from collections.abc import Collection
from pathlib import Path

from pipeline.core.planes import PLANE_NAMES, match_plane_name
from pipeline.data.annotations.spreadsheet import read_image_labels

PLANE_CLASSES_FILENAME = "plane_labels.csv"


def read_plane_classes(path: Path, allowed_planes: Collection[str] = PLANE_NAMES) -> dict[str, str]:
    """Read the columns `file_name` and `plane`. Title rows, empty rows and other columns are ignored.

    Returns:
        The plane of each image, spelled as in `allowed_planes`, keyed by its file name with forward slashes.

    Raises:
        InvalidAnnotationsError: If a row is incomplete, names an unknown plane, or contradicts another.
        DataError: If the file is unreadable, or has no header or no rows.
    """
    hint = f"one of {', '.join(allowed_planes)}"
    return read_image_labels(path, "plane", lambda text: match_plane_name(text, allowed_planes), hint)
