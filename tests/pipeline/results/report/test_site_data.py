from datetime import UTC, datetime, timedelta
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from pipeline.results.report.latest_run import RunInterval, find_latest_run
from pipeline.results.report.site import write_site_report
from pipeline.results.source_frames import SourceFrameReader
from pipeline.results.store import ResultStore
from tests.support.exams import make_exam, make_frame
from tests.support.simulated_results import append_results

START = datetime(2026, 3, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("minutes", "expected_start_minute"), [([0], 0), ([60, 0, 30], 0), ([0, 31, 40], 31), ([0, 100, 200, 200], 200)]
)
def test_latest_run_starts_after_the_last_long_gap(minutes, expected_start_minute):
    times = [START + timedelta(minutes=minute) for minute in minutes]
    latest_run = find_latest_run(pa.chunked_array([times], pa.timestamp("ms", "UTC")))
    assert latest_run == RunInterval(START + timedelta(minutes=expected_start_minute), max(times))


def test_best_frames_of_exam_planes_get_thumbnails_first(tmp_path):
    frames = [make_frame("trans-ventricular", "non-standard"), "other", "trans-ventricular", "femur"]
    append_results(tmp_path, make_exam("1.2", frames, description="anomaly"), START)
    sources_by_report = []

    def iter_blank_frames(_reader, rows):
        sources_by_report.append([row["source"] for row in rows])
        return ((row, np.ones((8, 8), np.uint8)) for row in rows)

    with mock.patch.object(SourceFrameReader, "iter_masked_frames", iter_blank_frames):
        for _ in range(3):
            write_site_report(ResultStore(tmp_path), "site", max_new_thumbnails=2)
    assert sources_by_report == [["1.2/2.png", "1.2/3.png"], ["1.2/0.png", "1.2/1.png"], []]
    assert len(list((tmp_path / "report" / "pictures").iterdir())) == 4
