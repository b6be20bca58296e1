"""Proposals and losses of the region proposal network (RPN), batched over views.

The weights and the proposals are those of torchvision's `RegionProposalNetwork`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.rpn import RegionProposalNetwork

from pipeline.models.layers.box_ops import (
    clip_boxes,
    compute_crowd_mask,
    compute_nms_mask,
    compute_pairwise_iou,
    decode_boxes,
    encode_boxes,
    gather_rows,
    get_box_sizes,
    sample_balanced,
    to_device,
)

RPN_STRIDES = (8, 16, 32)
SMOOTH_L1_BETA = 1 / 9

# Thin structures rarely reach the usual IoU of 0.7 with any anchor.
_FOREGROUND_IOU_THRESHOLD = 0.55
_BACKGROUND_IOU_THRESHOLD = 0.3
_NMS_IOU_THRESHOLD = 0.7
_MIN_PROPOSAL_SIZE_PX = 1e-3
_SAMPLED_ANCHORS_PER_VIEW = 256


class Proposals(NamedTuple):
    """A fixed number N of proposals for each of B views."""

    boxes: Tensor
    """Shape (B, N, 4)."""
    valid_mask: Tensor
    """Shape (B, N). False for padding."""


@dataclass(frozen=True)
class RPNLevelOutputs:
    """Objectness logits and box deltas of one FPN level. Anchors are indexed by row, column, then cell anchor."""

    objectness: Tensor
    """Shape (B, anchors)."""
    box_deltas: Tensor
    """Shape (B, anchors, 4)."""
    cell_anchors: Tensor
    """Shape (A, 4). The anchors of the cell at the origin."""
    grid_width: int
    stride: int

    @property
    def anchor_count(self) -> int:
        return self.objectness.shape[1]

    def get_anchors(self, anchor_indices: Tensor) -> Tensor:
        """Return the (..., 4) anchor boxes at `anchor_indices`, without building the whole anchor grid."""
        anchors_per_cell = len(self.cell_anchors)
        cell_indices = anchor_indices // anchors_per_cell
        columns = cell_indices % self.grid_width
        rows = cell_indices // self.grid_width
        offsets_xyxy = self.stride * torch.stack([columns, rows, columns, rows], dim=-1)
        return self.cell_anchors[anchor_indices % anchors_per_cell] + offsets_xyxy

    def decode_top_anchors(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the (B, count, 4) boxes and (B, count) logits of the highest-scoring anchors.

        If the level has fewer than `count` anchors, the last box is repeated, and NMS later removes the copies.
        """
        objectness, anchor_indices = self.objectness.detach().topk(min(count, self.anchor_count))
        box_deltas = gather_rows(self.box_deltas.detach(), anchor_indices)
        boxes = decode_boxes(self.get_anchors(anchor_indices), box_deltas[..., :2], box_deltas[..., 2:])
        padded_indices = torch.arange(count, device=boxes.device).clamp(max=anchor_indices.shape[1] - 1)
        return boxes[:, padded_indices], objectness[:, padded_indices]


