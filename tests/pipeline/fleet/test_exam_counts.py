from dataclasses import replace
from datetime import date, timedelta

import pytest
from pydantic import ValidationError

from pipeline.fleet.exam_counts import ExamCounts, PlaneCounts, StatusCounts
from tests.support.exams import EXAM_DATE, GROWTH_PLANES, ROUTED_CONFIG, make_exam, store_images


def count_after_run(directory, images, **options):
    run = store_images(directory / "in", directory / "out", images, **options)
    return ExamCounts.from_exams(run.exams, run.updated_studies)


def test_exam_counts_once_across_late_images_reruns_and_rescreening(tmp_path):
    images = make_exam("1.1", GROWTH_PLANES, description="growth")
    incomplete = StatusCounts(incomplete=1)
    complete = StatusCounts(complete=1)

    first_counts = count_after_run(tmp_path, images[:2])
    assert (first_counts.stored, first_counts.updated) == (incomplete, incomplete)
    assert first_counts.planes["femur"] == PlaneCounts(required=1, missing=1)

    second_counts = count_after_run(tmp_path, images)
    assert (second_counts.stored, second_counts.updated) == (complete, complete)
    assert second_counts.planes == dict.fromkeys(GROWTH_PLANES, PlaneCounts(required=1, missing=0))
    assert second_counts.weeks == {EXAM_DATE: complete}

    rerun_counts = count_after_run(tmp_path, images)
    assert (rerun_counts.stored, rerun_counts.updated) == (complete, StatusCounts())

    new_config = ROUTED_CONFIG.model_copy(update={"settings": replace(ROUTED_CONFIG.settings, views="single")})
    assert count_after_run(tmp_path, images, config=new_config).stored == complete


def test_weeks_end_at_latest_exam_that_is_not_in_future(tmp_path):
    monday = date(2026, 3, 2)
    oldest_week = monday - timedelta(weeks=11)
    exam_dates = [monday, monday + timedelta(days=6), oldest_week, oldest_week - timedelta(days=1), date(2999, 1, 1)]
    images = [make_exam(f"1.{index}", ["femur"], date=exam_date)[0] for index, exam_date in enumerate(exam_dates)]

    counts = count_after_run(tmp_path, images)

    assert counts.stored == StatusCounts(not_audited=5)
    assert counts.weeks == {oldest_week: StatusCounts(not_audited=1), monday: StatusCounts(not_audited=2)}
    assert counts.planes == {}


def test_free_text_is_rejected_as_key():
    with pytest.raises(ValidationError):
        ExamCounts(planes={"private clinic": PlaneCounts()})
