"""Decide whether a candidate plane classifier replaces its parent. Without evidence of a gain, the parent stays.

The reasons and the metric names are stored in the manifest, and may leave the site.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pipeline.core.geometry import FloatArray
from pipeline.models.provenance import GateDecision
from pipeline.training.adaptation.classifier.scores import OTHER_LABEL, compute_confidence

_HIGH_CONFIDENCE_THRESHOLD = 0.95
_MIN_HIGH_CONFIDENCE_RECALL = 0.9
_MAX_NEGATIVE_RECALL_LOSS = 0.15
_MIN_CONFIDENCE_GAIN = 0.03


@dataclass(frozen=True)
class ClassifierOutputs:
    """One classifier's results of `compute_logits`."""

    logits: FloatArray
    """On the site's images."""
    negative_logits: FloatArray
    """On copies of them without anatomy. These test `other` at a site that has no such images today."""

    @property
    def negative_recall(self) -> float:
        return float((self.negative_logits.argmax(axis=1) == OTHER_LABEL).mean())


def compare_classifiers(parent: ClassifierOutputs, candidate: ClassifierOutputs) -> GateDecision:
    """Decide without labels. Both outputs must come from the same images."""
    # The candidate gains on the planes that it recovers. Lowering `other` loses on every image that it still calls
    # `other`, so a site that really has many of those does not gain.
    labels = candidate.logits.argmax(axis=1)
    parent_confidence = _compute_mean_probability(parent.logits, labels)
    candidate_confidence = _compute_mean_probability(candidate.logits, labels)
    recall = _compute_high_confidence_recall(parent.logits, candidate.logits)

    rejection_reason = None
    if candidate.negative_recall < parent.negative_recall - _MAX_NEGATIVE_RECALL_LOSS:
        rejection_reason = "it recognizes planes in images without anatomy"
    elif recall < _MIN_HIGH_CONFIDENCE_RECALL:
        rejection_reason = "it contradicts its parent's high-confidence predictions"
    elif candidate_confidence - parent_confidence < _MIN_CONFIDENCE_GAIN:
        rejection_reason = "it is not clearly more confident than its parent"

    return GateDecision(
        accepted=rejection_reason is None,
        reason=rejection_reason or "it is more confident, and it keeps its parent's high-confidence predictions",
        metrics={
            "probability of the candidate's class": (parent_confidence, candidate_confidence),
            "high-confidence predictions kept": (1.0, recall),
            "images without anatomy called other": (parent.negative_recall, candidate.negative_recall),
        },
    )


def _compute_mean_probability(logits: FloatArray, labels: np.ndarray) -> float:
    return float(softmax(logits, axis=1)[np.arange(len(labels)), labels].mean())


def _compute_high_confidence_recall(parent_logits: FloatArray, candidate_logits: FloatArray) -> float:
    """Return the fraction of the parent's high-confidence predictions that the candidate shares, or 1 without any."""
    is_confident = compute_confidence(parent_logits) > _HIGH_CONFIDENCE_THRESHOLD
    is_same_class = parent_logits.argmax(axis=1) == candidate_logits.argmax(axis=1)
    return float(is_same_class[is_confident].mean()) if is_confident.any() else 1.0
