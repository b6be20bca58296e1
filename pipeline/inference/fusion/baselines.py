"""Non-maximum suppression (NMS) and weighted boxes fusion (WBF; Solovyev, Wang and Gabruseva, 2021)."""

from collections.abc import Sequence

import numpy as np

from pipeline.core.detections import Detections, box_iou


def apply_nms(detections: Detections, iou_threshold: float = 0.5) -> Detections:
    """Drop each box whose IoU with a kept, higher-scoring box of its class exceeds `iou_threshold`."""
    ranked = detections.filter_valid().sort_by_score()
    keep_mask = np.ones(len(ranked), bool)
    for label in np.unique(ranked.labels):
        indices = np.flatnonzero(ranked.labels == label)
        iou = box_iou(ranked.xyxy[indices], ranked.xyxy[indices])
        suppression_masks = np.triu(iou > iou_threshold, k=1)
        for index, suppression_mask in zip(indices, suppression_masks, strict=True):
            if keep_mask[index]:
                keep_mask[indices[suppression_mask]] = False
    return ranked[keep_mask]


def fuse_wbf(per_view: Sequence[Detections], iou_threshold: float = 0.55) -> Detections:
    """Average overlapping boxes, weighted by score. A box detected in few views has its score reduced."""
    ranked = Detections.concatenate(per_view).filter_valid().sort_by_score()
    fused = [
        _cluster_boxes(ranked[ranked.labels == label], len(per_view), iou_threshold)
        for label in np.unique(ranked.labels)
    ]
    return Detections.concatenate(fused).sort_by_score()


def _cluster_boxes(ranked: Detections, view_count: int, iou_threshold: float) -> Detections:
    """Greedily cluster the boxes of one class, which are sorted by descending score."""
    means_xyxy = np.zeros((len(ranked), 4))
    score_sums = np.zeros(len(ranked))
    member_counts = np.zeros(len(ranked))
    cluster_count = 0
    for box_xyxy, score in zip(ranked.xyxy, ranked.scores, strict=True):
        iou = box_iou(box_xyxy[None], means_xyxy[:cluster_count])[0]
        if (iou > iou_threshold).any():
            cluster = int(iou.argmax())
        else:
            cluster = cluster_count
            cluster_count += 1
        score_sums[cluster] += score
        member_counts[cluster] += 1
        means_xyxy[cluster] += (box_xyxy - means_xyxy[cluster]) * (score / score_sums[cluster])
    scores = score_sums / np.maximum(member_counts, view_count)
    return Detections(means_xyxy, scores, ranked.labels)[:cluster_count]
