import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.core.detections import Detections
from pipeline.data.annotations.loading import read_annotations
from pipeline.data.annotations.types import AnnotationSet, ImageAnnotation
from pipeline.evaluation.bootstrap import Estimate
from pipeline.evaluation.detection import compute_ap_samples, evaluate_detections
from tests.support.detections import make_detections, to_rows

BOX = make_detections((0, 0, 10, 10))
NO_BOXES = Detections.empty()


def build_annotations(per_image):
    return AnnotationSet(Path(), ("a", "b"), tuple(ImageAnnotation("", None, boxes) for boxes in per_image))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_zero_ids_sparse_ids_and_alternate_class_spellings_score_full_ap(encoding, tmp_path):
    coco = {
        "images": [{"id": 0, "file_name": "a.png", "width": 99, "height": 50}, {"id": 5, "file_name": "sub\\b.png"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 70, "bbox": [1, 2, 10, 20]}],
        "categories": [{"id": 3, "name": "NT"}, {"id": 70, "name": "Nasal_Bone "}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco), encoding)

    annotations = read_annotations(tmp_path / "boxes.json").remap_classes(["nasal bone"])
    metrics = evaluate_detections(annotations, [make_detections((1, 2, 11, 22, 0.9)), NO_BOXES])

    assert [(image.name, to_rows(image.boxes)) for image in annotations.images] == [
        ("a.png", [(1, 2, 11, 22, 1, 0)]),
        ("sub/b.png", []),
    ]
    assert metrics.overall.ap.value == pytest.approx(100)


def test_average_precision_on_worked_example():
    # A false positive outranks the only true positive: precision is 1/2 up to recall 1/2, or 51 of 101 levels.
    detections = [make_detections((0, 0, 10, 7.2, 0.5)), make_detections((50, 50, 60, 60, 0.9))]
    metrics = evaluate_detections(build_annotations([BOX, BOX]), detections)
    assert metrics.overall.ap50.value == pytest.approx(50 * 51 / 101)
    # IoU 0.72 passes five of the ten thresholds.
    assert metrics.overall.ap.value == pytest.approx(25 * 51 / 101)
    assert list(metrics.per_class) == ["a"]


def test_ap50_gain_is_paired_by_image():
    annotations = build_annotations([BOX] * 10)
    half_recall = [BOX, NO_BOXES] * 5
    baseline = compute_ap_samples(annotations, half_recall)
    assert compute_ap_samples(annotations, half_recall).compute_ap50_gain(baseline) == Estimate(0, 0, 0)
    gain = compute_ap_samples(annotations, [BOX] * 10).compute_ap50_gain(baseline)
    assert 0 < gain.low < gain.value == pytest.approx(100 * 50 / 101)


def test_no_detections_give_zero_ap_under_documented_json_keys():
    zero = {"value": 0, "low": 0, "high": 0}
    expected_ap = {"boxes": 1, "ap50": zero, "ap": zero}
    metrics = evaluate_detections(build_annotations([BOX]), [NO_BOXES])
    assert metrics.model_dump() == {"images": 1, "overall": expected_ap, "structures": {"a": expected_ap}}


def test_detection_in_crowd_region_is_ignored():
    image = ImageAnnotation("", None, BOX, crowd_boxes=make_detections((40, 40, 90, 90)))
    detections = make_detections((50, 50, 60, 60, 0.9), (0, 0, 10, 10, 0.5))
    metrics = evaluate_detections(AnnotationSet(Path(), ("a",), (image,)), [detections])
    assert metrics.overall.ap.low == pytest.approx(100)


def test_interval_matches_running_pycocotools_on_each_resample():
    rng = np.random.default_rng(1)
    targets = [make_detections((0, 0, 20, 20), (30, 30, 50, 60, 1, 1))[: rng.integers(1, 3)] for _ in range(15)]
    detections = []
    for boxes in targets:
        doubled = Detections.concatenate([boxes, boxes])
        noisy_xyxy = doubled.xyxy + rng.normal(0, 2.5, doubled.xyxy.shape)
        detections.append(replace(doubled, xyxy=noisy_xyxy, scores=rng.random(len(doubled))))

    resampled_aps = []
    for image_weights in np.random.default_rng(0).multinomial(15, np.full(15, 1 / 15), 40):
        indices = np.repeat(np.arange(15), image_weights)
        annotations = build_annotations(targets[index] for index in indices)
        metrics = evaluate_detections(annotations, [detections[index] for index in indices], resample_count=0)
        resampled_aps.append(metrics.overall.ap.value)

    ap = evaluate_detections(build_annotations(targets), detections, resample_count=40).overall.ap
    assert [ap.low, ap.high] == pytest.approx(np.percentile(resampled_aps, [2.5, 97.5]))
    assert ap.high - ap.low > 5