@dataclass(frozen=True)
class RPNOutputs:
    """The RPN head's outputs on all FPN levels."""

    levels: Sequence[RPNLevelOutputs]

    @classmethod
    def from_features(cls, rpn: RegionProposalNetwork, feature_maps: dict[str, Tensor]) -> Self:
        """Run the RPN head on feature maps that are keyed by stride."""
        objectness_maps, delta_maps = rpn.head([feature_maps[str(stride)] for stride in RPN_STRIDES])
        levels = []
        for objectness, box_deltas, cell_anchors, stride in zip(
            objectness_maps, delta_maps, rpn.anchor_generator.cell_anchors, RPN_STRIDES, strict=True
        ):
            level = RPNLevelOutputs(
                objectness=objectness.permute(0, 2, 3, 1).flatten(1),
                box_deltas=box_deltas.permute(0, 2, 3, 1).reshape(len(box_deltas), -1, 4),
                cell_anchors=to_device(cell_anchors.tolist(), box_deltas),
                grid_width=box_deltas.shape[3],
                stride=stride,
            )
            levels.append(level)
        return cls(levels)

    def select_proposals(self, sizes_hw: Tensor, pre_nms_count: int, post_nms_count: int) -> Proposals:
        """Decode, clip and suppress the best anchors.

        Args:
            sizes_hw: View sizes, of shape (B, 2).
            pre_nms_count: Anchors to decode per view and level.
            post_nms_count: Proposals to return per view.
        """
        level_boxes, level_objectness = zip(
            *(level.decode_top_anchors(pre_nms_count) for level in self.levels), strict=True
        )
        boxes = clip_boxes(torch.stack(level_boxes, dim=1), sizes_hw)
        valid_mask = (get_box_sizes(boxes) >= _MIN_PROPOSAL_SIZE_PX).all(dim=-1)
        keep_mask = compute_nms_mask(boxes, valid_mask, _NMS_IOU_THRESHOLD)
        objectness = torch.stack(level_objectness, dim=1).where(keep_mask, -torch.inf)
        top_objectness, top_indices = objectness.flatten(1).topk(post_nms_count)
        return Proposals(gather_rows(boxes.flatten(1, 2), top_indices), top_objectness.isfinite())

    def compute_losses(self, target_boxes: Tensor, crowd_boxes: Tensor | None = None) -> dict[str, Tensor]:
        """Return the `objectness` and `proposal_box` losses for the (B, N, 4) boxes from `pad_targets`."""
        anchors = torch.cat(
            [level.get_anchors(torch.arange(level.anchor_count, device=target_boxes.device)) for level in self.levels]
        )
        target_indices, positive_mask, negative_mask = _match_anchors(anchors, target_boxes)
        if crowd_boxes is not None:
            negative_mask &= ~compute_crowd_mask(anchors[None], crowd_boxes)
        sample_indices, sample_mask = sample_balanced(positive_mask, negative_mask, _SAMPLED_ANCHORS_PER_VIEW)
        is_positive = positive_mask.gather(1, sample_indices) & sample_mask

        objectness = torch.cat([level.objectness for level in self.levels], dim=1).gather(1, sample_indices)
        box_deltas = gather_rows(torch.cat([level.box_deltas for level in self.levels], dim=1), sample_indices)
        matched_boxes = gather_rows(target_boxes, target_indices.gather(1, sample_indices))
        target_deltas = torch.cat(encode_boxes(anchors[sample_indices], matched_boxes), dim=-1)

        objectness_loss = functional.binary_cross_entropy_with_logits(objectness, is_positive.float(), reduction="none")
        box_loss = functional.smooth_l1_loss(box_deltas, target_deltas, beta=SMOOTH_L1_BETA, reduction="none")
        box_loss = box_loss.sum(dim=-1)
        sample_count = sample_mask.sum().clamp(min=1)
        return {
            "objectness": (objectness_loss * sample_mask).sum() / sample_count,
            "proposal_box": (box_loss * is_positive).sum() / sample_count,
        }


def _match_anchors(anchors: Tensor, target_boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's best target index, and the positive and negative masks, all of shape (B, anchors)."""
    iou_matrix = compute_pairwise_iou(target_boxes, anchors[None])
    best_iou, target_indices = iou_matrix.max(dim=1)
    # Each target's best anchors are positive even below the threshold. Padding targets have negative coordinates.
    is_valid_target = target_boxes[..., 2:3] > 0
    is_best_anchor = is_valid_target & (iou_matrix == iou_matrix.amax(dim=2, keepdim=True))
    positive_mask = (best_iou >= _FOREGROUND_IOU_THRESHOLD) | is_best_anchor.any(dim=1)
    negative_mask = ~positive_mask & (best_iou < _BACKGROUND_IOU_THRESHOLD)
    return target_indices, positive_mask, negative_mask
