import json
from collections import Counter
from datetime import UTC, datetime

import pytest

from pipeline.core.errors import DataError, UnschedulableError
from pipeline.core.records import RunCounts
from pipeline.fleet.summary import (
    MAX_MESSAGE_LENGTH,
    CheckResult,
    FleetSummary,
    SiteSummary,
    iterate_screening_summaries,
    save_summary,
)
from pipeline.results.drift import DriftAlert
from tests.support.exams import EXAM_DATE, ROUTED_CONFIG

RELEASED_SITE_KEYS = {
    *("state", "problem", "sonofleet", "model", "seconds", "screened", "frames", "unchanged", "skipped", "failed"),
    *("standard", "non_standard", "review", "drifting", "accepted", "checks"),
}


def make_summary(day, task="screen"):
    site = SiteSummary(state="done", screened_count=day)
    return FleetSummary(task=task, ended_at=datetime(2026, 1, day, tzinfo=UTC), sites={"north": site})


def test_json_keeps_the_released_keys():
    site = SiteSummary(state="done", checks=(CheckResult(subject="input", message="7 files"),))
    document = json.loads(FleetSummary(task="doctor", sites={"north": site}).model_dump_json())
    assert set(document) == {"format_version", "task", "ended", "sites"}
    assert document["format_version"] == 2
    assert set(document["sites"]["north"]) == RELEASED_SITE_KEYS | {"classifier", "exams"}
    assert set(document["sites"]["north"]["checks"][0]) == {"subject", "found", "fix"}


def test_routed_summary_has_model_of_each_plane_and_each_drifting_scanner_once():
    grader = ROUTED_CONFIG.graders["trans-ventricular"].model_copy(update={"model_id": "b" * 16})
    config = ROUTED_CONFIG.model_copy(update={"classifier_id": "a" * 16, "graders": {"trans-ventricular": grader}})
    counts = RunCounts(screened=3, ungraded=Counter(femur=2, other=1))
    planes = ["mid-sagittal", "trans-ventricular"]
    alerts = [DriftAlert(scanner_id="c" * 8, date=EXAM_DATE, changes=(), plane=plane) for plane in planes]

    document = SiteSummary.from_run(counts, config, alerts).model_dump(mode="json")

    assert (document["model"], document["classifier"], document["ungraded"]) == (None, "a" * 16, 3)
    assert document["models"] == {"trans-ventricular": "b" * 16}
    assert (document["drifting"], document["drifting_planes"]) == (["c" * 8], {"c" * 8: planes})


def test_screening_summaries_are_read_latest_first(tmp_path):
    for summary in (make_summary(3), make_summary(1), make_summary(2), make_summary(4, task="adapt")):
        save_summary(summary, tmp_path)
    assert list(iterate_screening_summaries(tmp_path)) == [make_summary(day) for day in (3, 2, 1)]


def test_corrupt_summary_is_rejected(tmp_path):
    save_summary(make_summary(1), tmp_path)
    (tmp_path / "nights" / "2026-01-02-screen.json").write_text("{")
    with pytest.raises(DataError, match="damaged summary"):
        list(iterate_screening_summaries(tmp_path))


@pytest.mark.parametrize(
    ("error", "expected_state", "expected_message"),
    [
        (DataError("jane-doe.dcm is invalid", public_message="1 invalid file"), "failed", "1 invalid file"),
        (KeyError("jane-doe.dcm"), "failed", "an unexpected KeyError"),
        (UnschedulableError("no free core"), "unschedulable", "no free core"),
    ],
)
def test_error_summary_has_public_message_only(error, expected_state, expected_message):
    summary = SiteSummary.from_error(error)
    assert (summary.state, summary.error_message) == (expected_state, expected_message)


def test_long_error_message_is_truncated_before_log_hint():
    message = SiteSummary.from_error(UnschedulableError("x" * 1000), log_hint="see the log").error_message
    assert len(message) == MAX_MESSAGE_LENGTH
    assert message.endswith("x (see the log)")
