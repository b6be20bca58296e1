from pipeline.fleet.site_history import build_site_histories
from pipeline.fleet.summary import FleetSummary, SiteSummary

FINISHED_SITE = SiteSummary(state="done", screened_count=7)


def test_old_summaries_are_read_only_until_each_site_has_counts():
    outage = FleetSummary(task="screen", sites={"north": SiteSummary(state="down")})
    last_success = FleetSummary(task="screen", sites={"north": FINISHED_SITE, "removed": FINISHED_SITE})
    summaries = iter([outage] * 300 + [last_success] * 3)

    [history] = build_site_histories(summaries)

    assert (history.name, history.latest_run.summary.state) == ("north", "down")
    assert history.latest_finished_run.summary == FINISHED_SITE
    assert len(list(summaries)) == 2
