"""`evaluate` and `export` on constructed results that have several planes, called in this process."""

import argparse
import csv
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from jobs import evaluate, export
from pipeline.core.detections import Detections
from pipeline.core.errors import DataError
from pipeline.core.records import Reason, ReasonCode
from pipeline.data.annotations.coco import CocoWriter
from tests.support.exams import (
    FRAME_HW,
    SINGLE_MODEL_CONFIG,
    make_frame,
    make_image,
    make_routed_config,
    store_images,
)

HEAD = "trans-ventricular"
HEART = "four-chamber"
FRAMES_BY_NAME = {
    "head.png": [make_frame(HEAD)],
    "poor head.png": [make_frame(HEAD, "non-standard")],
    "heart.png": [make_frame(HEART, "standard")],
    "thalamic.png": [make_frame("trans-thalamic")],
    "femur.png": [make_frame("femur")],
    "clip.png": [make_frame("abdomen", score=0.6), make_frame("femur", score=0.8, index=1)],
}


def run_job(module, *arguments):
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    return module.run_command(parser.parse_args(map(str, arguments)))


def store_frames(directory, frames_by_name, config, input_name="in"):
    images = [make_image(name, "1.2", *frames, description="growth") for name, frames in frames_by_name.items()]
    store_images(directory / input_name, directory / "out", images, config)
    return directory / "out"


def store_planeless_frame(directory):
    """Store `old.png` as a model that names no plane does."""
    config = SINGLE_MODEL_CONFIG.model_copy(update={"plane": None, "classifier_id": None})
    frame = replace(make_frame(HEAD), recognition=None, pane_recognitions=())
    return store_frames(directory, {"old.png": [frame]}, config, "old")


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    return store_frames(tmp_path_factory.mktemp("site"), FRAMES_BY_NAME, make_routed_config([HEAD, HEART]))


@pytest.fixture
def evaluate_labels(results_directory, tmp_path, capsys):
    def run_evaluate(content, *arguments, name="labels.csv", directory=results_directory, expected_status=0):
        (tmp_path / name).write_text(content, encoding="utf-8")
        assert run_job(evaluate, directory, "--labels", tmp_path / name, *arguments) == expected_status
        stdout = capsys.readouterr().out
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_evaluate


def encode_boxes(class_names, file_names):
    """Give each image the box of `make_frame`, of the first class."""
    writer = CocoWriter(class_names, "ground truth")
    for name in file_names:
        writer.add_image(name, FRAME_HW, Detections.from_arrays([(10, 20, 60, 70)], [1], [0]))
    return writer.to_json()


