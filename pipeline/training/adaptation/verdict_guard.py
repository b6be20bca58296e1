"""Reject a candidate detector whose boxes are better, but whose verdicts or quality score are worse.

Without labels, the reference is the parent, on the images where its verdict is beyond doubt. A parent that detects
little in an image is no reference for it: recovering such images is the purpose of adaptation.

The reasons and the metric names are stored in the manifest, and may leave the site.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy.stats import binom

from pipeline.models.provenance import GateDecision
from pipeline.training.adaptation.model_evaluation import AssessedImage

# In a clear failure, all required structures but one score high, and that one is absent or the quality is low.
_MIN_CONFIDENT_STRUCTURE_SCORE = 0.5
_MAX_ABSENT_STRUCTURE_SCORE = 0.05
_MAX_CLEAR_FAILURE_QUALITY = 0.1

# A gate has as few as six images, so a count of errors must exceed its allowed rate significantly.
_SIGNIFICANCE_LEVEL = 0.05
_ALLOWED_VERDICT_CHANGE_RATE = 0.1
_MIN_ALLOWED_OCCLUSION_PASS_RATE = 0.05
_FALLBACK_OCCLUSION_PASS_RATE = 0.2
_MAX_MEAN_QUALITY_SHIFT = 0.2
_MIN_IMAGES_FOR_QUALITY_SHIFT = 2

type _Metrics = dict[str, tuple[float, float]]


class VerdictMeasurements(Protocol):
    """The part of a `ModelEvaluation` that the guard reads."""

    @property
    def has_fitted_quality(self) -> bool: ...

    @property
    def is_trained_with_occlusion(self) -> bool: ...

    @property
    def assessed_images(self) -> Sequence[AssessedImage]: ...

    @property
    def occlusion_passes(self) -> Sequence[bool]: ...


def guard_verdicts(decision: GateDecision, parent: VerdictMeasurements, candidate: VerdictMeasurements) -> GateDecision:
    """Return `decision`, as a rejection if the candidate fails a check, and with the metrics of the checks that ran.

    The checks stop at the first rejection. Only the last one runs the detectors on further images.
    """
    for check in (_check_clear_passes, _check_clear_failures, _check_occlusion):
        if not decision.accepted:
            break
        rejection_reason, metrics = check(parent, candidate)
        decision = GateDecision(
            accepted=rejection_reason is None,
            reason=rejection_reason or decision.reason,
            metrics=decision.metrics | metrics,
        )
    return decision


def _check_clear_passes(parent: VerdictMeasurements, candidate: VerdictMeasurements) -> tuple[str | None, _Metrics]:
    return _check_clear_verdicts(parent, candidate, is_standard=True)


def _check_clear_failures(parent: VerdictMeasurements, candidate: VerdictMeasurements) -> tuple[str | None, _Metrics]:
    if not _has_clear_pass(parent):
        # The parent may miss one structure in every image of this scanner.
        return None, {}
    return _check_clear_verdicts(parent, candidate, is_standard=False)


def _check_clear_verdicts(
    parent: VerdictMeasurements, candidate: VerdictMeasurements, *, is_standard: bool
) -> tuple[str | None, _Metrics]:
    """Check the verdicts and the quality scores on the parent's clear passes, or else on its clear failures."""
    pairs = [
        (parent_image.assessment, candidate_image.assessment)
        for parent_image, candidate_image in zip(parent.assessed_images, candidate.assessed_images, strict=True)
        if (parent_image.is_clear_pass if is_standard else _is_clear_failure(parent_image))
    ]
    if not pairs:
        return None, {}
    name = "clear passes" if is_standard else "clear failures"
    is_changed = [(assessment.verdict == "standard") != is_standard for _, assessment in pairs]
    metrics = {f"parent's {name} kept": (1.0, 1 - _compute_rate(is_changed))}
    if _exceeds_rate(is_changed, _ALLOWED_VERDICT_CHANGE_RATE):
        return f"it changes the verdicts of its parent's {name}", metrics

    # A fitted score is a probability only as long as the detector's scores keep their distribution.
    if parent.has_fitted_quality and len(pairs) >= _MIN_IMAGES_FOR_QUALITY_SHIFT:
        qualities = [[assessment.quality for assessment in pair] for pair in pairs]
        parent_quality, candidate_quality = np.mean(qualities, axis=0).tolist()
        metrics[f"quality of {name}"] = (parent_quality, candidate_quality)
        adverse_shift = parent_quality - candidate_quality if is_standard else candidate_quality - parent_quality
        if adverse_shift > _MAX_MEAN_QUALITY_SHIFT:
            return f"its quality score does not hold on its parent's {name}", metrics
    return None, metrics


def _check_occlusion(parent: VerdictMeasurements, candidate: VerdictMeasurements) -> tuple[str | None, _Metrics]:
    """A parent without a clear pass is no reference. A fixed rate then applies, if it was trained with occlusion."""
    has_reference = _has_clear_pass(parent)
    if not (has_reference or parent.is_trained_with_occlusion) or not candidate.occlusion_passes:
        return None, {}
    parent_rate = _compute_rate(parent.occlusion_passes)
    min_allowed_rate = _MIN_ALLOWED_OCCLUSION_PASS_RATE if has_reference else _FALLBACK_OCCLUSION_PASS_RATE
    metrics = {"standard with a structure occluded": (parent_rate, _compute_rate(candidate.occlusion_passes))}
    if _exceeds_rate(candidate.occlusion_passes, max(parent_rate, min_allowed_rate)):
        return "it passes images with an occluded structure more often than its parent", metrics
    return None, metrics


def _has_clear_pass(measurements: VerdictMeasurements) -> bool:
    return any(image.is_clear_pass for image in measurements.assessed_images)


def _is_clear_failure(image: AssessedImage) -> bool:
    lowest_score, *other_scores = sorted(image.required_scores)
    if image.assessment.verdict != "non-standard" or min(other_scores, default=0) < _MIN_CONFIDENT_STRUCTURE_SCORE:
        return False
    return bool(lowest_score < _MAX_ABSENT_STRUCTURE_SCORE or image.assessment.quality < _MAX_CLEAR_FAILURE_QUALITY)


def _compute_rate(outcomes: Sequence[bool]) -> float:
    return sum(outcomes) / max(1, len(outcomes))


def _exceeds_rate(outcomes: Sequence[bool], allowed_rate: float) -> bool:
    """Apply a one-sided binomial test to the number of true `outcomes`."""
    return bool(binom.sf(sum(outcomes) - 1, len(outcomes), allowed_rate) < _SIGNIFICANCE_LEVEL)
