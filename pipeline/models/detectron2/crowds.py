"""Exclude crowd regions from detectron2's negative samples. detectron2 itself trains them as background."""

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

from pipeline.models.layers.box_ops import compute_crowd_mask

CROWD_CLASS = -1
"""The value of `gt_classes` that marks a crowd box."""

_NEGATIVE_ANCHOR_LABEL = 0
_IGNORED_ANCHOR_LABEL = -1
_FOREGROUND_IOU_THRESHOLD = 0.5


class CrowdAwareRPN(RPN):
    """An RPN whose ground truth may include boxes of `CROWD_CLASS`."""

    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Label the anchors against the objects, then ignore the negative anchors on crowd boxes."""
        objects = [select_objects(instances) for instances in gt_instances]
        anchor_labels, matched_boxes = super().label_and_sample_anchors(anchors, objects)
        for labels, instances in zip(anchor_labels, gt_instances, strict=True):
            crowd_boxes = _select_crowd_boxes(instances)
            if len(crowd_boxes):
                is_on_crowd = compute_crowd_mask(Boxes.cat(anchors).tensor, crowd_boxes)
                labels[is_on_crowd & (labels == _NEGATIVE_ANCHOR_LABEL)] = _IGNORED_ANCHOR_LABEL
        return anchor_labels, matched_boxes


def select_objects(instances: Instances) -> Instances:
    """Return the ground truth without its crowd boxes."""
    return instances[instances.gt_classes != CROWD_CLASS]


def remove_crowd_proposals(proposals: Instances, instances: Instances) -> Instances:
    """Drop the proposals that lie on a crowd box of `instances` and match none of its objects."""
    crowd_boxes = _select_crowd_boxes(instances)
    if not len(crowd_boxes):
        return proposals
    iou_matrix = pairwise_iou(select_objects(instances).gt_boxes, proposals.proposal_boxes)
    is_foreground = torch.any(iou_matrix >= _FOREGROUND_IOU_THRESHOLD, dim=0)
    return proposals[is_foreground | ~compute_crowd_mask(proposals.proposal_boxes.tensor, crowd_boxes)]


def _select_crowd_boxes(instances: Instances) -> Tensor:
    crowd_boxes: Tensor = instances.gt_boxes.tensor[instances.gt_classes == CROWD_CLASS]
    return crowd_boxes
