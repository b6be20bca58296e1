"""What the coordinator knows of each site, from the stored summaries of screening runs."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.fleet.summary import FleetSummary, SiteSummary

_RECENT_RUN_COUNT = 200


@dataclass(frozen=True)
class SiteRun:
    """One site's part of a fleet's run."""

    ended_at: datetime.datetime
    summary: SiteSummary


@dataclass(frozen=True)
class SiteHistory:
    """A site's runs, latest first. There is at least one."""

    name: str
    runs: list[SiteRun]

    @property
    def latest_run(self) -> SiteRun:
        return self.runs[0]

    @property
    def latest_finished_run(self) -> SiteRun | None:
        """The source of the site's last known counts."""
        return next((run for run in self.runs if run.summary.is_finished), None)


def build_site_histories(summaries: Iterable[FleetSummary]) -> list[SiteHistory]:
    """Return the history of each site that is in a recent run, sorted by name.

    Args:
        summaries: Latest first. Older ones are consumed only while a site has no finished run.
    """
    histories: dict[str, SiteHistory] = {}
    for run_count, summary in enumerate(summaries, start=1):
        for name, site_summary in summary.sites.items():
            if run_count <= _RECENT_RUN_COUNT or name in histories:
                history = histories.setdefault(name, SiteHistory(name, []))
                history.runs.append(SiteRun(summary.ended_at, site_summary))
        if run_count >= _RECENT_RUN_COUNT and all(history.latest_finished_run for history in histories.values()):
            break
    return [histories[name] for name in sorted(histories)]
