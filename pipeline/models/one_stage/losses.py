"""The losses of the one-stage detector.

The cells near a structure's center are its positives. Their weights sum to 1, so that a structure counts the same
whatever its size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core.detections import Detections
from pipeline.models.layers.box_ops import (
    IGNORE_LABEL,
    compute_pairwise_iou,
    get_box_centers,
    get_box_sizes,
    pad_targets,
)
from pipeline.models.one_stage.network import STRIDE_PX, DensePredictions

# The weights fall off from a box's center as a Gaussian, whose deviation is a fraction of the box's side.
_CENTER_STD_FRACTION = 0.12
_MIN_CENTER_STD_PX = 0.45 * STRIDE_PX
_MIN_RELATIVE_WEIGHT = 0.2
# A positive's target score grows with the IoU of its box, and is 1 from this value.
_FULL_SCORE_IOU = 0.65
_MIN_TARGET_SCORE = 0.3
# A cell whose box matches a structure is no negative, since NMS merges it with the positives.
_IGNORED_IOU = 0.5
_NEGATIVE_WEIGHT = 0.75
# The context of an occluded structure suggests that it is present.
_OCCLUDED_WEIGHT = 1.0
_OCCLUDED_MATCH_IOU = 0.15
_BOX_WEIGHT = 3.0


@dataclass(frozen=True)
class _Matches:
    """The predictions for the classes of each view's N padded boxes, at all L cells."""

    target_boxes: Tensor
    """Shape (B, N, 4)."""
    class_masks: Tensor
    """Shape (B, N, classes), one-hot. It is zero for a padding row."""
    logits: Tensor
    """Shape (B, N, L)."""
    boxes: Tensor
    """Shape (B, N, L, 4)."""
    weights: Tensor
    """Shape (B, N, L). Those of one box sum to 1, and those of a padding row are 0."""

    @classmethod
    def from_targets(cls, predictions: DensePredictions, targets: Sequence[Detections]) -> Self:
        target_boxes, labels = pad_targets(targets, predictions.logits)
        view_indices = torch.arange(len(labels), device=labels.device)[:, None]
        weights = _compute_center_weights(target_boxes, predictions.cell_centers_xy)
        return cls(
            target_boxes,
            _encode_classes(labels, predictions),
            predictions.logits[view_indices, labels],
            predictions.boxes[view_indices, labels],
            weights * (labels != IGNORE_LABEL)[..., None],
        )

    def compute_ious(self) -> Tensor:
        """Return the (B, N, L) IoU of each target with the boxes of its class."""
        return compute_pairwise_iou(self.target_boxes[:, :, None], self.boxes.detach())[:, :, 0]


def compute_dense_losses(
    predictions: DensePredictions, targets: Sequence[Detections], crowd_boxes: Sequence[Detections]
) -> dict[str, Tensor]:
    """Return the losses `class` and `box`, for the arguments of `Detector.compute_losses`."""
    visible = _Matches.from_targets(predictions, [boxes[boxes.scores > 0] for boxes in targets])
    occluded = _Matches.from_targets(predictions, [_select_occluded(boxes) for boxes in targets])
    ious = visible.compute_ious()

    target_scores = (ious / _FULL_SCORE_IOU).clamp(_MIN_TARGET_SCORE, 1)
    positive_loss = functional.binary_cross_entropy_with_logits(
        visible.logits, target_scores, visible.weights, reduction="sum"
    )
    occluded_loss = _compute_occluded_loss(occluded)

    is_ignored = _merge_by_class(visible.class_masks, (visible.weights > 0) | (ious > _IGNORED_IOU))
    if any(map(len, crowd_boxes)):
        is_ignored |= _compute_crowd_mask(predictions, crowd_boxes)
    focal_losses = predictions.logits.sigmoid().square() * functional.softplus(predictions.logits)
    negative_loss = focal_losses.masked_fill(is_ignored, 0).sum()

    matched_boxes = visible.target_boxes[:, :, None].expand_as(visible.boxes)
    box_loss = (_compute_distance_iou_loss(visible.boxes, matched_boxes) * visible.weights).sum()

    normalizer = max(len(targets), sum(map(len, targets)))
    class_loss = positive_loss + _OCCLUDED_WEIGHT * occluded_loss + _NEGATIVE_WEIGHT * negative_loss
    return {"class": class_loss / normalizer, "box": _BOX_WEIGHT * box_loss / normalizer}


