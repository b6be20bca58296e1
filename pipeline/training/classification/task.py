"""The task of `sonofleet train` on plane labels."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pipeline.evaluation.plane_recognition import evaluate_recognition, fit_temperature
from pipeline.inference.plane_classifier import PlaneClassifier
from pipeline.models.artifact import ClassifierModel, Model
from pipeline.models.classifier.manifest import ClassifierAccuracy, ClassifierManifest, ClassifierTrainingRecord
from pipeline.models.classifier.network import Classifier
from pipeline.models.loading import build_classifier, load_classifier, serialize_weights
from pipeline.models.provenance import Schedule
from pipeline.training.checkpoint_directory import InitialState, compute_task_fingerprint
from pipeline.training.classification.augmentation import BatchAugmenter
from pipeline.training.classification.dataset import ClassificationDataset
from pipeline.training.classification.objective import ClassificationObjective
from pipeline.training.classification.recipes import ClassifierRecipe
from pipeline.training.classification.synthetic import generate_synthetic_dataset
from pipeline.training.progress import VALIDATION_ACCURACY_KEY, VALIDATION_MACRO_F1_KEY, StepMetrics
from pipeline.training.trainer import Trainer

_VALIDATION_INTERVAL_STEPS = 1000
_DECIMALS = 4


@dataclass(frozen=True)
class ClassificationTask:
    """A `TrainingTask` that trains a plane classifier."""

    recipe: ClassifierRecipe
    dataset: ClassificationDataset
    backbone_weights: dict[str, Tensor] | None = None
    """The state dict of an ImageNet classifier. None leaves the backbone randomly initialized."""
    validation_dataset: ClassificationDataset | None = None
    """If given, the temperature is fitted on it."""
    credit: str = ""
    command: str | None = None
    """The command line to record in the manifest."""
    initial_model: ClassifierModel | None = None
    """A model to fine-tune, which overrides `backbone_weights`. `recipe` must have its architecture."""
    teacher_model: ClassifierModel | None = None
    """The result of training `recipe.teacher`, which is distilled."""

    @property
    def schedule(self) -> Schedule:
        return self.recipe.schedule

    @cached_property
    def fingerprint(self) -> str:
        settings = (
            self._build_manifest().model_dump_json(),
            self.teacher_model.id if self.teacher_model else None,
            _hash_dataset(self.dataset),
            _hash_dataset(self.validation_dataset) if self.validation_dataset else None,
        )
        return compute_task_fingerprint(settings, ())

    def prepare_initial_state(self, device: torch.device) -> InitialState[ClassifierManifest]:
        """Build the manifest, and initialize the weights."""
        manifest = self._build_manifest()
        if self.initial_model:
            return InitialState(Model(manifest, self.initial_model.weights))
        torch.manual_seed(self.schedule.seed)
        classifier = build_classifier(manifest)
        if self.backbone_weights is not None:
            classifier.network.load_pretrained(self.backbone_weights)
        return InitialState(Model(manifest, serialize_weights(classifier, full_precision=True)))

    def create_trainer(
        self, initial_state: InitialState[ClassifierManifest], device: torch.device
    ) -> Trainer[Classifier]:
        """Create a trainer whose images, with the synthetic ones, are resident on `device`."""
        student = load_classifier(initial_state.model, device)
        large_network = load_classifier(self.teacher_model, device).network if self.teacher_model else None
        synthetic_dataset = generate_synthetic_dataset(self.dataset, self.schedule.seed)
        dataset = ClassificationDataset.from_datasets([self.dataset, synthetic_dataset])
        augmenter = BatchAugmenter(dataset, self.recipe.architecture.input_hw, device, self.schedule.seed)
        objective = ClassificationObjective(augmenter, dataset.labels, student.network, large_network)
        return Trainer(student, objective, self.schedule)

    def compute_validation_metrics(
        self, initial_state: InitialState[ClassifierManifest], trainer: Trainer[Classifier]
    ) -> StepMetrics:
        """Return the validation metrics of the EMA weights at regular intervals and at the last step."""
        is_due = trainer.step % _VALIDATION_INTERVAL_STEPS == 0 or trainer.step == self.schedule.step_count
        if self.validation_dataset is None or not is_due:
            return {}
        classifier = PlaneClassifier(trainer.teacher.network, initial_state.model.manifest)
        accuracy, _ = _validate_classifier(classifier, self.validation_dataset)
        return {VALIDATION_ACCURACY_KEY: accuracy.accuracy, VALIDATION_MACRO_F1_KEY: accuracy.macro_f1}

    def finalize_model(
        self, initial_state: InitialState[ClassifierManifest], trainer: Trainer[Classifier]
    ) -> ClassifierModel:
        """Return the EMA weights, with their temperature and validation accuracy."""
        manifest = initial_state.model.manifest
        if self.validation_dataset is not None:
            classifier = PlaneClassifier(trainer.teacher.network, manifest)
            accuracy, temperature = _validate_classifier(classifier, self.validation_dataset)
            manifest = manifest.model_copy(update={"accuracy": (accuracy,), "temperature": temperature})
        return Model(manifest, serialize_weights(trainer.teacher))

    def _build_manifest(self) -> ClassifierManifest:
        recipe = self.recipe
        record = ClassifierTrainingRecord(
            recipe=recipe.name,
            schedule=recipe.schedule,
            pretrained=recipe.pretrained,
            image_counts=self.dataset.count_images(),
            teacher_backbone=recipe.teacher.architecture.backbone if recipe.teacher else None,
            command=self.command,
        )
        inherited_credit = self.initial_model.manifest.credit if self.initial_model else ""
        return ClassifierManifest(
            architecture=recipe.architecture,
            parent_id=self.initial_model.id if self.initial_model else None,
            credit=f"{self.credit} {inherited_credit}".strip(),
            training=record,
        )


def _validate_classifier(
    classifier: PlaneClassifier, dataset: ClassificationDataset
) -> tuple[ClassifierAccuracy, float]:
    """Return the metrics on `dataset`, and the temperature that is fitted on it."""
    logits = classifier.compute_logits(dataset.panes)
    predicted_planes = [classifier.class_names[label] for label in logits.argmax(axis=1)]
    metrics = evaluate_recognition(dataset.plane_names, predicted_planes)
    record = ClassifierAccuracy(
        dataset_name="validation",
        image_count=len(dataset),
        accuracy=round(metrics.accuracy.value, _DECIMALS),
        macro_f1=round(metrics.macro_f1.value, _DECIMALS),
    )
    return record, round(fit_temperature(logits, dataset.labels), _DECIMALS)


def _hash_dataset(dataset: ClassificationDataset) -> str:
    digest = hashlib.sha256()
    for pane, plane_name in zip(dataset.panes, dataset.plane_names, strict=True):
        digest.update(repr((plane_name, pane.shape)).encode())
        digest.update(pane.tobytes())
    return digest.hexdigest()
