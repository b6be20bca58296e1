"""The classification stage: compute the plane probabilities of each pane of a batch."""

from collections.abc import Sequence

import numpy as np

from pipeline.core.errors import create_device_error
from pipeline.core.geometry import FloatArray, GrayImage, Window, crop_image
from pipeline.core.records import FrameInfo
from pipeline.inference.plane_classifier import PlaneClassifier

# Noise and streaks mislead the texture estimate, so a pane is turned only on clear evidence.
_MIN_ORIENTATION_LOG_ODDS = 3


def classify_batch(
    classifier: PlaneClassifier, frames: Sequence[FrameInfo], images: Sequence[GrayImage]
) -> list[FloatArray]:
    """Return, for each frame, probabilities of shape (panes, planes). `images` are the whole frames.

    Raises:
        DeviceError: If the classifier fails. Its input has a fixed size, so no file can be the cause.
    """
    panes = [
        _crop_upright_pane(frame, image, pane)
        for frame, image in zip(frames, images, strict=True)
        for pane in frame.panes
    ]
    try:
        probabilities = classifier.predict(panes)
    except Exception as error:
        raise create_device_error("the plane classifier", classifier.device.type, error) from error
    end_indices = np.cumsum([len(frame.panes) for frame in frames])
    return np.split(probabilities, end_indices[:-1])


def _crop_upright_pane(frame: FrameInfo, image: GrayImage, pane: Window) -> GrayImage:
    pixels = crop_image(image, pane)
    candidates = frame.orientation_candidates.get(pane, ())
    best_candidate = max(candidates, key=lambda candidate: candidate.log_odds, default=None)
    if best_candidate is None or best_candidate.log_odds < _MIN_ORIENTATION_LOG_ODDS:
        return pixels
    return best_candidate.orientation.to_upright(pixels)
