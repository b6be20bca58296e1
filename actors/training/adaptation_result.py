"""The results of adapting models, and their publication. Importing this module loads neither Ray nor torch."""

import logging
from dataclasses import dataclass, field
from typing import Any, Generic

from pipeline.models.artifact import ManifestT, Model, save_model
from pipeline.models.classifier.manifest import ClassifierAdaptationRecord
from pipeline.models.provenance import AdaptationRecord, GateDecision
from pipeline.models.store import ModelStore
from pipeline.storage.paths import Location
from pipeline.training.adaptation.split import ImageSplit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptationResult(Generic[ManifestT]):  # noqa: UP046 - Python 3.12 has no syntax for its default.
    """The models and the images of a finished adaptation."""

    parent: Model[ManifestT]
    candidate: Model[ManifestT]
    """The adapted model, whether or not the gate accepted it."""
    split: ImageSplit

    @property
    def record(self) -> AdaptationRecord | ClassifierAdaptationRecord:
        record = self.candidate.manifest.adaptation
        if record is None:
            raise ValueError("the candidate's manifest has no adaptation record")
        return record

    @property
    def gate_decision(self) -> GateDecision:
        return self.record.gate

    @property
    def selected_model(self) -> Model[ManifestT]:
        """The candidate if the gate accepted it, and otherwise the parent."""
        return self.candidate if self.gate_decision.accepted else self.parent


@dataclass(frozen=True)
class SiteAdaptations:
    """What `adapt_routed_models` did. The classifier's slot and each graded plane is a key of one of the fields."""

    results: dict[str, AdaptationResult[Any]] = field(default_factory=dict)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    """Why a model's images do not suffice. The texts may leave the site."""

    @property
    def failed_file_count(self) -> int:
        """All models are sampled from the same files, so their failures are not added."""
        return max((result.split.failure_counts.total() for result in self.results.values()), default=0)


def publish_result(result: AdaptationResult[Any], destination: Location | ModelStore) -> None:
    """Save the selected model to a directory, or promote an accepted candidate in a store."""
    if not isinstance(destination, ModelStore):
        save_model(result.selected_model, destination)
    elif result.gate_decision.accepted:
        if destination.find_replacement(result.parent) is None:
            # A slot's stack starts with the parent, so that the promotion can be rolled back.
            destination.promote_model(result.parent)
        destination.promote_model(result.candidate, expected_current_id=result.parent.id)
    logger.info("Adaptation of model %s selected model %s", result.parent.id, result.selected_model.id)
