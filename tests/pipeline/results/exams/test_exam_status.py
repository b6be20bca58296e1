"""What one exam's images make of its row."""

import csv
import datetime
import pickle
import shutil
from dataclasses import replace
from operator import itemgetter
from unittest import mock

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.data.reader import FileReader, build_error_result
from pipeline.data.sources import create_input_source
from pipeline.results.exams import count_exams_by_status
from pipeline.results.export.csv_tables import export_exams_csv, export_frames_csv
from pipeline.results.queries import read_accepted_detections
from pipeline.screening.protocol import PlaneProtocol, StructureRequirement
from tests.support.exams import (
    ANOMALY_PLANES,
    GROWTH_PLANES,
    ROUTED_CONFIG,
    SINGLE_MODEL_CONFIG,
    make_exam,
    make_failure,
    make_frame,
    make_image,
    make_routed_config,
)
from tests.support.results import read_rows
from tests.support.scans import encode_dicom
from tests.support.screening import screen_with_fake_detector

HEAD = "trans-ventricular"
OTHER_ANOMALY_PLANES = ANOMALY_PLANES[1:]

get_status = itemgetter("status", "status_reason", "missing_planes")


def get_only_exam(run):
    [exam] = run.exams.to_pylist()
    return exam


def get_plane(exam, plane):
    return next(item for item in exam["planes"] if item["plane"] == plane)


@pytest.mark.parametrize(
    ("head_frames", "expected_state", "expected_status"),
    [
        ([make_frame(HEAD, "standard", score=0.3)], "present", "complete"),
        ([make_frame(HEAD, "review")], "review", "review"),
        ([make_frame(HEAD, "non-standard")], "poor", "incomplete"),
        ([make_frame(HEAD, "non-standard", quality=0.9), make_frame(HEAD, "review")], "review", "review"),
        ([make_frame(HEAD, "review", quality=1), make_frame(HEAD, "standard")], "present", "complete"),
        (["brain-other", "other", "trans-thalamic"], "absent", "incomplete"),
        ([make_frame("mid-sagittal", second_plane=HEAD)], "review", "review"),
    ],
)
def test_graded_plane_decides_the_status(head_frames, expected_state, expected_status, run_audit):
    exam = get_only_exam(run_audit(make_exam("1", [*head_frames, *OTHER_ANOMALY_PLANES], description="anomaly")))
    assert get_status(exam) == (expected_status, None, [] if expected_state == "present" else [HEAD])
    assert itemgetter("state", "graded")(get_plane(exam, HEAD)) == (expected_state, True)


def test_absent_plane_outranks_one_to_review(run_audit):
    frames = [make_frame(HEAD, "review"), *OTHER_ANOMALY_PLANES[:-1]]
    exam = get_only_exam(run_audit(make_exam("1", frames, description="anomaly")))
    assert get_status(exam) == ("incomplete", None, [HEAD, "femur"])


def test_planes_are_the_required_and_then_the_other_standard_ones(run_audit):
    frames = [
        make_frame(HEAD, "non-standard", quality=0.25, second_plane="abdomen", score=0.5),
        make_frame(HEAD, "non-standard", quality=0.125),
        make_frame("femur", score=0.25),
        make_frame("femur", score=0.75),
        "other",
    ]
    exam = get_only_exam(run_audit(make_exam("1", frames, description="growth")))
    columns = itemgetter(
        "plane", "required", "graded", "state", "source", "plane_score", "verdict", "quality", "reason"
    )
    assert list(map(columns, exam["planes"])) == [
        ("trans-thalamic", True, False, "absent", None, None, None, None, None),
        ("abdomen", True, False, "present", "1/0.png", 0.5, None, None, None),
        ("femur", True, False, "present", "1/3.png", 0.75, None, None, None),
        (HEAD, False, True, "poor", "1/0.png", 0.5, "non-standard", 0.25, "CSP not seen"),
    ]
    assert exam["required_planes"] == list(GROWTH_PLANES)


