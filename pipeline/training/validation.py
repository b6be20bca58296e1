"""Measure a detector's accuracy on a labeled dataset."""

from pipeline.core.detections import Detections
from pipeline.evaluation.detection import evaluate_detections
from pipeline.inference.fusion.methods import fuse_frame
from pipeline.inference.predictor import Predictor
from pipeline.models.detector import Detector
from pipeline.models.manifest import Accuracy, Manifest
from pipeline.training.dataset import DetectionDataset

_VIEW_SET = "single"


def detect_dataset(predictor: Predictor, dataset: DetectionDataset, view_set: str) -> list[Detections]:
    """Return the fused boxes of each image, as screening does."""
    detections = []
    for index, panes in enumerate(dataset.panes):
        pane_outputs = predictor.detect_panes(dataset.load_image(index), panes, view_set)
        detections.append(fuse_frame(panes, pane_outputs, manifest=predictor.manifest))
    return detections


def evaluate_detector(detector: Detector, manifest: Manifest, dataset: DetectionDataset) -> Accuracy:
    """Compute AP50 and AP with one view of each pane, through the screening predictor. `detector` is not modified."""
    predictor = Predictor.from_detector(detector, manifest)
    detections = detect_dataset(predictor, dataset, _VIEW_SET)
    metrics = evaluate_detections(dataset.annotations, detections, resample_count=0).overall
    return Accuracy(
        dataset_name="validation",
        image_count=len(dataset),
        view_set=_VIEW_SET,
        ap50=round(metrics.ap50.value, 1),
        ap=round(metrics.ap.value, 1),
    )
