"""Detections and losses of the ROI heads, batched over views.

The weights and the post-processing results are those of torchvision's `RoIHeads`. Class 0 is the background.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.roi_heads import RoIHeads

from pipeline.models.faster_rcnn.rpn import SMOOTH_L1_BETA, Proposals
from pipeline.models.layers.box_ops import (
    apply_per_class_nms,
    clip_boxes,
    compute_crowd_mask,
    compute_pairwise_iou,
    decode_boxes,
    encode_boxes,
    gather_rows,
    get_box_sizes,
    sample_balanced,
)
from pipeline.models.layers.roi_align import multilevel_roi_align

ROI_OUTPUT_SIZE = 7

_POOLING_STRIDES = (4, 8, 16)
_CONTEXT_MARGIN_FRACTION = 0.2
_CONTEXT_MARGIN_PX = 3
# An ROI of the canonical size is pooled from the canonical FPN level, and one of half that size from the level below.
_CANONICAL_ROI_SIZE_PX = 160
_CANONICAL_LEVEL = 2

# torchvision's `bbox_reg_weights`.
_CENTER_DELTA_WEIGHT = 10
_LOG_SCALE_WEIGHT = 5

_FOREGROUND_IOU_THRESHOLD = 0.5
_SAMPLED_ROIS_PER_VIEW = 96
_JITTERED_COPY_COUNT = 4
_JITTER_STD_FRACTION = 0.15
_MAX_JITTER_FRACTION = 0.4
# ROIs on an occluded structure are rare, and their context suggests that the structure is present.
_OCCLUDED_ROI_LOSS_WEIGHT = 4


def pool_roi_features(feature_maps: dict[str, Tensor], rois: Tensor) -> Tensor:
    """Pool (B, N, 4) ROIs into shape (B * N, C, ROI_OUTPUT_SIZE, ROI_OUTPUT_SIZE).

    Each ROI is enlarged by a margin, because localizing an edge needs features from both of its sides.
    """
    margins = _CONTEXT_MARGIN_FRACTION * get_box_sizes(rois) + _CONTEXT_MARGIN_PX
    enlarged_rois = rois + torch.cat([-margins, margins], dim=-1)
    roi_sizes = get_box_sizes(enlarged_rois).prod(dim=-1).sqrt()
    levels = (_CANONICAL_LEVEL + (roi_sizes / _CANONICAL_ROI_SIZE_PX).log2()).floor()
    levels = levels.nan_to_num(0).clamp(0, len(_POOLING_STRIDES) - 1).long()
    maps_by_stride = {stride: feature_maps[str(stride)] for stride in _POOLING_STRIDES}
    return multilevel_roi_align(maps_by_stride, enlarged_rois, levels, ROI_OUTPUT_SIZE)


def predict_detections(
    roi_heads: RoIHeads, feature_maps: dict[str, Tensor], proposals: Proposals, sizes_hw: Tensor
) -> Tensor:
    """Classify and refine the proposals, and return the (B, N, 6) tensor of `apply_per_class_nms`."""
    class_logits, box_deltas = _run_box_head(roi_heads, feature_maps, proposals.boxes)
    foreground_deltas = box_deltas[:, :, 1:]
    boxes = decode_boxes(
        proposals.boxes[:, :, None],
        foreground_deltas[..., :2] / _CENTER_DELTA_WEIGHT,
        foreground_deltas[..., 2:] / _LOG_SCALE_WEIGHT,
    )
    boxes = clip_boxes(boxes, sizes_hw)
    scores = class_logits.softmax(dim=-1)[..., 1:] * proposals.valid_mask[..., None]
    return apply_per_class_nms(boxes.transpose(1, 2), scores.transpose(1, 2))


def compute_roi_losses(
    roi_heads: RoIHeads,
    feature_maps: dict[str, Tensor],
    proposals: Proposals,
    target_boxes: Tensor,
    target_labels: Tensor,
    sizes_hw: Tensor,
    crowd_boxes: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return the `class` and `box` losses for the targets and crowd boxes from `pad_targets`."""
    candidates = _add_ground_truth_proposals(proposals, target_boxes, sizes_hw)
    best_iou, target_indices = compute_pairwise_iou(target_boxes, candidates.boxes).max(dim=1)
    positive_mask = candidates.valid_mask & (best_iou >= _FOREGROUND_IOU_THRESHOLD)
    negative_mask = candidates.valid_mask & (best_iou < _FOREGROUND_IOU_THRESHOLD)
    if crowd_boxes is not None:
        negative_mask &= ~compute_crowd_mask(candidates.boxes, crowd_boxes)
    sample_indices, sample_mask = sample_balanced(positive_mask, negative_mask, _SAMPLED_ROIS_PER_VIEW)

    rois = gather_rows(candidates.boxes, sample_indices)
    matched_indices = target_indices.gather(1, sample_indices)
    matched_boxes = gather_rows(target_boxes, matched_indices)
    # An occluded structure has `IGNORE_LABEL`, which becomes the background class.
    matched_classes = target_labels.gather(1, matched_indices) + 1
    is_matched = sample_mask & (best_iou.gather(1, sample_indices) >= _FOREGROUND_IOU_THRESHOLD)
    is_foreground = is_matched & (matched_classes > 0)
    is_occluded = is_matched & (matched_classes == 0)
    class_loss_weights = sample_mask + (_OCCLUDED_ROI_LOSS_WEIGHT - 1) * is_occluded

    class_logits, box_deltas = _run_box_head(roi_heads, feature_maps, rois)
    matched_class_deltas = gather_rows(box_deltas, matched_classes[..., None])[:, :, 0]
    center_deltas, log_scales = encode_boxes(rois, matched_boxes)
    target_deltas = torch.cat([_CENTER_DELTA_WEIGHT * center_deltas, _LOG_SCALE_WEIGHT * log_scales], dim=-1)
    target_classes = matched_classes * is_foreground

    class_loss = functional.cross_entropy(class_logits.transpose(1, 2), target_classes, reduction="none")
    box_loss = functional.smooth_l1_loss(matched_class_deltas, target_deltas, beta=SMOOTH_L1_BETA, reduction="none")
    box_loss = box_loss.sum(dim=-1)
    sample_count = sample_mask.sum().clamp(min=1)
    return {
        "class": (class_loss * class_loss_weights).sum() / sample_count,
        "box": (box_loss * is_foreground).sum() / sample_count,
    }


