"""In-memory labeled samples, and accuracy on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage
from pipeline.data.annotations.types import AnnotationSet, ImageAnnotation
from pipeline.evaluation.detection import evaluate_detections
from pipeline.models.artifact import Model
from pipeline.training.dataset import load_detection_dataset


class Sample(NamedTuple):
    """An image and its ground-truth boxes."""

    image: GrayImage
    boxes: Detections


def load_samples(dataset_path: Path, model: Model) -> list[Sample]:
    """Decode a whole labeled dataset, with labels in the class order of `model`."""
    dataset = load_detection_dataset(dataset_path, model.manifest.class_names)
    return [Sample(*dataset[index]) for index in range(len(dataset))]


def build_annotations(samples: Sequence[Sample], model: Model) -> AnnotationSet:
    """Wrap the samples' ground truth for evaluation. Images are named by index."""
    images = tuple(ImageAnnotation(str(index), None, sample.boxes) for index, sample in enumerate(samples))
    return AnnotationSet(Path(), model.manifest.class_names, images)


def format_accuracy(annotations: AnnotationSet, detections: Sequence[Detections]) -> list[str]:
    """Return AP50 and AP as two table cells, without confidence intervals."""
    metrics = evaluate_detections(annotations, detections, resample_count=0).overall
    return [f"{metrics.ap50.value:.1f}", f"{metrics.ap.value:.1f}"]
