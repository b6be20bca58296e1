"""The return type of all exports."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ExportCounts:
    """The number of rows, frames or reports that an export wrote, out of those that the results hold.

    Attributes:
        written: Items that were written.
        total: Items in the results.
        omission_reasons: By `source`, why it was omitted, if the export records that.
        excluded: Frames that are no part of `total`, because they were not graded as the exported plane.
        unreadable_file_count: Missing or changed files that the written reports refer to by their stored UIDs.
    """

    written: int
    total: int
    omission_reasons: Mapping[str, str] = field(default_factory=dict)
    excluded: int = 0
    unreadable_file_count: int = 0

    @property
    def omitted(self) -> int:
        """Items whose input file could not be used."""
        return self.total - self.written
