"""Label-free estimates of a detector's accuracy, from its confidence and its consistency across views."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from pipeline.core.detections import Detections, compute_match_mask
from pipeline.core.geometry import BoolArray, FloatArray, GrayImage
from pipeline.data.decoders.dispatch import read_image
from pipeline.inference.fusion.t3a import fuse_t3a
from pipeline.inference.predictor import Predictor
from pipeline.inference.views import ViewDetections, ViewSpec
from pipeline.models.detector import Detector
from pipeline.models.manifest import Manifest

# The crops shift the anatomy, so a detector that predicts fixed positions cannot agree with itself.
_VIEW_SPECS = (
    ViewSpec(),
    ViewSpec(flip=True, crop_ltrb=(0.06, 0.04, 0, 0)),
    ViewSpec(scale=0.85, crop_ltrb=(0, 0, 0.06, 0.03)),
    ViewSpec(scale=0.85, flip=True),
)
_DETECTION_SCORE_THRESHOLD = 0.5
_IN_DOMAIN_AGREEMENT_THRESHOLD = 0.35
_IN_DOMAIN_CONFIDENCE_THRESHOLD = 0.33


@dataclass(frozen=True)
class ProxyMetrics:
    """Each field has one entry per image."""

    detections: list[Detections]
    """Fused over the views, and limited to each class's maximum count."""
    agreement: FloatArray
    """The fraction of the expected structures whose top boxes in two views match, averaged over pairs of views."""
    confidence: FloatArray
    """The mean fused score of the expected structures. A missing structure counts as 0."""

    @property
    def confident_detections(self) -> list[Detections]:
        return [boxes[boxes.scores > _DETECTION_SCORE_THRESHOLD] for boxes in self.detections]

    @property
    def in_domain_mask(self) -> BoolArray:
        """True for images in which the detector recognizes its anatomy."""
        return (self.agreement > _IN_DOMAIN_AGREEMENT_THRESHOLD) & (self.confidence > _IN_DOMAIN_CONFIDENCE_THRESHOLD)

    @property
    def mean_structure_count(self) -> float:
        """The mean number of confident detections per image."""
        return float(np.mean([len(boxes) for boxes in self.confident_detections]))


def compute_proxy_metrics(detector: Detector, manifest: Manifest, image_paths: Sequence[Path]) -> ProxyMetrics:
    """Run the detector on four views of each image. `detector` is not modified."""
    predictor = Predictor.from_detector(detector, manifest)
    return summarize_proxy_views((detect_proxy_views(predictor, read_image(path)) for path in image_paths), manifest)


def detect_proxy_views(predictor: Predictor, image: GrayImage) -> ViewDetections:
    """Run the detector on the four views of one image."""
    views = [spec.to_view(image.shape, predictor.manifest.preprocessing) for spec in _VIEW_SPECS]
    return ViewDetections(views, predictor.detect_views(image, views))


def summarize_proxy_views(outputs: Iterable[ViewDetections], manifest: Manifest) -> ProxyMetrics:
    """Compute the metrics from each image's result of `detect_proxy_views`."""
    max_per_class = manifest.max_per_class
    expected_count = max(1, sum(max_per_class))
    detections = []
    agreement = []
    confidence = []
    for output in outputs:
        fused = fuse_t3a(output.detections, output.views).keep_top_per_class(max_per_class)
        top_per_view = [boxes.keep_top_per_class(max_per_class) for boxes in output.detections]
        match_counts = [compute_match_mask(first, second).sum() for first, second in combinations(top_per_view, 2)]

        detections.append(fused)
        agreement.append(np.mean(match_counts) / expected_count)
        confidence.append(fused.scores.sum() / expected_count)
    return ProxyMetrics(detections, np.array(agreement), np.array(confidence))