def test_clip_is_one_image_with_several_planes(run_audit):
    frames = [make_frame(plane, index=10 * index) for index, plane in enumerate(GROWTH_PLANES)]
    exam = get_only_exam(run_audit([make_image("clip.png", "1", *frames, description="growth")]))
    assert (exam["status"], exam["image_count"]) == ("complete", 1)
    assert [item["frame"] for item in exam["planes"]] == [0, 10, 20]


def test_tags_are_the_most_common_among_distinct_instances(run_audit):
    images = [
        make_image("a.png", "1", "femur", operator="B", accession="17", date=datetime.date(2026, 3, 3)),
        make_image("b.png", "1", "femur", operator="B"),
        *(make_image(f"copy-{index}.png", "1", "femur", operator="A", instance="1.9") for index in range(3)),
        make_image("untagged.png", None, "femur"),
    ]
    exam = get_only_exam(run_audit(images))
    assert itemgetter("operator", "accession", "date", "image_count")(exam) == ("B", "17", datetime.date(2026, 3, 2), 3)


@pytest.mark.parametrize(
    ("description", "expected_reason"), [(None, "unknown_exam_type"), ("growth and anomaly", "ambiguous_exam_type")]
)
def test_exam_without_one_type_is_not_audited(description, expected_reason, run_audit):
    run = run_audit(make_exam("1", ["femur"], description=description))
    exam = get_only_exam(run)
    assert get_status(exam) == ("not-audited", expected_reason, [])
    assert (exam["exam_type"], [item["plane"] for item in exam["planes"]]) == (None, ["femur"])
    assert dict(count_exams_by_status(run.exams)) == {"complete": 0, "incomplete": 0, "review": 0, "not-audited": 1}


def test_unrouted_images_prevent_an_incomplete_status(run_audit, tmp_path):
    head, *others = make_exam("1", ANOMALY_PLANES, description="anomaly")
    assert get_status(get_only_exam(run_audit([head], SINGLE_MODEL_CONFIG))) == ("not-audited", "not_routed", [])

    shutil.rmtree(tmp_path / "in")
    assert get_status(get_only_exam(run_audit(others))) == ("review", "unassessed_images", [HEAD])

    exam = get_only_exam(run_audit([replace(head, source="copy.png")]))
    assert (exam["status"], exam["image_count"], exam["unassessed_count"]) == ("complete", 5, 0)


def test_new_model_does_not_change_an_exam_that_has_left_the_input(run_audit, tmp_path):
    run_audit(make_exam("1", ANOMALY_PLANES, description="anomaly"))
    shutil.rmtree(tmp_path / "in")
    exam = get_only_exam(run_audit([], make_routed_config([HEAD, "four-chamber"])))
    assert (exam["status"], get_plane(exam, "four-chamber")["graded"]) == ("complete", False)


def test_unconfirmed_plane_is_reviewed_until_another_file_shows_it(run_audit):
    split_frame = replace(make_frame("abdomen", second_plane="femur"), unconfirmed_planes=("femur",))
    thalamic_frame = replace(make_frame("trans-thalamic"), unconfirmed_planes=("trans-thalamic",))
    exam = get_only_exam(run_audit(make_exam("1", [split_frame, thalamic_frame], description="growth")))
    assert get_status(exam) == ("review", None, ["trans-thalamic", "femur"])
    assert [item["state"] for item in exam["planes"]] == ["review", "present", "review"]
    assert get_plane(exam, "femur")["reason"] == "uncertain: recognized only briefly in a clip"

    exam = get_only_exam(run_audit([make_image("still.png", "1", make_frame("femur", score=0.4))]))
    assert get_status(exam) == ("review", None, ["trans-thalamic"])
    assert (get_plane(exam, "femur")["source"], get_plane(exam, "femur")["reason"]) == ("still.png", None)


def test_failed_file_prevents_an_incomplete_status(run_audit):
    *images, femur = make_exam("1", GROWTH_PLANES, description="growth")
    exam = get_only_exam(run_audit([*images, make_failure(femur)]))
    assert get_status(exam) == ("review", "unassessed_images", ["femur"])
    assert (exam["image_count"], exam["unassessed_count"]) == (2, 1)
    assert not run_audit([make_failure(femur)]).updated_studies

    run = run_audit([femur])
    assert (get_only_exam(run)["status"], run.updated_studies) == ("complete", {"1"})


