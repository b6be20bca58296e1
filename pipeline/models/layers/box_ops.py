"""Operations on fixed-shape `xyxy` box tensors of shape (..., N, 4).

torchvision loops over images and drops rows as it filters, and each data-dependent shape synchronizes the GPU with the
host. These functions mask rows instead, so that a whole batch is enqueued without synchronization.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.core.detections import Detections

IGNORE_LABEL = -1

# Lies outside every view, so it overlaps no proposal. Its positive area keeps IoU and box deltas finite.
_PADDING_BOX_XYXY = (-9.0, -9.0, -8.0, -8.0)
# torchvision's `bbox_xform_clip`.
_MAX_LOG_SCALE = math.log(1000 / 16)
_MIN_REFERENCE_SIZE_PX = 1e-3
_MAX_NMS_ITERATIONS = 12
_SCORE_THRESHOLD = 0.02
_NMS_IOU_THRESHOLD = 0.5
_MIN_BOX_SIZE_PX = 1e-2
_MAX_DETECTIONS_PER_VIEW = 100
# Added to uniform random numbers in [0, 1), these order the rows: selected positives, negatives, then all others.
_POSITIVE_PRIORITY = 4
_NEGATIVE_PRIORITY = 2
_MIN_CROWD_COVERAGE = 0.5
# The RPN's background threshold. It catches the anchors that are larger than a small `difficult` box.
_MIN_CROWD_IOU = 0.3


def to_device(values: object, reference: Tensor) -> Tensor:
    """Copy array-like `values` to the device of `reference` as float32, without blocking."""
    return torch.tensor(values, dtype=torch.float32).to(reference.device, non_blocking=True)


def pad_targets(targets: Sequence[Detections], reference: Tensor) -> tuple[Tensor, Tensor]:
    """Pad the boxes of B views to a common count N, on the device of `reference`.

    Returns:
        Boxes of shape (B, N, 4) and labels of shape (B, N). Padding rows and boxes with score 0 have `IGNORE_LABEL`.
    """
    max_box_count = max(1, *map(len, targets))
    padded = np.tile([*_PADDING_BOX_XYXY, IGNORE_LABEL], (len(targets), max_box_count, 1))
    for view_rows, target in zip(padded, targets, strict=True):
        labels = np.where(target.scores > 0, target.labels, IGNORE_LABEL)
        view_rows[: len(target)] = np.column_stack([target.xyxy, labels])
    padded_tensor = to_device(padded, reference)
    return padded_tensor[..., :4], padded_tensor[..., 4].long()


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return (width, height), of shape (..., 2)."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centers(boxes: Tensor) -> Tensor:
    """Return (x, y), of shape (..., 2)."""
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def decode_boxes(reference_boxes: Tensor, center_deltas: Tensor, log_scales: Tensor) -> Tensor:
    """Apply Faster R-CNN box deltas.

    Args:
        reference_boxes: Anchors or proposals, of shape (..., 4).
        center_deltas: (dx, dy) in units of the reference box's size, of shape (..., 2).
        log_scales: (dw, dh), the logarithms of the size ratios, of shape (..., 2).
    """
    sizes = get_box_sizes(reference_boxes)
    centers = get_box_centers(reference_boxes) + center_deltas * sizes
    half_sizes = log_scales.clamp(max=_MAX_LOG_SCALE).exp() * sizes / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def encode_boxes(reference_boxes: Tensor, target_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center deltas and log scales that `decode_boxes` needs. Empty reference boxes give finite values."""
    sizes = get_box_sizes(reference_boxes).clamp(min=_MIN_REFERENCE_SIZE_PX)
    center_deltas = (get_box_centers(target_boxes) - get_box_centers(reference_boxes)) / sizes
    log_scales = (get_box_sizes(target_boxes) / sizes).log()
    return center_deltas, log_scales


def clip_boxes(boxes: Tensor, sizes_hw: Tensor) -> Tensor:
    """Clip (B, ..., 4) boxes to their views, whose sizes have shape (B, 2)."""
    max_xyxy = sizes_hw.flip(1).repeat(1, 2)
    broadcast_shape = (-1, *[1] * (boxes.ndim - 2), 4)
    return boxes.clamp(min=0).minimum(max_xyxy.view(broadcast_shape))


