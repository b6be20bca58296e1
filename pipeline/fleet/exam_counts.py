"""The counts of a site's exams that may leave the site.

They describe the whole `exams` dataset, and replace the site's earlier counts instead of adding to them. So an exam
counts once, however many runs screen its images, and a lost or repeated run changes no total.

Keys are constants of sonofleet. The names of exam types come from a site's own file, and so are left out.
"""

import datetime
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Self

from pydantic import Field, NonNegativeInt

from pipeline.core.planes import STANDARD_PLANES, StandardPlane
from pipeline.core.records import get_latest_current_date
from pipeline.core.schema import FrozenModel

if TYPE_CHECKING:
    import pyarrow as pa

TREND_WEEK_COUNT = 12


class StatusCounts(FrozenModel):
    """Numbers of exams by status."""

    complete: NonNegativeInt = 0
    incomplete: NonNegativeInt = 0
    review: NonNegativeInt = 0
    not_audited: NonNegativeInt = 0

    @classmethod
    def from_statuses(cls, statuses: Iterable[str]) -> Self:
        """Count values of the `status` column."""
        return cls(**Counter(status.replace("-", "_") for status in statuses))

    def to_dict(self) -> dict[str, int]:
        """Return the counts by the values of the `status` column."""
        return {field_name.replace("_", "-"): count for field_name, count in self}

    @property
    def audited(self) -> int:
        return self.complete + self.incomplete + self.review

    @property
    def total(self) -> int:
        return self.audited + self.not_audited

    def __add__(self, other: Self) -> Self:
        return type(self)(**{field_name: count + getattr(other, field_name) for field_name, count in self})


class PlaneCounts(FrozenModel):
    """The number of exams that require a plane, and of those in which it is not present."""

    required: NonNegativeInt = 0
    missing: NonNegativeInt = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(required=self.required + other.required, missing=self.missing + other.missing)


class ExamCounts(FrozenModel):
    """A site's exams at the end of a run. Adding those of two sites gives the counts of both.

    Attributes:
        stored: Every exam in the site's results.
        updated: Those of `stored` that the run added or changed. Counts of several runs must not be added.
        planes: Of all stored exams, for each plane that any requires.
        weeks: By the Monday of the exam's week, for the site's last `TREND_WEEK_COUNT` calendar weeks up to its
            latest exam. The day of an exam stays at the site.
    """

    stored: StatusCounts = StatusCounts()
    updated: StatusCounts = StatusCounts()
    planes: dict[StandardPlane, PlaneCounts] = Field(default_factory=dict)
    weeks: dict[datetime.date, StatusCounts] = Field(default_factory=dict)

    @classmethod
    def from_exams(cls, exams: "pa.Table", updated_studies: Collection[str]) -> Self:
        """Count the whole `exams` dataset. `updated_studies` are values of its `study` column."""
        rows = exams.select(["study", "status", "date", "required_planes", "missing_planes"]).to_pylist()
        required_counts = Counter(plane for row in rows for plane in row["required_planes"])
        missing_counts = Counter(plane for row in rows for plane in row["missing_planes"])
        return cls(
            stored=StatusCounts.from_statuses(row["status"] for row in rows),
            updated=StatusCounts.from_statuses(row["status"] for row in rows if row["study"] in updated_studies),
            planes={
                plane: PlaneCounts(required=required_counts[plane], missing=missing_counts[plane])
                for plane in STANDARD_PLANES
                if required_counts[plane]
            },
            weeks=_count_by_week((row["date"], row["status"]) for row in rows),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            stored=self.stored + other.stored,
            updated=self.updated + other.updated,
            planes=_add_by_key(self.planes, other.planes),
            weeks=_add_by_key(self.weeks, other.weeks),
        )


def list_trend_weeks(week_starts: Collection[datetime.date]) -> list[datetime.date]:
    """Return the Mondays from the earliest to the latest of `week_starts`, limited to the last `TREND_WEEK_COUNT`."""
    if not week_starts:
        return []
    latest_week = max(week_starts)
    week_count = min((latest_week - min(week_starts)).days // 7 + 1, TREND_WEEK_COUNT)
    return [latest_week - datetime.timedelta(weeks=age) for age in reversed(range(week_count))]


def _count_by_week(dated_statuses: Iterable[tuple[datetime.date | None, str]]) -> dict[datetime.date, StatusCounts]:
    # One exam that is dated in the future would otherwise move every real week out of the trend.
    max_date = get_latest_current_date()
    statuses_by_week: dict[datetime.date, list[str]] = {}
    for date, status in dated_statuses:
        if date is not None and date <= max_date:
            week_start = date - datetime.timedelta(days=date.weekday())
            statuses_by_week.setdefault(week_start, []).append(status)
    weeks = [week for week in list_trend_weeks(statuses_by_week) if week in statuses_by_week]
    return {week: StatusCounts.from_statuses(statuses_by_week[week]) for week in weeks}


def _add_by_key[K, V: (StatusCounts, PlaneCounts)](first: dict[K, V], second: dict[K, V]) -> dict[K, V]:
    return first | {key: first[key] + value if key in first else value for key, value in second.items()}
