"""Adapt models to a site's images and publish the results. `sonofleet adapt`, the site actor and the demo call this.

Importing this module loads neither Ray, which must not be imported before `connect_to_ray`, nor torch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.training.adaptation_result import AdaptationResult, SiteAdaptations, publish_result
from actors.training.config import WorkerConfig
from pipeline.core.class_names import is_same_anatomy
from pipeline.core.errors import ConfigError, ErrorCode, SonofleetError
from pipeline.data.annotations.loading import open_local_annotations, read_annotations
from pipeline.data.sources import InputListing
from pipeline.models.artifact import AnyModel, ClassifierModel, Model
from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.provenance import AdaptationConfig
from pipeline.models.store import ModelStore
from pipeline.models.store_events import CLASSIFIER_SLOT
from pipeline.screening.exam_protocol import load_exam_protocol
from pipeline.screening.model_selection import select_classifier
from pipeline.screening.model_set import ModelSet
from pipeline.screening.protocol import PlaneProtocol
from pipeline.storage.paths import Location
from pipeline.training.adaptation.config import CLASSIFIER_SCHEDULE
from pipeline.training.adaptation.sampling import ImageSample
from pipeline.training.adaptation.split import MIN_CLASSIFIER_IMAGES, ImageSplit, split_sample
from pipeline.training.checkpoint_directory import open_checkpoint_root
from pipeline.training.dataset import DetectionDataset, load_detection_dataset
from pipeline.training.progress import ProgressMonitor

if TYPE_CHECKING:
    from pipeline.training.task import TrainingTask

_IMAGE_CACHE_DIRECTORY_NAME = "scans"


@dataclass(frozen=True)
class AdaptationRun:
    """The inputs that all models of one command share.

    Attributes:
        listing: The site's unlabeled input files.
        config: The detectors' method and schedule. The plane classifier takes only its seed.
        worker_config: The number and the placement of the workers.
        validation_location: Labeled images for a detector's gate. By default it uses held-out images without labels.
        checkpoint_parent: See `open_checkpoint_root`.
        connect: Opens the Ray connection, once the labels are validated and the lock is held. By default the caller
            must already be connected.
        on_images_selected: Called before each training, with the parent, the split and the validation dataset.
        on_gate_decision: Called before each result is published.
        monitor_progress: Displays each training.
    """

    listing: InputListing
    config: AdaptationConfig
    worker_config: WorkerConfig = WorkerConfig()  # noqa: RUF009 - It is immutable.
    validation_location: Location | None = None
    checkpoint_parent: Path | None = None
    connect: Callable[[], AbstractContextManager[object]] = nullcontext
    on_images_selected: Callable[[AnyModel, ImageSplit, DetectionDataset | None], None] | None = None
    on_gate_decision: Callable[[AdaptationResult[Any]], None] | None = None
    monitor_progress: ProgressMonitor | None = None


def adapt_detector(
    parent: Model,
    run: AdaptationRun,
    destination: Location | ModelStore,
    *,
    classifier: ClassifierModel | None = None,
    protocol: PlaneProtocol | None = None,
) -> AdaptationResult:
    """Adapt `parent` with Ray Train, apply the gate, and publish the selected model. An interrupted call resumes.

    Args:
        parent: The model to adapt.
        run: The images and the settings.
        destination: A directory receives the selected model. In a store, an accepted candidate becomes the current
            model of its plane, and a rejected one changes nothing.
        classifier: Selects the images of the plane that `parent` names, if it names one. By default, the classifier
            of a `destination` store, or else the bundled one.
        protocol: The criteria of the verdicts that the gate guards. By default, the one that fits `parent`.

    Raises:
        SonofleetError: The images or labels are unsuitable, another run holds the lock, the workers failed, or the
            store's current model changed during the run.
    """
    plane = parent.manifest.plane
    store = destination if isinstance(destination, ModelStore) else None
    if store is not None:
        store.validate_promotion(parent)
    if classifier is None and plane is not None:
        classifier = select_classifier(load_exam_protocol(), store)
    with _open_validation_labels(run.validation_location) as validation_path:
        validation_dataset = _load_validation_dataset(validation_path, parent)
        with _open_adapter(run, destination) as adapter:
            sample = ImageSample(adapter.image_directory, plane, validation_dataset)
            adapter.fill_samples([sample], classifier)
            result = adapter.train_detector(parent, protocol, sample)
            publish_result(result, destination)
    return result


def adapt_classifier(
    parent: ClassifierModel, run: AdaptationRun, destination: Location | ModelStore
) -> AdaptationResult[ClassifierManifest]:
    """Adapt a plane classifier to images of any planes. The arguments and errors are those of `adapt_detector`."""
    with _open_adapter(run, destination) as adapter:
        result = adapter.train_classifier(parent)
        publish_result(result, destination)
    return result


def adapt_routed_models(models: ModelSet, run: AdaptationRun, store: ModelStore) -> SiteAdaptations:
    """Adapt the classifier of routed `models`, and then each detector that has enough images, each behind its gate.

    The classifier that its gate selects finds the images of all detectors in one pass over the input. Validation
    labels gate only the detectors of their anatomy.

    Raises:
        SonofleetError: No model has enough images, or as in `adapt_detector`. Earlier detectors stay published.
    """
    graders = {plane: grader for plane, grader in models.graders.items() if plane}
    adaptations = SiteAdaptations()
    with _open_validation_labels(run.validation_location) as validation_path:
        parents = {plane: grader.model for plane, grader in graders.items()}
        validation_datasets = _assign_validation_datasets(validation_path, parents)
        with _open_adapter(run, store) as adapter:
            classifier = models.classifier
            if classifier is None:
                raise ValueError("routed models must have a classifier")
            with _skip_on_unsuitable_images(CLASSIFIER_SLOT, adaptations):
                adaptations.results[CLASSIFIER_SLOT] = adapter.train_classifier(classifier)
                classifier = adaptations.results[CLASSIFIER_SLOT].selected_model

            samples = [ImageSample(adapter.image_directory, plane, validation_datasets.get(plane)) for plane in graders]
            adapter.fill_samples(samples, classifier)
            for (plane, grader), sample in zip(graders.items(), samples, strict=True):
                with _skip_on_unsuitable_images(plane, adaptations):
                    adaptations.results[plane] = adapter.train_detector(grader.model, grader.protocol, sample)
                if plane in adaptations.results:
                    publish_result(adaptations.results[plane], store)

            # Published last, so that an interrupted run selects the same images again, and can resume.
            if CLASSIFIER_SLOT in adaptations.results:
                publish_result(adaptations.results[CLASSIFIER_SLOT], store)
    if not adaptations.results:
        reasons = [f"{slot}: {reason}" for slot, reason in adaptations.skip_reasons.items()]
        raise ConfigError(". ".join(["no model has enough images", *reasons]), code=ErrorCode.INVALID_DATA)
    return adaptations


@dataclass(frozen=True)
class _Adapter:
    """The steps of a run that is connected to Ray.

    Modules that import Ray or torch are imported on use, so that invalid input is reported without waiting for them.
    """

    run: AdaptationRun
    checkpoint_root: Path

    @property
    def image_directory(self) -> Path:
        return self.checkpoint_root / _IMAGE_CACHE_DIRECTORY_NAME

    def fill_samples(self, samples: Sequence[ImageSample], classifier: ClassifierModel | None) -> None:
        """Read the input once. `classifier` is required if a sample has a plane."""
        from actors.training.image_sampling import sample_site_images

        recognize_plane = None
        if classifier is not None:
            from pipeline.training.adaptation.plane_recognizer import create_plane_recognizer

            recognize_plane = create_plane_recognizer(classifier)
        sample_site_images(samples, self.run.listing, self.run.worker_config.site_label, recognize_plane)

    def train_classifier(self, parent: ClassifierModel) -> AdaptationResult[ClassifierManifest]:
        """Sample images of any planes, train, and apply the gate."""
        sample = ImageSample(self.image_directory)
        self.fill_samples([sample], classifier=None)
        sample.require_image_count(MIN_CLASSIFIER_IMAGES)
        split = ImageSplit(sample.list_paths(), (), sample.failure_counts)

        from pipeline.training.adaptation.classifier.task import ClassifierAdaptationTask

        schedule = CLASSIFIER_SCHEDULE.model_copy(update={"seed": self.run.config.schedule.seed})
        return self._run_task(ClassifierAdaptationTask(parent, split.training_paths, schedule), parent, split)

    def train_detector(self, parent: Model, protocol: PlaneProtocol | None, sample: ImageSample) -> AdaptationResult:
        """Split the sample, train, and apply the gate."""
        split = split_sample(sample)

        from pipeline.training.adaptation.task import AdaptationTask

        task = AdaptationTask(parent, split, self.run.config, sample.validation_dataset, protocol)
        return self._run_task(task, parent, split, sample.validation_dataset)

    def _run_task(
        self,
        task: "TrainingTask[Any]",
        parent: Model[Any],
        split: ImageSplit,
        validation_dataset: DetectionDataset | None = None,
    ) -> AdaptationResult[Any]:
        from actors.training.ray_train import run_training

        run = self.run
        if run.on_images_selected:
            run.on_images_selected(parent, split, validation_dataset)
        candidate = run_training(task, self.checkpoint_root, run.worker_config, run.monitor_progress)
        result = AdaptationResult(parent, candidate, split)
        if run.on_gate_decision:
            run.on_gate_decision(result)
        return result


@contextmanager
def _open_adapter(run: AdaptationRun, destination: Location | ModelStore) -> Iterator[_Adapter]:
    """Lock the checkpoints, and connect. Publish inside the block: if that fails, a rerun does not train again."""
    output_location = destination.root if isinstance(destination, ModelStore) else destination
    with open_checkpoint_root(output_location, run.checkpoint_parent) as checkpoint_root, run.connect():
        yield _Adapter(run, checkpoint_root)


@contextmanager
def _skip_on_unsuitable_images(slot: str, adaptations: SiteAdaptations) -> Iterator[None]:
    try:
        yield
    except SonofleetError as error:
        if error.code != ErrorCode.INVALID_DATA or error.public_message is None:
            raise
        adaptations.skip_reasons[slot] = error.public_message


def _open_validation_labels(location: Location | None) -> AbstractContextManager[Path | None]:
    return nullcontext() if location is None else open_local_annotations(location, with_images=True)


def _load_validation_dataset(path: Path | None, model: Model) -> DetectionDataset | None:
    return None if path is None else load_detection_dataset(path, model.manifest.class_names, "evaluation")


def _assign_validation_datasets(path: Path | None, models: dict[str, Model]) -> dict[str, DetectionDataset | None]:
    """Load the labels at `path` for each plane whose model has their anatomy."""
    if path is None:
        return {}
    class_names = read_annotations(path, "evaluation").class_names
    datasets = {
        plane: _load_validation_dataset(path, model)
        for plane, model in models.items()
        if is_same_anatomy(class_names, model.manifest.class_names)
    }
    if not datasets:
        raise ConfigError(f"the classes of the validation labels match none of the models for {', '.join(models)}")
    return datasets
