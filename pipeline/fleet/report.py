"""The fleet report. It is built from the coordinator's summaries, so it holds only counts and opaque ids."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.evaluation.bootstrap import Estimate
from pipeline.evaluation.proportions import estimate_proportion
from pipeline.fleet.exam_counts import ExamCounts, StatusCounts, list_trend_weeks
from pipeline.fleet.site_history import SiteHistory, SiteRun, build_site_histories
from pipeline.fleet.summary import iterate_screening_summaries
from pipeline.results.report.bundle import ReportBundle
from pipeline.storage.paths import Location

_MAX_TREND_DATES = 14
# One daily run and a margin, as in the alert rules.
_MAX_RUN_AGE = datetime.timedelta(hours=26)


@dataclass(frozen=True)
class _Proportion:
    """A count and its denominator, which may be 0."""

    count: int
    total: int

    @classmethod
    def from_exam_counts(cls, counts: StatusCounts) -> "_Proportion":
        return cls(counts.complete, counts.audited)

    def estimate(self) -> Estimate:
        """Return the fraction with its 95% Wilson interval. `total` must not be 0."""
        return estimate_proportion(self.count, self.total)


@dataclass(frozen=True)
class _SiteRow:
    """What the template `fleet.html` shows of one site.

    Attributes:
        name: The site's name.
        latest_run: Whether or not it finished.
        counted_run: The latest run that finished, if any.
        is_overdue: Whether the fleet has run for more than a day without this site.
        standard_trend: The standard scans among the graded ones, for each run date.
    """

    name: str
    latest_run: SiteRun
    counted_run: SiteRun | None
    is_overdue: bool
    standard_trend: list[_Proportion]

    @property
    def is_outdated(self) -> bool:
        """Whether the site may have results that its counts lack."""
        return self.is_overdue or not self.latest_run.summary.is_finished

    @property
    def exams(self) -> ExamCounts | None:
        return self.counted_run.summary.exams if self.counted_run else None


@dataclass(frozen=True)
class _ExamRow:
    """The exams of one site or, if `site` is None, of the fleet."""

    site: _SiteRow | None
    counts: ExamCounts
    completeness: _Proportion
    completeness_trend: list[_Proportion]


def write_fleet_report(summary_directory: Location) -> Location:
    """Write `report/` in a directory that has at least one summary, and return the path of its `index.html`."""
    histories = build_site_histories(iterate_screening_summaries(summary_directory))
    ended_at = max(history.latest_run.ended_at for history in histories)
    run_dates = sorted({run.ended_at.date() for history in histories for run in history.runs})[-_MAX_TREND_DATES:]
    sites = [_build_site_row(history, ended_at, run_dates) for history in histories]

    fleet_counts = _sum_exam_counts(sites)
    weeks = list_trend_weeks(fleet_counts.weeks)
    graded_planes = {
        plane for site in sites if site.counted_run for plane in site.counted_run.summary.model_ids_by_plane
    }
    bundle = ReportBundle(summary_directory)
    return bundle.publish_page(
        "fleet.html",
        script_urls=[bundle.add_asset("fleet.js")],
        fleet_stylesheet_url=bundle.add_asset("fleet.css"),
        ended_at=ended_at,
        stale_at=ended_at + _MAX_RUN_AGE,
        sites=sites,
        run_dates=run_dates,
        exam_rows=[_build_exam_row(site, site.exams, weeks) for site in sites if site.exams],
        fleet=_build_exam_row(None, fleet_counts, weeks),
        weeks=weeks,
        planes=sorted(fleet_counts.planes, key=lambda plane: (-fleet_counts.planes[plane].missing, plane)),
        ungraded_planes=fleet_counts.planes.keys() - graded_planes,
    )


def _build_site_row(
    history: SiteHistory, fleet_ended_at: datetime.datetime, run_dates: Sequence[datetime.date]
) -> _SiteRow:
    standard_trend = []
    for run_date in run_dates:
        summaries = [run.summary for run in history.runs if run.ended_at.date() == run_date]
        standard_count = sum(summary.standard_count for summary in summaries)
        graded_count = sum(summary.graded_count for summary in summaries)
        standard_trend.append(_Proportion(standard_count, graded_count))
    is_overdue = fleet_ended_at - history.latest_run.ended_at > _MAX_RUN_AGE
    return _SiteRow(history.name, history.latest_run, history.latest_finished_run, is_overdue, standard_trend)


def _sum_exam_counts(sites: Sequence[_SiteRow]) -> ExamCounts:
    """An outdated site adds its last known exams, but none of them is from the latest run."""
    total = ExamCounts()
    for site in sites:
        if site.exams:
            total += site.exams.model_copy(update={"updated": StatusCounts()}) if site.is_outdated else site.exams
    return total


def _build_exam_row(site: _SiteRow | None, counts: ExamCounts, weeks: Sequence[datetime.date]) -> _ExamRow:
    trend = [_Proportion.from_exam_counts(counts.weeks.get(week, StatusCounts())) for week in weeks]
    return _ExamRow(site, counts, _Proportion.from_exam_counts(counts.stored), trend)