def _run_box_head(roi_heads: RoIHeads, feature_maps: dict[str, Tensor], rois: Tensor) -> tuple[Tensor, Tensor]:
    """Return class logits of shape (B, N, classes + 1) and box deltas of shape (B, N, classes + 1, 4)."""
    box_features = roi_heads.box_head(pool_roi_features(feature_maps, rois))
    class_logits, box_deltas = roi_heads.box_predictor(box_features)
    batch_size, roi_count = rois.shape[:2]
    return class_logits.view(batch_size, roi_count, -1), box_deltas.view(batch_size, roi_count, -1, 4)


def _add_ground_truth_proposals(proposals: Proposals, target_boxes: Tensor, sizes_hw: Tensor) -> Proposals:
    """Append the target boxes and jittered copies, so that the ROI heads get positives before the RPN has learned."""
    copies = target_boxes.repeat(1, _JITTERED_COPY_COUNT, 1)
    jitter = (_JITTER_STD_FRACTION * torch.randn_like(copies)).clamp(-_MAX_JITTER_FRACTION, _MAX_JITTER_FRACTION)
    jittered_boxes = copies + get_box_sizes(copies).repeat(1, 1, 2) * jitter
    extra_boxes = clip_boxes(torch.cat([target_boxes, jittered_boxes], dim=1), sizes_hw)
    extra_valid_mask = (get_box_sizes(extra_boxes) > 0).all(dim=-1)
    return Proposals(
        boxes=torch.cat([proposals.boxes, extra_boxes], dim=1),
        valid_mask=torch.cat([proposals.valid_mask, extra_valid_mask], dim=1),
    )
