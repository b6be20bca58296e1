"""The loaded networks of a `ModelSet`, as one detector process holds them."""

from collections.abc import Sequence

import numpy as np
import torch

from pipeline.core.geometry import FloatArray, GrayImage
from pipeline.core.records import FrameInfo
from pipeline.core.settings import Precision
from pipeline.inference.plane_classifier import PlaneClassifier
from pipeline.inference.predictor import Predictor
from pipeline.models.device import select_device
from pipeline.screening.classification_stage import classify_batch
from pipeline.screening.detection_stage import PROBE_IMAGE_HW, probe_detector
from pipeline.screening.model_set import ModelSet


class LoadedNetworks:
    """Loads `models` on `device`, by default the best available one.

    Attributes:
        predictors: By the keys of `ModelSet.graders`.
    """

    def __init__(self, models: ModelSet, precision: Precision, device: str | torch.device | None = None) -> None:
        self.device = select_device(device)
        self.predictors = {
            plane: Predictor.from_model(grader.model, precision, self.device)
            for plane, grader in models.graders.items()
        }
        self._classifier = (
            PlaneClassifier.from_model(models.classifier, precision, self.device) if models.classifier else None
        )

    def describe_device(self) -> str:
        """Return the device type, and the dtype of the detectors' weights if there are any."""
        descriptions = (predictor.describe_device() for predictor in self.predictors.values())
        return next(descriptions, self.device.type)

    def classify_frames(self, frames: Sequence[FrameInfo], images: Sequence[GrayImage]) -> list[FloatArray]:
        """See `classify_batch`."""
        if self._classifier is None:
            raise RuntimeError("classify_frames needs a model set with a classifier")
        return classify_batch(self._classifier, frames, images)

    def run_probe(self) -> None:
        """Run every network on a blank image. Raises `DeviceError` if one cannot run on its device."""
        for predictor in self.predictors.values():
            probe_detector(predictor)
        if self._classifier is not None:
            height, width = PROBE_IMAGE_HW
            frame = FrameInfo(0, PROBE_IMAGE_HW, panes=((0, 0, width, height),))
            self.classify_frames([frame], [np.zeros(PROBE_IMAGE_HW, np.uint8)])
