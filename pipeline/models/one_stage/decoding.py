"""Reduce dense predictions to each view's detections, with fixed-shape tensors."""

import torch
from torch import Tensor

from pipeline.models.layers.box_ops import apply_per_class_nms, clip_boxes, compute_pairwise_iou, gather_rows
from pipeline.models.one_stage.network import DensePredictions

_CANDIDATES_PER_INSTANCE = 48
_MAX_CANDIDATES_PER_CLASS = 384
_MIN_VOTER_IOU = 0.6
_MIN_VOTE_SUM = 1e-12


def decode_detections(predictions: DensePredictions, sizes_hw: Tensor, max_instance_count: int) -> Tensor:
    """Select each class's best cells, average the boxes that agree, and apply NMS.

    Args:
        predictions: The head's output.
        sizes_hw: Shape (B, 2), the size of each view before padding.
        max_instance_count: The most instances of one class in a training image.

    Returns:
        The (B, N, 6) tensor of `apply_per_class_nms`.
    """
    is_in_view = (predictions.cell_centers_xy < sizes_hw.flip(1)[:, None]).all(dim=-1)
    scores = predictions.logits.sigmoid() * is_in_view[:, None]
    candidate_count = min(_CANDIDATES_PER_INSTANCE * max(1, max_instance_count), _MAX_CANDIDATES_PER_CLASS)
    scores, cell_indices = scores.topk(min(candidate_count, scores.shape[-1]))
    boxes = _vote_on_boxes(gather_rows(predictions.boxes, cell_indices), scores)
    return apply_per_class_nms(clip_boxes(boxes, sizes_hw), scores)


def _vote_on_boxes(boxes: Tensor, scores: Tensor) -> Tensor:
    """Replace each box by the weighted mean of those that overlap it (Gidaris and Komodakis, 2015)."""
    is_voter = compute_pairwise_iou(boxes, boxes) > _MIN_VOTER_IOU
    votes = torch.where(is_voter, scores[..., None, :].square(), 0)
    return votes @ boxes / votes.sum(dim=-1, keepdim=True).clamp(min=_MIN_VOTE_SUM)
