"""The task of `sonofleet train`: train a detector on labeled images."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core.class_names import is_same_anatomy
from pipeline.inference.layout_prior import fit_layout_prior
from pipeline.models.artifact import Model
from pipeline.models.detector import Detector
from pipeline.models.loading import build_detector, load_compatible_weights, load_detector, serialize_weights
from pipeline.models.manifest import Accuracy, Manifest
from pipeline.models.provenance import Schedule
from pipeline.training.checkpoint_directory import InitialState, compute_task_fingerprint
from pipeline.training.dataset import DetectionDataset, PlaneDataset
from pipeline.training.progress import VALIDATION_AP50_KEY, VALIDATION_AP_KEY, StepMetrics
from pipeline.training.quality import attach_quality_model
from pipeline.training.recipes import Recipe
from pipeline.training.supervised import SupervisedObjective
from pipeline.training.trainer import Trainer
from pipeline.training.validation import evaluate_detector

_VALIDATION_INTERVAL_STEPS = 500


@dataclass(frozen=True)
class SupervisedTask:
    """A `TrainingTask` that trains a detector on box labels."""

    recipe: Recipe
    dataset: DetectionDataset
    backbone_weights: dict[str, Tensor] | None = None
    """The state dict of an ImageNet classifier. None leaves the backbone randomly initialized."""
    validation_dataset: DetectionDataset | None = None
    credit: str = ""
    plane_dataset: PlaneDataset | None = None
    """If given, the trained model's quality score is fitted on it."""
    initial_model: Model | None = None
    """A model to fine-tune, which overrides `backbone_weights`. `recipe` must have its architecture."""
    validation_name: str = "validation"
    """What the model card calls `validation_dataset`."""
    plane: str | None = None
    """The plane that the model grades. By default that of `initial_model`, if the dataset has its anatomy."""

    @property
    def schedule(self) -> Schedule:
        return self.recipe.schedule

    @property
    def fingerprint(self) -> str:
        annotations = self.dataset.annotations
        boxes_digest = hashlib.sha256()
        for annotation in annotations.images:
            boxes_digest.update(annotation.boxes.xyxy.tobytes() + annotation.boxes.labels.tobytes())
            boxes_digest.update(annotation.crowd_boxes.xyxy.tobytes() + annotation.crowd_boxes.labels.tobytes())
            boxes_digest.update(b"".join(outline.tobytes() for outline in annotation.outlines if outline is not None))
        settings = (
            self.recipe.model_dump_json(),
            self.credit,
            annotations.class_names,
            boxes_digest.hexdigest(),
            self.dataset.repeat_factors,
            self.initial_model.id if self.initial_model else None,
            self._resolve_plane(),
        )
        return compute_task_fingerprint(settings, self.dataset.paths)

    def prepare_initial_state(self, device: torch.device) -> InitialState:
        """Build the manifest from the dataset's statistics, and initialize the weights."""
        manifest = self._build_manifest()
        torch.manual_seed(self.schedule.seed)
        detector = build_detector(manifest)
        if self.initial_model:
            load_compatible_weights(detector, self.initial_model)
        elif self.backbone_weights is not None:
            detector.load_backbone(self.backbone_weights)
        return InitialState(Model(manifest, serialize_weights(detector, full_precision=True)))

    def create_trainer(self, initial_state: InitialState, device: torch.device) -> Trainer[Detector]:
        """Create a trainer with the supervised objective."""
        student = load_detector(initial_state.model, device)
        return Trainer(student, SupervisedObjective(self.dataset, self.recipe, device), self.schedule)

    def compute_validation_metrics(self, initial_state: InitialState, trainer: Trainer[Detector]) -> StepMetrics:
        """Return the teacher's validation AP at regular intervals and at the last step."""
        is_due = trainer.step % _VALIDATION_INTERVAL_STEPS == 0 or trainer.step == self.schedule.step_count
        if self.validation_dataset is None or not is_due:
            return {}
        accuracy = evaluate_detector(trainer.teacher, initial_state.model.manifest, self.validation_dataset)
        return {VALIDATION_AP50_KEY: accuracy.ap50, VALIDATION_AP_KEY: accuracy.ap}

    def finalize_model(self, initial_state: InitialState, trainer: Trainer[Detector]) -> Model:
        """Return the teacher, with its validation accuracy and its quality model."""
        manifest = initial_state.model.manifest
        accuracies: tuple[Accuracy, ...] = ()
        if self.validation_dataset is not None:
            accuracy = evaluate_detector(trainer.teacher, manifest, self.validation_dataset)
            accuracies = (accuracy.model_copy(update={"dataset_name": self.validation_name}),)
        model = Model(manifest.model_copy(update={"accuracy": accuracies}), serialize_weights(trainer.teacher))
        if self.plane_dataset is not None:
            model = attach_quality_model(model, self.plane_dataset)
        return model

    def _build_manifest(self) -> Manifest:
        structures = self.dataset.compute_structures(self.recipe.preprocessing)
        max_per_class = [structure.max_per_image for structure in structures]
        ground_truth = [self.dataset.get_pane_boxes(index, pane) for index, pane in self.dataset.list_labeled_panes()]
        return Manifest(
            architecture=self.recipe.architecture,
            preprocessing=self.recipe.preprocessing,
            plane=self._resolve_plane(),
            structures=structures,
            layout=fit_layout_prior(ground_truth, max_per_class),
            credit=self._format_credit(),
            training=self.recipe.to_record(image_count=len(self.dataset)),
        )

    def _resolve_plane(self) -> str | None:
        if self.plane is not None or self.initial_model is None:
            return self.plane
        initial_manifest = self.initial_model.manifest
        has_same_anatomy = is_same_anatomy(initial_manifest.class_names, self.dataset.annotations.class_names)
        return initial_manifest.plane if has_same_anatomy else None

    def _format_credit(self) -> str:
        """Append the initial model's id and credit, if there is one."""
        if self.initial_model is None:
            return self.credit
        credit_sentence = f"{self.credit.removesuffix('.')}." if self.credit else ""
        inherited_credit = self.initial_model.manifest.credit
        return f"{credit_sentence} Started from model {self.initial_model.id}. {inherited_credit}".strip()
