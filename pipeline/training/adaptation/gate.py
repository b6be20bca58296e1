"""Decide whether a candidate model replaces its parent. Without clear evidence of a gain, the parent stays.

The reasons and the metric names are stored in the manifest.
"""

import numpy as np

from pipeline.core.detections import compute_match_mask
from pipeline.models.manifest import Accuracy
from pipeline.models.provenance import GateDecision
from pipeline.training.adaptation.proxy_metrics import ProxyMetrics

_HIGH_CONFIDENCE_THRESHOLD = 0.7
_MIN_STRUCTURE_COUNT_RATIO = 0.9
_MIN_HIGH_CONFIDENCE_RECALL = 0.9
# Self-training raises agreement slightly even when accuracy does not improve.
_MIN_AGREEMENT_GAIN = 0.03
# A small site holds out fewer than ten images, and a single outlier must not decide.
_MIN_GAIN_STANDARD_ERRORS = 2


def compare_proxy_metrics(parent: ProxyMetrics, candidate: ProxyMetrics) -> GateDecision:
    """Decide without labels. Both metrics must come from the same images, held out from the candidate's training."""
    agreement_gains = candidate.agreement - parent.agreement
    significant_gain = _MIN_GAIN_STANDARD_ERRORS * agreement_gains.std() / np.sqrt(len(agreement_gains))
    required_gain = max(_MIN_AGREEMENT_GAIN, significant_gain)
    recall = _compute_high_confidence_recall(parent, candidate)

    rejection_reason = None
    if candidate.mean_structure_count <= _MIN_STRUCTURE_COUNT_RATIO * parent.mean_structure_count:
        rejection_reason = "it finds fewer structures than its parent"
    elif recall < _MIN_HIGH_CONFIDENCE_RECALL:
        # A model can be consistent across views and still be wrong, with swapped classes or shifted boxes.
        rejection_reason = "it contradicts boxes that its parent was sure of"
    elif agreement_gains.mean() < required_gain:
        rejection_reason = "its views do not agree clearly better than its parent's"

    return GateDecision(
        accepted=rejection_reason is None,
        reason=rejection_reason or "its views agree better, and it keeps what its parent found",
        metrics={
            "agreement across views": (float(parent.agreement.mean()), float(candidate.agreement.mean())),
            "structures per image": (parent.mean_structure_count, candidate.mean_structure_count),
            "parent's sure boxes found": (1.0, recall),
        },
    )


def compare_accuracy(parent: Accuracy, candidate: Accuracy) -> GateDecision:
    """Decide with labels: AP50 must not fall, and the sum of AP50 and AP must rise."""
    total_gain = candidate.ap50 - parent.ap50 + candidate.ap - parent.ap
    is_accepted = candidate.ap50 >= parent.ap50 and total_gain > 0
    comparison = "better" if is_accepted else "no better"
    return GateDecision(
        accepted=is_accepted,
        reason=f"it scores {comparison} than its parent on the labelled images",
        metrics={"AP50": (parent.ap50, candidate.ap50), "AP": (parent.ap, candidate.ap)},
    )


def _compute_high_confidence_recall(parent: ProxyMetrics, candidate: ProxyMetrics) -> float:
    """Return the fraction of the parent's high-confidence boxes that the candidate matches, or 1 if there are none."""
    is_matched: list[bool] = []
    for parent_boxes, candidate_boxes in zip(parent.detections, candidate.detections, strict=True):
        high_confidence_boxes = parent_boxes[parent_boxes.scores > _HIGH_CONFIDENCE_THRESHOLD]
        is_matched.extend(compute_match_mask(high_confidence_boxes, candidate_boxes))
    return float(np.mean(is_matched)) if is_matched else 1.0