@pytest.mark.parametrize("removed_byte_count", [100, 48 * 64 + 12], ids=["truncated pixels", "no pixels"])
def test_undecodable_dicom_file_belongs_to_its_exam(removed_byte_count, tmp_path):
    tags = {"StudyInstanceUID": "1.2.9", "StudyDescription": "growth", "AccessionNumber": "A17"}
    (tmp_path / "a.dcm").write_bytes(encode_dicom(np.zeros((1, 48, 64), np.uint8), **tags)[:-removed_byte_count])
    screen_with_fake_detector(tmp_path / "a.dcm", tmp_path / "out", ROUTED_CONFIG)

    [exam] = read_rows(tmp_path / "out", "exams")
    assert get_status(exam) == ("review", "unassessed_images", list(GROWTH_PLANES))
    assert (exam["study"], exam["accession"], exam["image_count"]) == ("1.2.9", "A17", 0)


def test_dicom_still_that_raises_an_unexpected_exception_belongs_to_its_exam(tmp_path):
    (tmp_path / "a.dcm").write_bytes(encode_dicom(np.zeros((1, 48, 64), np.uint8), StudyDescription="growth"))
    with mock.patch("pipeline.data.reader.describe_frame", side_effect=ZeroDivisionError):
        screen_with_fake_detector(tmp_path / "a.dcm", tmp_path / "out", ROUTED_CONFIG)

    [exam] = read_rows(tmp_path / "out", "exams")
    assert get_status(exam) == ("review", "unassessed_images", list(GROWTH_PLANES))


def test_error_keeps_its_tags_between_processes_but_never_prints_them(tmp_path):
    (tmp_path / "a.dcm").write_bytes(encode_dicom(np.zeros((1, 48, 64), np.uint8), AccessionNumber="A17")[:-100])
    listing = create_input_source(tmp_path).list_files()
    [file] = listing.files
    reader = FileReader(listing.source)
    with pytest.raises(InputError) as caught:
        reader.sample_panes(file, max_frames=1)
    reader.close()

    error = pickle.loads(pickle.dumps(caught.value))
    assert build_error_result(file, error).tags.accession == "A17"
    assert "A17" not in f"{error} {error!r}"


def test_each_model_applies_its_own_threshold_to_a_shared_class_name(run_audit):
    config = make_routed_config([HEAD, "four-chamber"])
    strict_protocol = PlaneProtocol(title="Heart", structures={"LV": StructureRequirement(min_score=0.95)})
    config.graders["four-chamber"] = config.graders["four-chamber"].model_copy(update={"protocol": strict_protocol})
    run = run_audit(make_exam("1", [HEAD, make_frame("four-chamber", "standard"), "femur"]), config)

    accepted = read_accepted_detections(run.store, [])
    assert [len(boxes) for boxes in accepted.detections_by_frame.values()] == [1, 0, 0]


def test_csv_tables_flatten_lists_and_escape_formulas(run_audit, tmp_path):
    frames = ["abdomen", make_frame(HEAD, "review", second_plane="cervix")]
    run = run_audit(make_exam("1", frames, description="growth", operator="=1+1", accession="A17"))

    def read_last_row(export_csv):
        export_csv(run.store, tmp_path / "table.csv")
        return list(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))[-1]

    expected_exam = {"missing_planes": "trans-thalamic; femur", "femur": "absent", HEAD: "review", "four-chamber": ""}
    assert read_last_row(export_exams_csv).items() >= (expected_exam | {"operator": "'=1+1"}).items()
    expected_frame = {"pane_planes": f"{HEAD}; cervix", "pane_plane_scores": "0.9; 0.9", "accession": "A17"}
    assert (
        read_last_row(export_frames_csv).items()
        >= (expected_frame | {"descriptions": "StudyDescription: growth"}).items()
    )
