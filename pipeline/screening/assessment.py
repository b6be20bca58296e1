"""Apply a plane protocol to one pane's quality features. The reasons are stored, so their wording is fixed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.core.class_names import normalize_class_name
from pipeline.core.detections import Detections
from pipeline.core.records import PlaneAssessment, Reason, ReasonCode, Verdict
from pipeline.models.manifest import Manifest
from pipeline.screening.features import QualityFeatures
from pipeline.screening.protocol import PlaneProtocol
from pipeline.screening.quality_model import encode_features, predict_quality

# With at most this fraction of the required structures, the pane is reported as not showing the plane at all.
_WRONG_PLANE_FRACTION = 1 / 3
# With a lower fraction of the required structures, uncertainty about the rest cannot change the verdict.
_MIN_FRACTION_FOR_REVIEW = 0.75
# Nor can it for a failed pane with a lower quality score.
_MIN_QUALITY_FOR_REVIEW = 0.1
_MAX_UNCLEAR_REASONS = 2
# The normalized score of a structure that exactly meets its `min_score`.
_PASSING_MARGIN = 0.5
# Keeps the rule-based quality below `_PASSING_MARGIN` whenever a structure is missing.
_MISSING_STRUCTURE_PENALTY = 0.6


@dataclass(frozen=True)
class _StructureCheck:
    """The outcome for one required structure.

    Attributes:
        display_name: Its name in reasons.
        score: The score of its `count`-th best box, or 0.
        margin: That score, rescaled so that `min_score` maps to `_PASSING_MARGIN`.
    """

    display_name: str
    score: float
    margin: float

    @property
    def is_missing(self) -> bool:
        return self.margin < _PASSING_MARGIN


def assess_plane(features: QualityFeatures, protocol: PlaneProtocol, manifest: Manifest) -> PlaneAssessment:
    """Decide whether one pane shows the protocol's standard plane, and give the reasons if it does not."""
    checks_by_label = _check_structures(features.top_detections, protocol, manifest)
    checks = list(checks_by_label.values())
    missing_names = tuple(check.display_name for check in checks if check.is_missing)
    detected_fraction = (len(checks) - len(missing_names)) / len(checks)

    if manifest.quality:
        quality = predict_quality(manifest.quality, encode_features(features, manifest.class_names))
    else:
        quality = _compute_rule_based_quality(checks)

    if detected_fraction <= _WRONG_PLANE_FRACTION:
        quantifier = "few" if detected_fraction else "none"
        failure_reasons = [
            Reason(ReasonCode.FEW_STRUCTURES, f"does not look like this plane: {quantifier} of its structures are seen")
        ]
    elif missing_names:
        failure_reasons = [Reason(ReasonCode.STRUCTURE_MISSING, f"{name} not seen") for name in missing_names]
    elif manifest.quality and quality < protocol.min_quality:
        lowest_scoring = sorted(checks, key=lambda check: check.score)[:_MAX_UNCLEAR_REASONS]
        failure_reasons = [
            Reason(ReasonCode.STRUCTURE_UNCLEAR, f"{check.display_name} not clear") for check in lowest_scoring
        ]
    else:
        failure_reasons = []

    is_clear_failure = detected_fraction < _MIN_FRACTION_FOR_REVIEW or (
        bool(failure_reasons) and quality < _MIN_QUALITY_FOR_REVIEW
    )
    review_reasons = [] if is_clear_failure else _find_review_reasons(features, checks_by_label, protocol, manifest)

    return PlaneAssessment(
        verdict=_select_verdict(review_reasons, failure_reasons),
        quality=quality,
        reasons=(*review_reasons, *failure_reasons),
        missing_structures=missing_names,
        confidence=float(np.mean([check.score for check in checks])),
        agreement=features.agreement,
    )


def _check_structures(
    top_detections: Detections, protocol: PlaneProtocol, manifest: Manifest
) -> dict[int, _StructureCheck]:
    """Check each required structure. The result is keyed by label, in the protocol's order."""
    labels_by_key = {normalize_class_name(name): label for label, name in enumerate(manifest.class_names)}
    checks = {}
    for name, requirement in protocol.structures.items():
        label = labels_by_key[normalize_class_name(name)]
        ranked_scores = top_detections.scores[top_detections.labels == label]
        score = float(ranked_scores[requirement.count - 1]) if len(ranked_scores) >= requirement.count else 0.0
        margin = float(np.interp(score, [0, requirement.min_score, 1], [0, _PASSING_MARGIN, 1]))
        display_name = requirement.display_name or name
        if requirement.count > 1:
            display_name += f" (\N{MULTIPLICATION SIGN}{requirement.count})"
        checks[label] = _StructureCheck(display_name, score, margin)
    return checks


def _compute_rule_based_quality(checks: list[_StructureCheck]) -> float:
    """Score a pane without a fitted quality model. The score reaches 0.5 exactly when every requirement is met."""
    margins = [check.margin for check in checks]
    quality = float(np.mean(margins) + min(margins)) / 2
    if any(check.is_missing for check in checks):
        return quality * _MISSING_STRUCTURE_PENALTY
    return quality


def _find_review_reasons(
    features: QualityFeatures,
    checks_by_label: Mapping[int, _StructureCheck],
    protocol: PlaneProtocol,
    manifest: Manifest,
) -> list[Reason]:
    reasons = []
    if features.agreement is not None and features.agreement < protocol.min_agreement:
        reasons.append(Reason(ReasonCode.VIEWS_DISAGREE, "the views disagree"))
    if features.layout_deviations.max() > protocol.max_layout_deviation:
        label = int(features.layout_deviations.argmax())
        name = checks_by_label[label].display_name if label in checks_by_label else manifest.class_names[label]
        reasons.append(Reason(ReasonCode.UNUSUAL_LAYOUT, f"{name} in an unusual place"))
    return reasons


def _select_verdict(review_reasons: list[Reason], failure_reasons: list[Reason]) -> Verdict:
    if review_reasons:
        return "review"
    return "non-standard" if failure_reasons else "standard"