def compute_pairwise_iou(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return the (..., N, M) IoU of (..., N, 4) and (..., M, 4) boxes.

    Processing one contiguous coordinate at a time is several times faster than `torchvision.ops.box_iou`.
    """
    a_x0, a_y0, a_x1, a_y1 = boxes_a.movedim(-1, 0).contiguous()[..., :, None]
    b_x0, b_y0, b_x1, b_y1 = boxes_b.movedim(-1, 0).contiguous()[..., None, :]
    overlap_x = a_x1.minimum(b_x1).sub_(a_x0.maximum(b_x0)).relu_()
    overlap_y = a_y1.minimum(b_y1).sub_(a_y0.maximum(b_y0)).relu_()
    intersection = overlap_x.mul_(overlap_y)
    area_a = (a_x1 - a_x0) * (a_y1 - a_y0)
    area_b = (b_x1 - b_x0) * (b_y1 - b_y0)
    union = (area_a + area_b).sub_(intersection)
    return intersection.div_(union)


def compute_crowd_mask(boxes: Tensor, crowd_boxes: Tensor) -> Tensor:
    """Test which of (..., N, 4) boxes lie mostly inside, or match, any of (..., M, 4) crowd boxes. Shape (..., N)."""
    min_xy = boxes[..., :, None, :2].maximum(crowd_boxes[..., None, :, :2])
    max_xy = boxes[..., :, None, 2:].minimum(crowd_boxes[..., None, :, 2:])
    intersection = (max_xy - min_xy).relu().prod(dim=-1)
    is_covered = intersection > _MIN_CROWD_COVERAGE * get_box_sizes(boxes).prod(dim=-1, keepdim=True)
    is_matched = compute_pairwise_iou(boxes, crowd_boxes) >= _MIN_CROWD_IOU
    return (is_covered | is_matched).any(dim=-1)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select (..., K) row indices from (..., N, C) values, giving shape (..., K, C)."""
    return values.gather(-2, indices[..., None].expand(*indices.shape, values.shape[-1]))


def compute_nms_mask(sorted_boxes: Tensor, valid_mask: Tensor, iou_threshold: float) -> Tensor:
    """Run non-maximum suppression as Cluster-NMS (Zheng et al., 2021).

    Each iteration resolves one more link in a chain of overlapping boxes. Chains are short, so the iterations are
    bounded.

    Args:
        sorted_boxes: Shape (..., N, 4), sorted by descending score.
        valid_mask: Shape (..., N). Invalid boxes are not kept and suppress no other box.
        iou_threshold: A box is suppressed by a kept, higher-scoring box whose IoU with it exceeds this value.

    Returns:
        A boolean mask of shape (..., N) that is true for the kept boxes.
    """
    suppression_matrix = compute_pairwise_iou(sorted_boxes, sorted_boxes).gt_(iou_threshold).triu_(1)
    keep_mask = valid_mask
    for _ in range(_MAX_NMS_ITERATIONS):
        previous_mask = keep_mask
        suppressor_counts = (previous_mask[..., None, :].float() @ suppression_matrix)[..., 0, :]
        keep_mask = valid_mask & (suppressor_counts == 0)
        # On a GPU, the convergence test would synchronize with the host.
        if keep_mask.is_cpu and keep_mask.equal(previous_mask):
            break
    return keep_mask


def apply_per_class_nms(boxes: Tensor, scores: Tensor) -> Tensor:
    """Reduce (B, classes, N, 4) boxes and (B, classes, N) scores to each view's best detections.

    Returns:
        Shape (B, N, 6): x0, y0, x1, y1, score and label, by descending score. Padding rows have score 0.
    """
    scores, order = scores.sort(descending=True, stable=True)
    boxes = gather_rows(boxes, order)
    valid_mask = (scores > _SCORE_THRESHOLD) & (get_box_sizes(boxes) >= _MIN_BOX_SIZE_PX).all(dim=-1)
    keep_mask = compute_nms_mask(boxes, valid_mask, _NMS_IOU_THRESHOLD)

    _, class_count, roi_count = scores.shape
    detection_count = min(_MAX_DETECTIONS_PER_VIEW, class_count * roi_count)
    top_scores, top_indices = scores.where(keep_mask, 0).flatten(1).topk(detection_count)
    top_boxes = gather_rows(boxes.flatten(1, 2), top_indices)
    top_labels = top_indices // roi_count
    return torch.cat([top_boxes, top_scores[..., None], top_labels[..., None]], dim=-1)


def copy_detections_to_cpu(padded_detections: Tensor) -> list[Detections]:
    """Convert a (B, N, 6) tensor to `Detections`. This is the forward pass's only synchronization with the device."""
    detections = []
    for padded_rows in padded_detections.numpy(force=True):
        rows = padded_rows[padded_rows[:, 4] > 0]
        detections.append(Detections.from_arrays(rows[:, :4], rows[:, 4], rows[:, 5]))
    return detections


def sample_balanced(positive_mask: Tensor, negative_mask: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
    """Randomly sample rows of each view, of which at most half are positive.

    Args:
        positive_mask: Shape (B, N).
        negative_mask: Shape (B, N).
        sample_count: Samples per view. K is the minimum of this value and N.

    Returns:
        Indices of shape (B, K), and a (B, K) mask that is false where the index is only padding.
    """
    random_keys = torch.rand(positive_mask.shape, device=positive_mask.device)
    sample_count = min(sample_count, positive_mask.shape[1])
    positive_indices = (random_keys + positive_mask).topk(sample_count // 2).indices
    selected_positives = torch.zeros_like(positive_mask).scatter(1, positive_indices, True) & positive_mask
    priorities = random_keys + _POSITIVE_PRIORITY * selected_positives + _NEGATIVE_PRIORITY * negative_mask
    top_priorities, indices = priorities.topk(sample_count)
    return indices, top_priorities >= _NEGATIVE_PRIORITY