class TestRecognition:
    LABELS = (
        "\ufeffAudit, May\r\n\r\nPlane;File name\r\nTrans ventricular;head.png\r\ntrans-ventricular;thalamic.png\r\n"
        "Femur;femur.png\r\nfemur;clip.png\r\nabdomen;heart.png\r\nfemur;absent.png\r\n"
    )

    def test_json_has_metrics_of_all_planes_and_of_merged_brain_planes(self, evaluate_labels):
        metrics = evaluate_labels(self.LABELS, "--json", expected_status=3)["recognition"]
        assert (metrics["images"], metrics["unscreened"], metrics["multi_plane_clips"]) == (5, ["absent.png"], 1)
        assert metrics["accuracy"]["value"] == pytest.approx(3 / 5)
        assert metrics["macro_f1"]["value"] == pytest.approx((2 / 3 + 0 + 1) / 3)
        assert metrics["brain_merged"]["accuracy"]["value"] == pytest.approx(4 / 5)
        assert metrics["plane_names"] == [HEART, HEAD, "trans-thalamic", "abdomen", "femur"]
        assert metrics["confusion_matrix"][1] == [0, 1, 1, 0, 0]
        head = metrics["per_plane"][HEAD]
        assert (head["images"], head["precision"]["value"]) == (2, 1)
        assert head["recall"] == pytest.approx({"value": 0.5, "low": 0.0945, "high": 0.9055}, abs=1e-4)
        assert metrics["per_plane"]["abdomen"]["precision"] is None
        assert metrics["per_plane"][HEART]["recall"] is None

    def test_tables_show_the_same_metrics(self, evaluate_labels):
        lines = [" ".join(line.split()) for line in evaluate_labels(self.LABELS, expected_status=3).splitlines()]
        assert any(line.startswith("all planes 0.600 (") for line in lines)
        assert any(line.startswith("brain planes merged 0.800 (") for line in lines)
        assert "abdomen 1 n/a 0.000 (0.000 to 0.793)" in lines
        assert "2 trans-ventricular 0 1 1 0 0" in lines

    def test_ray_job_output_names_no_file(self, evaluate_labels, monkeypatch):
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
        assert "absent.png" not in evaluate_labels(self.LABELS, expected_status=3)
        assert evaluate_labels(self.LABELS, "--json", expected_status=3)["recognition"]["unscreened"] == [None]

    def test_brain_label_accepts_any_brain_plane(self, evaluate_labels):
        stdout = evaluate_labels("file_name,plane\nhead.png,brain\nthalamic.png,Brain\n")
        assert "brain planes merged   1.000" in stdout
        assert "all planes" not in stdout

    def test_results_without_planes_are_rejected(self, evaluate_labels, tmp_path):
        with pytest.raises(DataError, match="have no recognized planes"):
            evaluate_labels("file_name,plane\nold.png,femur\n", directory=store_planeless_frame(tmp_path))

    @pytest.mark.parametrize(("name", "expected_key"), [("planes.csv", "planes"), ("plane_labels.csv", "recognition")])
    def test_file_name_decides_between_both_columns(self, name, expected_key, evaluate_labels):
        content = f"file_name,plane,standard\nhead.png,{HEAD},1\nfemur.png,femur,0\n"
        assert list(evaluate_labels(content, "--json", name=name)) == [expected_key]

    @pytest.mark.parametrize(
        ("content", "expected_message"),
        [
            ("file_name,view\nhead.png,femur\n", "file_name and plane, or file_name and standard"),
            ("", "file_name and plane, or file_name and standard"),
            ("file_name,plane\nhead.png,spine\n", "line 2: plane is 'spine'"),
        ],
    )
    def test_invalid_labels_are_rejected(self, content, expected_message, evaluate_labels):
        with pytest.raises(DataError, match=expected_message):
            evaluate_labels(content)


@pytest.mark.parametrize(
    ("arguments", "expected_specificity", "expected_ungraded_count"), [((), 2 / 3, 2), (("--plane", HEAD), 1, 3)]
)
def test_ungraded_frame_is_not_standard_with_quality_zero(
    arguments, expected_specificity, expected_ungraded_count, evaluate_labels
):
    content = "file_name,standard\nhead.png,1\nthalamic.png,1\npoor head.png,0\nclip.png,0\nheart.png,0\n"
    metrics = evaluate_labels(content, "--json", *arguments)["planes"]
    assert metrics["sensitivity"]["value"] == 0.5
    assert metrics["specificity"]["value"] == pytest.approx(expected_specificity)
    assert metrics["ungraded"] == expected_ungraded_count
    assert metrics["calibration"][0] == pytest.approx(
        {"images": expected_ungraded_count, "mean_quality": 0, "standard_share": 1 / expected_ungraded_count}
    )


