"""What the gate measures of one detector. Each measurement runs at most once, and only if the gate asks for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray, GrayImage
from pipeline.core.records import PlaneAssessment
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.predictor import Predictor
from pipeline.inference.views import ViewDetections
from pipeline.models.artifact import Model
from pipeline.models.loading import load_detector
from pipeline.models.manifest import Accuracy
from pipeline.screening.assessment import assess_plane
from pipeline.screening.features import QualityFeatures, extract_quality_features
from pipeline.screening.protocol import PlaneProtocol
from pipeline.training.adaptation.proxy_metrics import ProxyMetrics, detect_proxy_views, summarize_proxy_views
from pipeline.training.dataset import DetectionDataset
from pipeline.training.validation import evaluate_detector

_MIN_CLEAR_PASS_QUALITY = 0.7
_MAX_OCCLUSION_TRIALS = 16
_OCCLUSION_MARGIN_XYXY_PX = np.array([-3, -3, 3, 3])


@dataclass(frozen=True)
class AssessedImage:
    """A detector's result on one of the gate's images."""

    assessment: PlaneAssessment
    required_scores: FloatArray
    """The top score of each structure that the protocol requires."""

    @property
    def is_standard(self) -> bool:
        return self.assessment.verdict == "standard"

    @property
    def is_clear_pass(self) -> bool:
        return self.is_standard and self.assessment.quality >= _MIN_CLEAR_PASS_QUALITY


@dataclass(frozen=True)
class ModelEvaluation:
    """Measures `model` on the gate's images. Proxy metrics and verdicts share the same four views of each image."""

    model: Model
    protocol: PlaneProtocol
    images: Sequence[GrayImage]
    validation_dataset: DetectionDataset | None
    device: torch.device

    @property
    def has_fitted_quality(self) -> bool:
        return self.model.manifest.quality is not None

    @property
    def is_trained_with_occlusion(self) -> bool:
        return self.model.manifest.training.occlusion_probability > 0

    @cached_property
    def accuracy(self) -> Accuracy:
        """AP on `validation_dataset`."""
        if self.validation_dataset is None:
            raise ValueError("accuracy needs a validation dataset")
        return evaluate_detector(load_detector(self.model, self.device), self.model.manifest, self.validation_dataset)

    @cached_property
    def proxy_metrics(self) -> ProxyMetrics:
        return summarize_proxy_views(self._outputs, self.model.manifest)

    @cached_property
    def assessed_images(self) -> list[AssessedImage]:
        """One for each of `images`."""
        return [
            AssessedImage(self._assess_features(features), features.class_scores[self._required_labels])
            for features in self._features
        ]

    @cached_property
    def occlusion_passes(self) -> list[bool]:
        """For each trial, whether a standard image stays standard with one required structure occluded."""
        occluded_images = islice(self._iter_occluded_images(), _MAX_OCCLUSION_TRIALS)
        outputs = (detect_proxy_views(self._predictor, image) for image in occluded_images)
        return [self._assess_features(self._extract_features(output)).verdict == "standard" for output in outputs]

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor.from_detector(load_detector(self.model, self.device), self.model.manifest)

    @cached_property
    def _outputs(self) -> list[ViewDetections]:
        return [detect_proxy_views(self._predictor, image) for image in self.images]

    @cached_property
    def _features(self) -> list[QualityFeatures]:
        return [self._extract_features(output) for output in self._outputs]

    @cached_property
    def _required_labels(self) -> list[int]:
        return self.protocol.list_required_labels(self.model.manifest.class_names)

    def _extract_features(self, output: ViewDetections) -> QualityFeatures:
        manifest = self.model.manifest
        return extract_quality_features(fuse_views(output, manifest=manifest), output.detections, manifest)

    def _assess_features(self, features: QualityFeatures) -> PlaneAssessment:
        return assess_plane(features, self.protocol, self.model.manifest)

    def _iter_occluded_images(self) -> Iterator[GrayImage]:
        """Yield each pair of a standard image and a required structure, so that consecutive pairs differ in both."""
        results = list(enumerate(self.assessed_images))
        # Any change fails a borderline pass, so those would overstate the detector's sensitivity to occlusion.
        standard_indices = [index for index, result in results if result.is_clear_pass]
        standard_indices = standard_indices or [index for index, result in results if result.is_standard]
        labels = self._required_labels
        for round_index in range(len(labels)):
            for position, index in enumerate(standard_indices):
                label = labels[(round_index + position) % len(labels)]
                detections = self._features[index].top_detections
                yield _occlude_boxes(self.images[index], detections[detections.labels == label])


def _occlude_boxes(image: GrayImage, boxes: Detections) -> GrayImage:
    """Return a copy of `image` in which each box is filled with its mean gray level."""
    occluded = image.copy()
    for left, top, right, bottom in (boxes.xyxy + _OCCLUSION_MARGIN_XYXY_PX).clip(0).astype(int).tolist():
        region = occluded[top:bottom, left:right]
        if region.size:
            region[:] = region.mean()
    return occluded
