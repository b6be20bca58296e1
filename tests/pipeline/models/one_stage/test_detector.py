import copy

import numpy as np
import pytest
import torch
from torchvision.ops import distance_box_iou_loss

from pipeline.core.detections import Detections, box_iou
from pipeline.models.manifest import OneStageArchitecture, Structure
from pipeline.models.one_stage.decoding import decode_detections
from pipeline.models.one_stage.detector import OneStageDetector
from pipeline.models.one_stage.losses import compute_dense_losses
from pipeline.models.one_stage.network import DensePredictions
from tests.support.detections import make_detections

STRUCTURES = (Structure(name="disk", max_per_image=1, median_wh=(30, 30)), Structure(name="bar", max_per_image=2))
CELL_CENTERS_XY = (torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1) + 0.5) * 8


def make_predictions(logit=0.0):
    """Return predictions of two classes for one 64 px view, with a box of 4 px on each cell."""
    boxes = torch.cat([CELL_CENTERS_XY - 2, CELL_CENTERS_XY + 2], dim=1).repeat(1, 2, 1, 1)
    return DensePredictions(torch.full((1, 2, 64), logit, requires_grad=True), boxes, CELL_CENTERS_XY)


def compute_score_gradients(targets, crowd_boxes=(), logit=0.0):
    predictions = make_predictions(logit)
    compute_dense_losses(predictions, [targets], crowd_boxes)["class"].backward()
    return predictions.logits.grad[0].view(2, 8, 8)


@pytest.mark.parametrize("box", [(19, 43, 20, 44), (4, 28, 36, 60)], ids=["smaller than a cell", "large"])
def test_only_the_center_of_a_box_is_positive_and_only_for_its_class(box):
    gradients = compute_score_gradients(make_detections((*box, 1, 1)), logit=-5.0)
    assert (gradients < 0).nonzero().tolist() == [[1, 5, 2]]


def test_crowd_box_removes_the_background_loss_of_its_own_class_only():
    gradients = compute_score_gradients(Detections.empty(), [make_detections((0, 0, 64, 64, 1, 1))])
    assert (gradients[0] > 0).all()
    assert (gradients[1] == 0).all()


def test_occluded_structure_is_a_stronger_negative_than_the_background():
    gradients = compute_score_gradients(make_detections((17, 41, 19, 43, 0, 1)))
    assert gradients[1, 5, 2] > 2 * gradients[1, 0, 0] > 0
    assert gradients[0, 5, 2] == gradients[0, 0, 0]


def test_detection_of_an_occluded_structure_is_penalized_from_any_cell():
    predictions = make_predictions(logit=-5.0)
    predictions.boxes[0, 1, 0] = torch.tensor([36.0, 36, 50, 50])
    logits = predictions.logits.detach().clone()
    logits[0, :, 0] = -2
    predictions = predictions._replace(logits=logits.requires_grad_())
    compute_dense_losses(predictions, [make_detections((38, 38, 50, 50, 0, 1))], ())["class"].backward()
    assert logits.grad[0, 1, 0] > 10 * logits.grad[0, 0, 0]


def test_test_time_norm_reduces_the_effect_of_a_gain_change_also_when_optimized():
    torch.manual_seed(0)
    detector = OneStageDetector(OneStageArchitecture(pyramid_channels=16), STRUCTURES)
    image = 200 * torch.rand(96, 96)
    with torch.no_grad():
        for _ in range(40):
            detector.encode([image])
    detector.network.eval()

    def measure_error(test_time_norm):
        features = detector.encode([image, image / 2 + 90], test_time_norm=test_time_norm).feature_maps["8"]
        return (features[0] - features[1]).abs().mean().item()

    normalized_error = measure_error(True)
    assert normalized_error < measure_error(False)
    detector.optimize_for_inference(torch.float32)
    assert measure_error(True) == pytest.approx(normalized_error, rel=1e-3)


def test_box_loss_equals_torchvision():
    target_xyxy = [17.0, 41, 21, 49]
    loss = compute_dense_losses(make_predictions(), [make_detections(target_xyxy)], ())["box"]
    expected = distance_box_iou_loss(torch.tensor([18.0, 42, 22, 46]), torch.tensor(target_xyxy))
    assert loss.item() == pytest.approx(3 * expected.item())


def test_decoding_averages_agreeing_boxes_keeps_two_instances_and_ignores_padding():
    logits, boxes, centers = make_predictions(logit=-20.0)
    logits = logits.detach()
    logits[0, 1, [0, 1, 32, 7]] = torch.tensor([2.0, 2, 1, 5])
    boxes[0, 1, [0, 1, 32]] = torch.tensor([[0.0, 0, 20, 20], [2, 0, 22, 20], [0, 30, 10, 40]])
    (rows,) = decode_detections(DensePredictions(logits, boxes, centers), torch.tensor([[64.0, 48]]), 2)
    expected = [[1, 0, 21, 20, 0.881, 1], [0, 30, 10, 40, 0.731, 1]]
    np.testing.assert_allclose(rows[rows[:, 4] > 0], expected, atol=1e-3)


def test_inference_and_training_step_do_not_synchronize_with_device():
    detector = OneStageDetector(OneStageArchitecture(), STRUCTURES)
    detector.network.to("meta")
    features = detector.encode([torch.zeros(64, 96, device="meta")] * 2)
    targets = [make_detections((5, 5, 30, 30)), make_detections((5, 5, 30, 30, 0, 1))]
    losses = detector.compute_losses(features, targets, targets)
    sum(losses.values()).backward()
    predictions = detector.network.predict(features.feature_maps["8"])
    assert decode_detections(predictions, torch.zeros(2, 2, device="meta"), 2).shape[::2] == (2, 6)


def test_detector_learns_its_boxes_and_keeps_them_when_optimized():
    torch.manual_seed(0)
    detector = OneStageDetector(OneStageArchitecture(pyramid_channels=16), STRUCTURES)
    targets = [make_detections((8, 10, 36, 40), (40, 30, 60, 56, 1, 1)), make_detections((30, 26, 58, 56))]
    views = [torch.zeros(64, 64), torch.zeros(64, 64)]
    for view, target in zip(views, targets, strict=True):
        for (x0, y0, x1, y1), label in zip(target.xyxy.astype(int), target.labels, strict=True):
            view[y0:y1, x0:x1] = 120 * (1 + label)
    optimizer = torch.optim.Adam(detector.network.parameters(), 1e-2, fused=True)
    for _ in range(50):
        optimizer.zero_grad()
        sum(detector.compute_losses(detector.encode(views), targets).values()).backward()
        optimizer.step()

    detector.network.eval()
    optimized = copy.deepcopy(detector)
    optimized.optimize_for_inference(torch.int8)
    with torch.no_grad():
        outputs = [model.detect(model.encode(views))[0].keep_top_per_class([1, 1]) for model in (detector, optimized)]
    assert sorted(outputs[0].labels) == [0, 1]
    assert (box_iou(outputs[0].xyxy, targets[0].xyxy)[[0, 1], outputs[0].labels] > 0.5).all()
    np.testing.assert_allclose(outputs[1].xyxy, outputs[0].xyxy, atol=0.05)
