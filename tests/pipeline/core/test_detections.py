import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given

from pipeline.core.detections import Detections, box_iou, compute_match_mask
from pipeline.core.geometry import compute_containment_mask
from tests.support.detections import make_detections, make_detections_strategy, to_rows


def test_inconsistent_shapes_are_rejected():
    with pytest.raises(ValueError, match=r"got \(\(1, 4\), \(2,\), \(1,\)\)"):
        Detections.from_arrays([[0, 0, 1, 1]], [0.5, 0.5], [0])


def test_clip_to_image_drops_invalid_and_outside_boxes():
    detections = make_detections((-5, 2, 30, 8), (25, 0, 40, 5), (np.nan, 0, 1, 1), (3, 3, 3, 9), (1, 1, 2, 2, 0))
    assert to_rows(detections.clip_to_image((10, 20))) == [(0, 2, 20, 8, 1, 0)]


def test_keep_top_per_class_applies_each_limit():
    scores_and_labels = [(0.2, 0), (0.9, 1), (0.7, 0), (0.8, 1), (0.1, 1), (0.95, 2)]
    detections = make_detections(*[(0, 0, 1, 1, score, label) for score, label in scores_and_labels])
    assert detections.keep_top_per_class([1, 2, 0]).scores.tolist() == [0.9, 0.8, 0.7]


@given(make_detections_strategy(), make_detections_strategy())
def test_box_iou_matches_torchvision(first, second):
    expected = torchvision.ops.box_iou(torch.tensor(first.xyxy), torch.tensor(second.xyxy))
    np.testing.assert_allclose(box_iou(first.xyxy, second.xyxy), expected, atol=1e-9)


def test_match_needs_the_same_class_and_half_overlap():
    detections = make_detections((0, 0, 10, 5), (0, 0, 10, 4.9), (0, 0, 10, 10, 1, 1))
    assert compute_match_mask(detections, make_detections((0, 0, 10, 10))).tolist() == [True, False, False]


def test_containment_excludes_right_and_bottom_edges():
    points_xy = np.array([[0, 0], [9.9, 4.9], [10, 2], [2, 5], [-0.1, 2]])
    assert compute_containment_mask(points_xy, (0, 0, 10, 5)).tolist() == [True, True, False, False, False]
