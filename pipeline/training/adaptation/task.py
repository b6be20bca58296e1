"""The task of `sonofleet adapt`: calibrate, select the in-domain images, self-train, and apply the gate."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from pipeline.core.errors import ConfigError, ErrorCode
from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.dispatch import read_image
from pipeline.models.artifact import Model
from pipeline.models.detector import Detector
from pipeline.models.loading import load_detector, serialize_weights
from pipeline.models.provenance import AdaptationConfig, AdaptationRecord, CandidateStage, GateDecision, Schedule
from pipeline.screening.protocol import PlaneProtocol, resolve_protocol
from pipeline.training.adaptation.aats import create_aats_trainer
from pipeline.training.adaptation.calibration import calibrate_detector
from pipeline.training.adaptation.gate import compare_accuracy, compare_proxy_metrics
from pipeline.training.adaptation.model_evaluation import ModelEvaluation
from pipeline.training.adaptation.proxy_metrics import compute_proxy_metrics
from pipeline.training.adaptation.split import MAX_HELD_OUT_IMAGES, MIN_IMAGES, ImageSplit
from pipeline.training.adaptation.verdict_guard import guard_verdicts
from pipeline.training.checkpoint_directory import InitialState, compute_task_fingerprint
from pipeline.training.dataset import DetectionDataset
from pipeline.training.progress import StepMetrics
from pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGE_COUNT = 16
_MIN_IN_DOMAIN_IMAGES = MIN_IMAGES // 2
_MIN_IN_DOMAIN_FRACTION = 0.15


@dataclass(frozen=True)
class AdaptationTask:
    """A `TrainingTask` that adapts `parent` to unlabeled images."""

    parent: Model
    split: ImageSplit
    config: AdaptationConfig
    validation_dataset: DetectionDataset | None = None
    """If given, the gate compares AP on it instead of proxy metrics on the held-out images."""
    protocol: PlaneProtocol | None = None
    """The criteria of the verdicts that the gate guards. By default, the protocol that fits the parent's classes."""

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule

    @property
    def fingerprint(self) -> str:
        settings = (self.parent.id, self.parent.manifest.plane, self.config.model_dump_json(), self.protocol)
        return compute_task_fingerprint(settings, [*self.split.training_paths, *self._gate_image_paths])

    @property
    def _gate_image_paths(self) -> tuple[Path, ...]:
        return self.split.held_out_paths if self.validation_dataset is None else self.validation_dataset.paths

    def prepare_initial_state(self, device: torch.device) -> InitialState:
        """Calibrate the parent, and select the images in which it recognizes its anatomy.

        Raises:
            ConfigError: Too few images show the model's anatomy.
        """
        detector = load_detector(self.parent, device)
        manifest = self.parent.manifest
        image_paths = self.split.training_paths
        if self.config.calibrate:
            detector, manifest = calibrate_detector(detector, manifest, image_paths[:_CALIBRATION_IMAGE_COUNT])

        # Images of other planes would only produce false pseudo-labels.
        in_domain_mask = compute_proxy_metrics(detector, manifest, image_paths).in_domain_mask
        image_indices = tuple(np.flatnonzero(in_domain_mask).tolist())
        if len(image_indices) < max(_MIN_IN_DOMAIN_IMAGES, _MIN_IN_DOMAIN_FRACTION * len(image_paths)):
            raise ConfigError(
                f"the model recognizes its anatomy ({', '.join(manifest.class_names)}) in only {len(image_indices)} of"
                f" {len(image_paths)} images; they show another anatomy, or differ too much from its training data",
                code=ErrorCode.INVALID_DATA,
            )
        logger.info("Adapting on %d of %d images", len(image_indices), len(image_paths))

        manifest = manifest.model_copy(update={"parent_id": self.parent.id, "accuracy": (), "adaptation": None})
        return InitialState(Model(manifest, serialize_weights(detector, full_precision=True)), image_indices)

    def create_trainer(self, initial_state: InitialState, device: torch.device) -> Trainer[Detector]:
        """Create a trainer with the AATS objective."""
        student = load_detector(initial_state.model, device)
        image_paths = self._get_training_paths(initial_state)
        return create_aats_trainer(student, image_paths, initial_state.model.manifest, self.config)

    def compute_validation_metrics(self, initial_state: InitialState, trainer: Trainer[Detector]) -> StepMetrics:
        """Return no metrics: only the gate evaluates an adaptation."""
        return {}

    def finalize_model(self, initial_state: InitialState, trainer: Trainer[Detector]) -> Model:
        """Return the best candidate, accepted or not, with the gate's decision in its manifest.

        If the gate rejects the self-trained model, the calibrated initial model is tried. If it rejects both, the
        self-trained model is returned.
        """
        device = next(trainer.teacher.network.parameters()).device
        manifest = initial_state.model.manifest
        compare_with_parent = self._create_gate(device)

        stage: CandidateStage = "self-trained"
        candidate = Model(manifest, serialize_weights(trainer.teacher))
        decision = compare_with_parent(candidate)
        if not decision.accepted and self.config.calibrate:
            calibrated = Model(manifest, serialize_weights(load_detector(initial_state.model, device)))
            calibrated_decision = compare_with_parent(calibrated)
            if calibrated_decision.accepted:
                stage = "calibrated only"
                candidate = calibrated
                decision = calibrated_decision
        logger.info("Gate decision on the %s candidate: %r", stage, decision)

        record = AdaptationRecord(
            image_count=len(self._get_training_paths(initial_state)),
            held_out_count=len(self._gate_image_paths),
            config=self.config,
            stage=stage,
            gate=decision,
        )
        return replace(candidate, manifest=manifest.model_copy(update={"adaptation": record}))

    def _get_training_paths(self, initial_state: InitialState) -> list[Path]:
        if initial_state.image_indices is None:
            return list(self.split.training_paths)
        return [self.split.training_paths[index] for index in initial_state.image_indices]

    def _create_gate(self, device: torch.device) -> Callable[[Model], GateDecision]:
        """Return a function that compares a candidate with the parent: first its boxes, and then its verdicts.

        Models are loaded from their serialized weights, so the gate measures exactly what would be deployed.
        """
        protocol = self.protocol or resolve_protocol(None, self.parent.manifest)
        images = self._load_gate_images()
        validation_dataset = self.validation_dataset
        parent = ModelEvaluation(self.parent, protocol, images, validation_dataset, device)

        def compare_with_parent(model: Model) -> GateDecision:
            candidate = ModelEvaluation(model, protocol, images, validation_dataset, device)
            if validation_dataset is None:
                decision = compare_proxy_metrics(parent.proxy_metrics, candidate.proxy_metrics)
            else:
                decision = compare_accuracy(parent.accuracy, candidate.accuracy)
            return guard_verdicts(decision, parent, candidate)

        return compare_with_parent

    def _load_gate_images(self) -> list[GrayImage]:
        if self.validation_dataset is None:
            return [read_image(path) for path in self.split.held_out_paths]
        panes = self.validation_dataset.list_labeled_panes()[:MAX_HELD_OUT_IMAGES]
        return [self.validation_dataset.load_pane(index, pane)[0] for index, pane in panes]
