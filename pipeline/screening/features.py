"""Summarize one pane's detections as quality features, independently of any protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.detections import Detections, compute_match_mask
from pipeline.core.geometry import FloatArray
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.fusion.t3a import DEFAULT_SETTINGS, compute_view_weights
from pipeline.inference.layout_prior import compute_layout_deviations
from pipeline.inference.views import ViewDetections
from pipeline.models.manifest import Manifest

# Only fused boxes above this score count toward agreement and layout.
_DETECTED_SCORE = 0.3


@dataclass(frozen=True)
class QualityFeatures:
    """The inputs of a plane assessment.

    Attributes:
        top_detections: The fused boxes by descending score, at most `max_per_class` of each class.
        class_scores: Shape (C,). Each class's top score in a view, averaged over the views. Independent of fusion.
        agreement: The fraction of the detected structures that a view matches, averaged over the views.
            None for a single view.
        layout_deviations: Shape (C,). Distance from the layout prior, in standard deviations.
    """

    top_detections: Detections
    class_scores: FloatArray
    agreement: float | None
    layout_deviations: FloatArray


def extract_quality_features(fused: Detections, per_view: Sequence[Detections], manifest: Manifest) -> QualityFeatures:
    """Compute the features of one pane from its fused boxes and the boxes of each of its views."""
    max_per_class = manifest.max_per_class
    class_count = len(max_per_class)
    top_detections = fused.keep_top_per_class(max_per_class)
    detected = top_detections[top_detections.scores > _DETECTED_SCORE]

    top_scores = np.zeros((len(per_view), class_count))
    match_fractions = []
    for view_index, detections in enumerate(per_view):
        np.maximum.at(top_scores[view_index], detections.labels, detections.scores)
        match_mask = compute_match_mask(detected, detections.keep_top_per_class(max_per_class))
        match_fractions.append(match_mask.sum() / max(1, len(detected)))

    # A view at a poor scale detects little, which must not count as disagreement.
    view_weights = compute_view_weights(per_view, DEFAULT_SETTINGS.trust_power)
    class_scores = np.average(top_scores, axis=0, weights=view_weights)
    agreement = float(np.average(match_fractions, weights=view_weights)) if len(per_view) > 1 else None

    if manifest.layout:
        layout_deviations = compute_layout_deviations(manifest.layout, detected, max_per_class)
    else:
        layout_deviations = np.zeros(class_count)
    return QualityFeatures(top_detections, class_scores, agreement, layout_deviations)


def extract_best_pane_features(pane_outputs: Sequence[ViewDetections], manifest: Manifest) -> QualityFeatures:
    """Return the features, with the default fusion, of the pane that has the highest total class score."""
    pane_features = [
        extract_quality_features(fuse_views(output, manifest=manifest), output.detections, manifest)
        for output in pane_outputs
    ]
    return max(pane_features, key=lambda features: features.class_scores.sum())
