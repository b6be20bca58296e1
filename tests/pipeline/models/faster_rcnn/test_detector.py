"""The batched RPN and ROI heads, compared with the torchvision code that they replace."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.models.detection.image_list import ImageList

from pipeline.core.detections import Detections
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.inference.predictor import Predictor
from pipeline.inference.views import build_views
from pipeline.models.faster_rcnn.roi_heads import pool_roi_features
from pipeline.models.faster_rcnn.rpn import RPNOutputs
from pipeline.models.layers.box_ops import to_device
from pipeline.models.loading import load_detector
from tests.support.detections import make_detections

IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 0)
HALF_SIZE_VIEW = torch.tensor(IMAGE[::2, ::2]).float()
VIEWS = [HALF_SIZE_VIEW, HALF_SIZE_VIEW[:150, 40:].flip(1)]
# The phantom model's inference settings.
PRE_NMS_COUNT = 144
POST_NMS_COUNT = 48


@pytest.fixture
def detector(phantom):
    return load_detector(phantom, torch.device("cpu"))


def select_proposals(detector, features):
    rpn_outputs = RPNOutputs.from_features(detector.network.rpn, features.feature_maps)
    return rpn_outputs.select_proposals(to_device(features.sizes_hw, features.batch), PRE_NMS_COUNT, POST_NMS_COUNT)


@pytest.mark.parametrize("views", [VIEWS, [HALF_SIZE_VIEW[60:90, 90:150]]], ids=["batch", "too-few-anchors"])
@torch.no_grad()
def test_proposals_equal_torchvision(views, detector):
    features = detector.encode(views)
    rpn = detector.network.rpn
    rpn._pre_nms_top_n["testing"] = PRE_NMS_COUNT
    rpn._post_nms_top_n["testing"] = POST_NMS_COUNT
    rpn_maps = {name: features.feature_maps[name] for name in ("8", "16", "32")}
    expected_proposals, _ = rpn(ImageList(features.batch, features.sizes_hw), rpn_maps)
    for boxes, valid_mask, expected in zip(*select_proposals(detector, features), expected_proposals, strict=True):
        torch.testing.assert_close(boxes[valid_mask], expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_detections_equal_torchvision_on_same_features(detector):
    features = detector.encode(VIEWS)
    rois = select_proposals(detector, features).boxes
    roi_heads = detector.network.roi_heads
    roi_heads.score_thresh = 0.02
    outputs = roi_heads.box_predictor(roi_heads.box_head(pool_roi_features(features.feature_maps, rois)))
    expected = roi_heads.postprocess_detections(*outputs, list(rois), features.sizes_hw)
    for actual, xyxy, scores, labels in zip(detector.detect(features), *expected, strict=True):
        assert len(actual) > 5
        np.testing.assert_allclose(actual.xyxy, xyxy, atol=1e-3)
        np.testing.assert_allclose(actual.scores, scores, atol=1e-6)
        np.testing.assert_array_equal(actual.labels + 1, labels)


@torch.no_grad()
def test_detections_are_independent_of_other_view_sizes_in_batch(detector):
    batched = detector.detect(detector.encode(VIEWS))
    (single,) = detector.detect(detector.encode(VIEWS[:1]))
    np.testing.assert_allclose(batched[0].xyxy, single.xyxy, atol=0.01)
    height, width = VIEWS[1].shape
    assert (batched[1].xyxy <= [width, height, width, height]).all()


def test_empty_targets_give_zero_regression_loss(detector):
    losses = detector.compute_losses(detector.encode(VIEWS), [Detections.empty()] * 2)
    assert losses["box"] == losses["proposal_box"] == 0
    assert 0 < losses["class"] < np.inf


@torch.no_grad()
def test_zero_score_target_is_background(detector):
    visible = GROUND_TRUTH.with_boxes(GROUND_TRUTH.xyxy / 2)
    occluded = replace(visible, scores=np.zeros_like(visible.scores))
    features = detector.encode([HALF_SIZE_VIEW])
    visible_losses = detector.compute_losses(features, [visible])
    occluded_losses = detector.compute_losses(features, [occluded])
    assert occluded_losses["box"] == 0 < visible_losses["box"]
    assert occluded_losses["class"] > 4 * visible_losses["class"]


@torch.no_grad()
def test_crowd_region_has_no_background_loss_and_keeps_its_objects(detector):
    features = detector.encode([HALF_SIZE_VIEW])
    crowd = make_detections((-999, -999, 999, 999, 1, 0))
    background_losses = detector.compute_losses(features, [Detections.empty()])
    crowd_losses = detector.compute_losses(features, [Detections.empty()], [crowd])
    object_losses = detector.compute_losses(features, [make_detections((20, 20, 60, 60, 1, 0))], [crowd])
    for name in ("objectness", "class"):
        assert crowd_losses[name] == 0 < background_losses[name]
    assert all(loss > 0 for loss in object_losses.values())


def test_inference_and_training_step_do_not_synchronize_with_device(phantom):
    """Tensors on the meta device have no values, so any operation that would wait for a GPU fails."""
    detector = load_detector(phantom, torch.device("meta"))
    features = detector.encode([view.to("meta") for view in VIEWS])
    assert detector.detect_padded(features).shape == (2, 100, 6)
    losses = detector.compute_losses(features, [GROUND_TRUTH, Detections.empty()])
    sum(losses.values()).backward()
    assert detector.network.backbone.resnet.conv1.weight.grad.is_meta


@pytest.mark.parametrize(("dtype", "tolerance_px"), [(torch.float32, 0.01), (torch.bfloat16, 1.5), (torch.int8, 2)])
def test_optimized_detector_matches_unoptimized(dtype, tolerance_px, detector, phantom):
    manifest = phantom.manifest
    views = build_views("single", IMAGE.shape, manifest.preprocessing)

    def detect_sorted_boxes():
        (detections,) = Predictor(detector, manifest).detect_views(IMAGE, views)
        detections = detections.keep_top_per_class(manifest.max_per_class)
        return detections.xyxy[np.lexsort((detections.xyxy[:, 0], detections.labels))]

    expected = detect_sorted_boxes()
    assert len(expected) == 10
    detector.optimize_for_inference(dtype)
    np.testing.assert_allclose(detect_sorted_boxes(), expected, atol=tolerance_px)
    assert not any("forward" in vars(module) for module in detector.network.modules())


@pytest.mark.parametrize("image_hw", [(1, 1), (2, 3000), (480, 640)])
def test_blank_image_of_any_shape_has_no_confident_detection(image_hw, phantom):
    (output,) = Predictor.from_model(phantom).detect_with_tta([np.zeros(image_hw, np.uint8)], "fast")
    assert not any((detections.scores > 0.5).any() for detections in output.detections)