def _compute_occluded_loss(occluded: _Matches) -> Tensor:
    """Penalize the center of each occluded structure, and its best detection, which may come from any cell."""
    losses = functional.softplus(occluded.logits)
    is_detection = (occluded.weights > 0) | (occluded.compute_ious() > _OCCLUDED_MATCH_IOU)
    return (losses * occluded.weights).sum() + (losses * is_detection).amax(dim=-1).sum()


def _compute_distance_iou_loss(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Equals torchvision's `distance_box_iou_loss`, whose boolean indexing would synchronize a GPU with the host."""
    overlap_wh = boxes[..., 2:].minimum(target_boxes[..., 2:]) - boxes[..., :2].maximum(target_boxes[..., :2])
    enclosing_wh = boxes[..., 2:].maximum(target_boxes[..., 2:]) - boxes[..., :2].minimum(target_boxes[..., :2])
    intersections = _compute_areas(overlap_wh.relu())
    unions = _compute_areas(get_box_sizes(boxes)) + _compute_areas(get_box_sizes(target_boxes)) - intersections
    squared_distances = (get_box_centers(boxes) - get_box_centers(target_boxes)).square().sum(dim=-1)
    return 1 - intersections / unions + squared_distances / enclosing_wh.square().sum(dim=-1)


def _compute_areas(sizes_wh: Tensor) -> Tensor:
    # The gradient of `prod` searches for zeros, which synchronizes too.
    return sizes_wh[..., 0] * sizes_wh[..., 1]


def _select_occluded(boxes: Detections) -> Detections:
    occluded = boxes[boxes.scores == 0]
    return replace(occluded, scores=np.ones(len(occluded)))


def _encode_classes(labels: Tensor, predictions: DensePredictions) -> Tensor:
    class_count = predictions.logits.shape[1]
    return (labels[..., None] == torch.arange(class_count, device=labels.device)).float()


def _merge_by_class(class_masks: Tensor, cell_masks: Tensor) -> Tensor:
    """Reduce the (B, N, L) masks of N boxes to their (B, classes, L) unions."""
    return class_masks.transpose(1, 2) @ cell_masks.float() > 0


def _compute_center_weights(boxes: Tensor, cell_centers_xy: Tensor) -> Tensor:
    """Return (B, N, L) weights. The cell nearest to a box's center has one, however small the box is."""
    deviations = (_CENTER_STD_FRACTION * get_box_sizes(boxes)).clamp(min=_MIN_CENTER_STD_PX)
    offsets = (cell_centers_xy - get_box_centers(boxes)[:, :, None]) / deviations[:, :, None]
    weights = (-offsets.square().sum(dim=-1) / 2).softmax(dim=-1)
    weights = weights * (weights >= _MIN_RELATIVE_WEIGHT * weights.amax(dim=-1, keepdim=True))
    return weights / weights.sum(dim=-1, keepdim=True)


def _compute_crowd_mask(predictions: DensePredictions, crowd_boxes: Sequence[Detections]) -> Tensor:
    """Mark, for each class, the cells that lie in or beside one of its crowd boxes. Shape (B, classes, L)."""
    boxes, labels = pad_targets(crowd_boxes, predictions.logits)
    distances = (predictions.cell_centers_xy - get_box_centers(boxes)[:, :, None]).abs()
    is_inside = (distances <= get_box_sizes(boxes)[:, :, None] / 2 + STRIDE_PX).all(dim=-1)
    return _merge_by_class(_encode_classes(labels, predictions), is_inside)
