"""Reduce the result of a site's adaptation to what may leave the site."""

from typing import Any

from actors.training.adaptation_result import AdaptationResult, SiteAdaptations
from pipeline.fleet.summary import PlaneAdaptation, SiteSummary
from pipeline.models.store_events import CLASSIFIER_SLOT
from pipeline.screening.model_set import ModelSet


def summarize_adaptation(result: AdaptationResult) -> SiteSummary:
    """Summarize the adaptation of a site's one model."""
    failed_count = result.split.failure_counts.total()
    return SiteSummary(
        state="some files failed" if failed_count else "done",
        error_message=_describe_rejection(result),
        model_id=result.selected_model.id,
        screened_count=result.split.image_count,
        failed_count=failed_count,
        candidate_accepted=result.gate_decision.accepted,
    )


def summarize_routed_adaptations(adaptations: SiteAdaptations, parents: ModelSet) -> SiteSummary:
    """Summarize the adaptation of a routed site, whose models were `parents`."""
    model_ids = {plane: grader.model.id for plane, grader in parents.graders.items() if plane}
    if parents.classifier is not None:
        model_ids[CLASSIFIER_SLOT] = parents.classifier.id
    outcomes = {}
    for slot, result in adaptations.results.items():
        model_ids[slot] = result.selected_model.id
        outcomes[slot] = PlaneAdaptation(
            image_count=result.split.image_count,
            candidate_accepted=result.gate_decision.accepted,
            message=_describe_rejection(result),
        )
    for slot, skip_reason in adaptations.skip_reasons.items():
        outcomes[slot] = PlaneAdaptation(message=f"skipped: {skip_reason}")

    classifier_id = model_ids.pop(CLASSIFIER_SLOT, None)
    classifier_outcome = outcomes.pop(CLASSIFIER_SLOT, None)
    classifier_image_count = classifier_outcome.image_count if classifier_outcome else 0
    return SiteSummary(
        state="some files failed" if adaptations.failed_file_count else "done",
        # The classifier's images overlap the detectors', so their counts are not added.
        screened_count=max(classifier_image_count, sum(outcome.image_count for outcome in outcomes.values())),
        failed_count=adaptations.failed_file_count,
        candidate_accepted=any(result.gate_decision.accepted for result in adaptations.results.values()),
        classifier_id=classifier_id,
        classifier_adaptation=classifier_outcome,
        model_ids_by_plane=model_ids,
        adaptations=outcomes,
    )


def _describe_rejection(result: AdaptationResult[Any]) -> str | None:
    decision = result.gate_decision
    return None if decision.accepted else f"the gate kept the parent: {decision.reason}"
