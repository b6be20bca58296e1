"""Exit statuses, progress bars and tables."""

import os
import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

_TTY_REFRESH_INTERVAL_S = 0.2
_LOG_REFRESH_INTERVAL_S = 30
_COLUMN_SEPARATOR = "   "


class ExitStatus(IntEnum):
    """Process exit status of a command. `PARTIAL_FAILURE` means that it finished, but some files or sites failed."""

    SUCCESS = 0
    FAILURE = 1
    USAGE_ERROR = 2
    PARTIAL_FAILURE = 3


def is_ray_job() -> bool:
    """Return whether this process is the driver of a submitted Ray job.

    A job's stdout and stderr are stored on the cluster's head node, so they must not contain file names.
    """
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def create_progress_bar(total: int, unit: str, initial: int = 0) -> "tqdm":
    """Create a progress bar on stderr. It refreshes rarely when stderr is not a TTY, to keep logs short."""
    from tqdm import tqdm  # Deferred to keep --help fast.

    interval_s = _TTY_REFRESH_INTERVAL_S if sys.stderr.isatty() else _LOG_REFRESH_INTERVAL_S
    return tqdm(
        total=total, unit=unit, initial=initial, mininterval=interval_s, maxinterval=2 * interval_s, dynamic_ncols=True
    )


def escape_text(text: str) -> str:
    """Escape non-printable characters, so that a file or class name cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    """Format a count with its singular or plural noun: "1 file", "1,200 boxes"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("x") else "s"
    return f"{count:,} {noun}{suffix}"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of equal length, with the first column left-aligned and the others right-aligned."""
    escaped_rows = [[escape_text(cell) for cell in row] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    for label, *values in escaped_rows:
        aligned_values = map(str.rjust, values, column_widths[1:])
        print(label.ljust(column_widths[0]), *aligned_values, sep=_COLUMN_SEPARATOR)