class TestBoxes:
    def test_only_boxes_of_the_matching_plane_count(self, evaluate_labels):
        # The heart's `LV` box coincides with the labeled one.
        content = encode_boxes(("LV", "CSP"), ["head.png", "poor head.png", "heart.png", "thalamic.png"])
        metrics = evaluate_labels(content, "--json", name="boxes.json")
        assert (metrics["images"], metrics["ungraded"]) == (4, 2)
        assert metrics["overall"]["ap50"]["value"] == pytest.approx(50, abs=1)
        assert [setup["model"] for setup in metrics["setups"]] == [f"{HEAD}-model"]

    def test_ambiguous_classes_need_a_plane(self, evaluate_labels):
        content = encode_boxes(("LV",), ["heart.png"])
        with pytest.raises(DataError, match=f"pass --plane with one of {HEART}, {HEAD}"):
            evaluate_labels(content, name="boxes.json")
        metrics = evaluate_labels(content, "--json", "--plane", "Four chamber", name="boxes.json")
        assert metrics["overall"]["ap50"]["value"] == pytest.approx(100)

    def test_one_homonym_matches_no_model(self, evaluate_labels):
        with pytest.raises(DataError, match="match no model"):
            evaluate_labels(encode_boxes(("LV", "LA", "RA"), ["head.png"]), name="boxes.json")

    def test_detector_that_no_frame_reached_scores_zero(self, evaluate_labels, tmp_path):
        directory = store_frames(tmp_path, {"a.png": ["other"]}, make_routed_config())
        content = encode_boxes(("LV", "CSP"), ["a.png"])
        metrics = evaluate_labels(content, "--json", name="boxes.json", directory=directory)
        assert (metrics["overall"]["ap50"]["value"], metrics["ungraded"]) == (0, 1)


class TestExport:
    @pytest.fixture
    def export_coco(self, tmp_path):
        def run_export(directory, *arguments):
            # The constructed input files are blank, so masking would leave nothing to export.
            with mock.patch("pipeline.results.source_frames.mask_stored_frame", return_value=np.ones(FRAME_HW, "u1")):
                assert run_job(export, directory, "--format", "coco", "--out", tmp_path / "coco", *arguments) == 0
            coco = json.loads((tmp_path / "coco" / "boxes.json").read_text())
            assert len(coco["annotations"]) == len(coco["images"])
            return sorted(image["source"] for image in coco["images"]), [item["name"] for item in coco["categories"]]

        return run_export

    def test_coco_has_the_frames_and_classes_of_one_plane(self, results_directory, export_coco, capsys):
        with pytest.raises(DataError, match=f"pass --plane with one of {HEART}, {HEAD}"):
            export_coco(results_directory)
        with pytest.raises(DataError, match="no frame of these results was graded as femur"):
            export_coco(results_directory, "--plane", "femur")
        assert export_coco(results_directory, "--plane", HEAD) == (["head.png", "poor head.png"], ["LV", "CSP"])
        assert "Not exported: 5 frames" in capsys.readouterr().out

    def test_coco_omits_frames_rejected_as_another_plane(self, export_coco, tmp_path):
        femur = make_frame("femur", "non-standard")
        reason = Reason(ReasonCode.OTHER_PLANE, "shows another plane: femur")
        femur = replace(femur, assessment=replace(femur.assessment, reasons=(reason,)))
        store_frames(tmp_path, {"head.png": [HEAD], "femur.png": [femur]}, SINGLE_MODEL_CONFIG)
        assert export_coco(store_planeless_frame(tmp_path)) == (["head.png", "old.png"], ["LV", "CSP"])

    def test_coco_without_graded_frames_is_rejected(self, export_coco, tmp_path):
        with pytest.raises(DataError, match="no frame of these results was graded"):
            export_coco(store_frames(tmp_path, {"a.png": ["femur"]}, make_routed_config()))

    def test_plane_is_rejected_for_other_formats(self, results_directory, tmp_path):
        with pytest.raises(argparse.ArgumentTypeError, match="only to --format coco"):
            run_job(export, results_directory, "--format", "sr", "--plane", HEAD, "--out", tmp_path)

    def test_csv_exams_has_a_row_for_each_exam(self, results_directory, tmp_path):
        assert run_job(export, results_directory, "--format", "csv-exams", "--out", tmp_path / "exams.csv") == 0
        [row] = csv.DictReader((tmp_path / "exams.csv").read_text("utf-8-sig").splitlines())
        assert (row["study"], row["exam_type"], row["status"]) == ("1.2", "growth", "complete")
