"""The task of `sonofleet adapt` for the plane classifier: calibrate, self-train, and apply the gate."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from pipeline.data.decoders.dispatch import read_image
from pipeline.models.artifact import ClassifierModel
from pipeline.models.classifier.manifest import ClassifierAdaptationRecord, ClassifierManifest
from pipeline.models.loading import load_classifier, serialize_weights
from pipeline.models.provenance import GateDecision, Schedule
from pipeline.training.adaptation.classifier.calibration import calibrate_classifier
from pipeline.training.adaptation.classifier.gate import ClassifierOutputs, compare_classifiers
from pipeline.training.adaptation.classifier.objective import OffsetNetwork, OtherOffset, OtherOffsetObjective
from pipeline.training.adaptation.classifier.scores import (
    OTHER_LABEL,
    compute_logits,
    compute_other_log_odds,
    read_mirrored_image,
    shuffle_tiles,
)
from pipeline.training.adaptation.config import CLASSIFIER_SCHEDULE
from pipeline.training.checkpoint_directory import InitialState, compute_task_fingerprint
from pipeline.training.progress import StepMetrics
from pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)

_NEGATIVE_IMAGE_COUNT = 32
# The offset is limited so that all but this fraction of the images without anatomy keep these log-odds of `other`.
_NEGATIVE_QUANTILE = 0.1
_MIN_NEGATIVE_LOG_ODDS = 0.5
_MAX_OFFSET = 4.0


@dataclass(frozen=True)
class ClassifierAdaptationTask:
    """A `TrainingTask` that adapts the plane classifier `parent` to unlabeled images of any planes.

    No image is held out: a small site has too few, and channel statistics and one bias cannot memorize an image. The
    gate runs on mirrored copies.
    """

    parent: ClassifierModel
    image_paths: tuple[Path, ...]
    """In an order that is unrelated to plane and date, since the first ones serve as a sample."""
    schedule: Schedule = CLASSIFIER_SCHEDULE

    @property
    def fingerprint(self) -> str:
        return compute_task_fingerprint((self.parent.id, self.schedule.model_dump_json()), self.image_paths)

    def prepare_initial_state(self, device: torch.device) -> InitialState[ClassifierManifest]:
        """Calibrate the parent."""
        model = calibrate_classifier(self.parent, self.image_paths, device)
        manifest = model.manifest.model_copy(update={"parent_id": self.parent.id, "accuracy": (), "adaptation": None})
        return InitialState(replace(model, manifest=manifest))

    def create_trainer(
        self, initial_state: InitialState[ClassifierManifest], device: torch.device
    ) -> Trainer[OtherOffset]:
        """Run the frozen classifier once on each image, and create a trainer for the offset."""
        logits = compute_logits(initial_state.model, map(read_image, self.image_paths), device)
        objective = OtherOffsetObjective(compute_other_log_odds(logits), device)
        return Trainer(OtherOffset(OffsetNetwork().to(device)), objective, self.schedule)

    def compute_validation_metrics(
        self, initial_state: InitialState[ClassifierManifest], trainer: Trainer[OtherOffset]
    ) -> StepMetrics:
        """Return no metrics: only the gate evaluates an adaptation."""
        return {}

    def finalize_model(
        self, initial_state: InitialState[ClassifierManifest], trainer: Trainer[OtherOffset]
    ) -> ClassifierModel:
        """Return the best candidate, accepted or not, with the gate's decision in its manifest.

        If the gate rejects the self-trained model, the calibrated initial model is tried. If it rejects both, the
        self-trained model is returned.
        """
        calibrated = initial_state.model
        device = trainer.teacher.network.offset.device
        offset = self._limit_offset(trainer.teacher.network.offset.item(), calibrated, device)
        parent_outputs = self._compute_gate_outputs(self.parent, device)

        def compare_with_parent(model: ClassifierModel) -> GateDecision:
            return compare_classifiers(parent_outputs, self._compute_gate_outputs(model, device))

        candidate = _subtract_other_offset(calibrated, offset)
        decision = compare_with_parent(candidate)
        if not decision.accepted and offset > 0 and calibrated.id != self.parent.id:
            calibrated_decision = compare_with_parent(calibrated)
            if calibrated_decision.accepted:
                offset = 0
                candidate = calibrated
                decision = calibrated_decision
        logger.info("Gate decision on the classifier with offset %.2f: %r", offset, decision)

        record = ClassifierAdaptationRecord(
            image_count=len(self.image_paths),
            schedule=self.schedule,
            stage="self-trained" if offset > 0 else "calibrated only",
            other_offset=offset,
            gate=decision,
        )
        return replace(candidate, manifest=candidate.manifest.model_copy(update={"adaptation": record}))

    def _limit_offset(self, offset: float, model: ClassifierModel, device: torch.device) -> float:
        """A negative offset is dropped, because it would turn planes that the site scans later into `other`."""
        negatives = (shuffle_tiles(read_image(path)) for path in self.image_paths[:_NEGATIVE_IMAGE_COUNT])
        negative_log_odds = compute_other_log_odds(compute_logits(model, negatives, device))
        max_offset = float(np.quantile(negative_log_odds, _NEGATIVE_QUANTILE)) - _MIN_NEGATIVE_LOG_ODDS
        return max(0.0, min(offset, max_offset, _MAX_OFFSET))

    def _compute_gate_outputs(self, model: ClassifierModel, device: torch.device) -> ClassifierOutputs:
        negatives = (shuffle_tiles(read_mirrored_image(path)) for path in self.image_paths[:_NEGATIVE_IMAGE_COUNT])
        return ClassifierOutputs(
            logits=compute_logits(model, map(read_mirrored_image, self.image_paths), device),
            negative_logits=compute_logits(model, negatives, device),
        )


@torch.no_grad()
def _subtract_other_offset(model: ClassifierModel, offset: float) -> ClassifierModel:
    """Return a copy of `model` whose calibrated log-odds of `other` are lower by `offset`."""
    classifier = load_classifier(model, torch.device("cpu"))
    classifier.network.head.bias[OTHER_LABEL] -= offset * model.manifest.temperature
    return replace(model, weights=serialize_weights(classifier))
