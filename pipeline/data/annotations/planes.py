"""Read plane labels: a CSV file that states whether each image shows the standard plane."""

from pathlib import Path

from pipeline.core.class_names import normalize_class_name
from pipeline.data.annotations.spreadsheet import read_image_labels

# Words are compared after `normalize_class_name`.
_BOOLEAN_BY_WORD = {
    **dict.fromkeys(("yes", "y", "true", "standard"), True),
    **dict.fromkeys(("no", "n", "false", "nonstandard"), False),
}
_BOOLEAN_BY_NUMBER = {0.0: False, 1.0: True}


def read_plane_labels(path: Path) -> dict[str, bool]:
    """Read the columns `file_name` and `standard`. Title rows, empty rows and other columns are ignored.

    Returns:
        Whether each image is standard, keyed by its file name with forward slashes.

    Raises:
        InvalidAnnotationsError: If a row is incomplete, has an unknown value, or contradicts another.
        DataError: If the file is unreadable, or has no header or no rows.
    """
    labels_by_name = read_image_labels(path, "standard", _parse_label, "1 or 0, yes or no, true or false")
    return {name: label == "standard" for name, label in labels_by_name.items()}


def _parse_label(text: str) -> str | None:
    is_standard = _parse_boolean(text)
    if is_standard is None:
        return None
    return "standard" if is_standard else "non-standard"


def _parse_boolean(text: str) -> bool | None:
    """Parse a word, or a number with a decimal point or comma. Return None if it is neither true nor false."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return _BOOLEAN_BY_WORD.get(normalize_class_name(text))
    return _BOOLEAN_BY_NUMBER.get(number)
