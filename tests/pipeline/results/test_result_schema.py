import re

import pyarrow as pa
import pytest

from pipeline.core.detections import Detections
from pipeline.core.records import DicomTags, FileResult, FrameInfo, FrameResult, Reason, ReasonCode, UltrasoundRegion
from pipeline.results.exams import EXAMS_SCHEMA
from pipeline.results.queries import add_best_of_study_column
from pipeline.results.schema import SCHEMAS, decode_reasons, encode_reasons
from pipeline.results.serialization import build_tables
from tests.support.environment import REPOSITORY_ROOT
from tests.support.screening import FAKE_ASSESSMENT, FAKE_CONFIG


def test_config_id_equals_that_of_format_version_1():
    assert FAKE_CONFIG.model_copy(update={"format_version": 1}).id == "0f01f27c393f981d"


@pytest.mark.parametrize(("dataset", "schema"), [*SCHEMAS.items(), ("exams", EXAMS_SCHEMA)], ids=[*SCHEMAS, "exams"])
def test_manual_lists_exactly_the_schema_columns(dataset, schema):
    manual = (REPOSITORY_ROOT / "docs" / "results.md").read_text()
    section = manual.split(f"\n## {dataset}\n")[1].split("\n#")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(first_cells))) == sorted(schema.names)


@pytest.mark.parametrize("texts", [[], ["LV not seen"], ["LV not seen", "the views disagree"]])
def test_reasons_round_trip(texts):
    reasons = [Reason(ReasonCode.STRUCTURE_MISSING, text) for text in texts]
    assert decode_reasons(encode_reasons(reasons)) == texts


def test_each_value_is_stored_under_its_column_name():
    left_region = UltrasoundRegion((0, 0, 50, 40), spacing_xy_mm=(0.25, 0.5))
    frame_info = FrameInfo(3, (40, 100), ((0, 0, 100, 40),), (left_region,), brightness=60, noise_level=0.125)
    detections = Detections.from_arrays([(1, 2, 11, 22), (60, 2, 70, 22)], [0.75, 0.5], [1, 0])
    frame_result = FrameResult(frame_info, detections, FAKE_ASSESSMENT)
    result = FileResult("a.dcm", "ok", tags=DicomTags(station="ROOM"), frame_count=9, frames=(frame_result,))

    images, boxes = build_tables([result], FAKE_CONFIG, "input", b"salt")
    [image_row] = images.to_pylist()
    expected_image = {"frame": 3, "frames": 9, "height": 40, "width": 100, "brightness": 60, "grain": 0.125}
    expected_spacing = {"spacing_x_mm": 0.25, "spacing_y_mm": 0.5}
    assert image_row.items() >= (expected_image | expected_spacing | {"station": "ROOM"}).items()
    box_in_region, box_outside_region = boxes.to_pylist()
    expected_box = {"frame": 3, "structure": "RV", "score": 0.75, "x0": 1, "y0": 2, "x1": 11, "y1": 22}
    assert box_in_region.items() >= (expected_box | expected_spacing).items()
    assert box_outside_region["spacing_x_mm"] is None


def test_best_of_study_ranks_verdict_before_quality():
    images = pa.table(
        {
            "source": ["a", "b", "c", "untagged", "failed"],
            "study": ["1", "1", "1", None, None],
            "verdict": ["review", "standard", "standard", "non-standard", None],
            "quality": [0.9, 0.6, 0.7, 0.1, None],
        }
    )
    assert add_best_of_study_column(images)["best_of_study"].to_pylist() == [False, False, True, True, False]


def test_frame_without_a_verdict_is_never_best_of_study():
    images = pa.table(
        {
            "source": ["ungraded", "graded", "only-ungraded"],
            "study": ["1", "1", "2"],
            "verdict": [None, "non-standard", None],
            "quality": [None, 0.0, None],
        }
    )
    assert add_best_of_study_column(images)["best_of_study"].to_pylist() == [False, True, False]
