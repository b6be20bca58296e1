"""`export` through third-party readers, and `evaluate`, on one set of results of a real detector."""

import csv
import json

import pydicom
import pytest

from pipeline.core.detections import compute_match_mask
from pipeline.data.annotations.coco import CocoWriter
from pipeline.training.dataset import load_detection_dataset
from tests.support import scans
from tests.support.commands import call_sonofleet, run_sonofleet
from tests.support.sample_site import (
    FORMULA_NAME,
    GROUND_TRUTH,
    IMAGE,
    SCREENSHOT,
    create_sample_site,
)
from tests.support.structured_reports import read_report_groups, validate_and_dump_report

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    return create_sample_site(tmp_path_factory)


def test_csv_export_escapes_formulas_and_never_overwrites(results_directory, tmp_path):
    csv_path = tmp_path / "frames.csv"
    arguments = ("export", results_directory, "--format", "csv", "--out", csv_path)
    call_sonofleet(*arguments)
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        rows_by_source = {row["source"]: row for row in csv.DictReader(file)}
    assert rows_by_source[f"'{FORMULA_NAME}"]["verdict"] == "standard"
    assert rows_by_source["good.dcm"]["best_of_study"] == "True"
    assert rows_by_source["cine.dcm"]["best_of_study"] == "False"
    assert "exists already" in call_sonofleet(*arguments, expected_status=1).stderr


def test_coco_export_loads_as_training_data(results_directory, phantom, tmp_path):
    call_sonofleet("export", results_directory, "--format", "coco", "--out", tmp_path)
    dataset = load_detection_dataset(tmp_path, phantom.manifest.class_names)
    samples = [dataset[index] for index in range(len(dataset))]
    [(image, boxes)] = [(image, boxes) for image, boxes in samples if image.shape == SCREENSHOT.shape]
    assert len(dataset) == 5
    assert len(boxes) == 10
    assert image[:60].max() == 0
    assert compute_match_mask(GROUND_TRUTH.translate(90, 80), boxes).all()


def test_export_omits_files_whose_content_changed(results_directory, tmp_path):
    (tmp_path / "good.dcm").write_bytes(scans.encode_dicom(IMAGE[None]))
    (tmp_path / FORMULA_NAME).write_bytes(scans.encode_image(IMAGE))
    arguments = ("--format", "coco", "--out", tmp_path / "coco", "--input", tmp_path)
    process = call_sonofleet("export", results_directory, *arguments, expected_status=3)
    assert "Wrote 1 frame" in process.stdout
    assert "Left out 4" in process.stdout


def test_structured_report_is_valid_and_references_each_image(results_directory, tmp_path):
    run_sonofleet("export", results_directory, "--format", "sr", "--out", tmp_path)
    [path] = tmp_path.iterdir()
    dump = validate_and_dump_report(path)
    report = pydicom.dcmread(path)
    assert (report.StudyInstanceUID, report.PatientName) == ("1.2.3", "SECRET^MÜLLER")
    [series] = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert [item.ReferencedSOPInstanceUID for item in series.ReferencedSOPSequence] == ["1.2.3.4", "1.2.3.5"]
    groups = read_report_groups(path)
    assert [group["image"] for group in groups.values()] == [None, ("1.2.3.4", None), ("1.2.3.5", 1), ("1.2.3.5", 2)]
    assert (groups["frame 1"]["verdict"], len(groups["frame 1"]["boxes"])) == (["standard"], 10)
    assert sum(len(groups[name]["boxes"]) for name in ("frame 2", "frame 3")) == 9
    assert groups["frame 3"]["reason"] == ["descending aorta not seen"]
    assert dump.count("POLYLINE") == 19
    assert '"1.2.3.5",2)' in dump


def test_evaluate_excludes_labeled_images_without_results(results_directory, phantom, tmp_path):
    writer = CocoWriter(phantom.manifest.class_names, "ground truth")
    writer.add_image(FORMULA_NAME, IMAGE.shape, GROUND_TRUTH)
    writer.add_image("broken.dcm", IMAGE.shape, GROUND_TRUTH)
    (tmp_path / "boxes.json").write_text(writer.to_json())
    arguments = ("--labels", tmp_path / "boxes.json", "--json")
    metrics = json.loads(call_sonofleet("evaluate", results_directory, *arguments, expected_status=3).stdout)
    assert (metrics["images"], metrics["unscreened"], metrics["unlabelled"]) == (1, ["broken.dcm"], 4)
    assert metrics["overall"]["ap50"]["value"] > 90
    assert list(metrics["setups"][0]) == ["sonofleet", "model", "settings"]
