"""Fixed-shape box operations and ROIAlign, compared with torchvision."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from pipeline.models.layers.box_ops import (
    compute_nms_mask,
    compute_pairwise_iou,
    decode_boxes,
    encode_boxes,
    sample_balanced,
)
from pipeline.models.layers.roi_align import multilevel_roi_align, roi_align

SEEDS = st.integers(0, 10_000)


def generate_boxes(*shape):
    top_left = torch.rand(*shape, 2) * 100 - 10
    return torch.cat([top_left, top_left + 1 + torch.rand(*shape, 2) * 60], dim=-1)


@given(SEEDS, st.sampled_from([0.3, 0.5, 0.7]))
def test_iou_and_nms_equal_torchvision(seed, iou_threshold):
    torch.manual_seed(seed)
    batched_boxes = generate_boxes(3, 120)
    valid_masks = torch.rand(3, 120) < 0.9
    keep_masks = compute_nms_mask(batched_boxes, valid_masks, iou_threshold)
    for boxes, valid_mask, keep_mask in zip(batched_boxes, valid_masks, keep_masks, strict=True):
        torch.testing.assert_close(compute_pairwise_iou(boxes, boxes), torchvision.ops.box_iou(boxes, boxes))
        valid_boxes = boxes[valid_mask]
        descending_scores = -torch.arange(len(valid_boxes)).float()
        expected_indices = torchvision.ops.nms(valid_boxes, descending_scores, iou_threshold)
        assert torch.equal(boxes[keep_mask], valid_boxes[expected_indices])


@given(SEEDS)
def test_decode_inverts_encode(seed):
    torch.manual_seed(seed)
    reference_boxes, target_boxes = generate_boxes(2, 20)
    decoded_boxes = decode_boxes(reference_boxes, *encode_boxes(reference_boxes, target_boxes))
    torch.testing.assert_close(decoded_boxes, target_boxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected_counts"),
    [(30, 30, (5, 5)), (2, 30, (2, 8)), (30, 1, (5, 1)), (0, 0, (0, 0))],
)
def test_balanced_sample_is_at_most_half_positive(positive_count, negative_count, expected_counts):
    labels = torch.tensor([[1] * positive_count + [-1] * negative_count + [0] * 20])
    indices, sample_mask = sample_balanced(labels == 1, labels == -1, 10)
    sampled_labels = labels.gather(1, indices)[sample_mask].tolist()
    assert (sampled_labels.count(1), sampled_labels.count(-1)) == expected_counts
    assert len(sampled_labels) == sum(expected_counts)


def test_multilevel_roi_align_pools_each_roi_from_its_level_and_view():
    torch.manual_seed(0)
    feature_maps = {stride: torch.randn(2, 3, 96 // stride, 128 // stride) for stride in (4, 8, 16)}
    rois = generate_boxes(2, 30)
    levels = torch.randint(3, (2, 30))
    pooled_by_level = torch.stack(
        [torchvision.ops.roi_align(feature_maps[stride], list(rois), 7, 1 / stride, 2) for stride in feature_maps]
    )
    expected = pooled_by_level[levels.flatten(), torch.arange(60)]
    torch.testing.assert_close(multilevel_roi_align(feature_maps, rois, levels, 7), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(2, False), (0, True)])
def test_roi_align_equals_torchvision_in_value_and_gradient(sampling_ratio, aligned):
    torch.manual_seed(0)
    feature_map = torch.randn(2, 5, 20, 30, requires_grad=True)
    top_left = torch.rand(60, 2) * 150 - 25
    rois = torch.cat([torch.randint(2, (60, 1)), top_left, top_left + torch.rand(60, 2) ** 3 * 90], dim=1)
    actual = roi_align(feature_map, rois, 7, 0.25, sampling_ratio, aligned)
    expected = torchvision.ops.roi_align(feature_map, rois, 7, 0.25, sampling_ratio, aligned)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    (actual_gradient,) = torch.autograd.grad(actual.square().sum(), feature_map)
    (expected_gradient,) = torch.autograd.grad(expected.square().sum(), feature_map)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-2, rtol=1e-3)
