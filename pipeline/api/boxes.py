"""The types of the API's inputs and outputs."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.core.geometry import FloatArray


class Boxes(NamedTuple):
    """Detections by descending score.

    Attributes:
        xyxy: Shape (N, 4).
        scores: Shape (N,), from 0 to 1.
        labels: Shape (N,). The caller's own labels, or the model's class names.
    """

    xyxy: FloatArray
    scores: FloatArray
    labels: np.ndarray


def validate_image(image_like: Any) -> np.ndarray:
    """Return a gray or RGB uint8 array. Raises `ValueError` for anything else."""
    image = np.asarray(image_like)
    is_gray_or_rgb = image.ndim == 2 or image.shape[2:] == (3,)
    if image.dtype != np.uint8 or not image.size or not is_gray_or_rgb:
        raise ValueError(f"expected uint8 of (height, width) or (height, width, 3), got {image.dtype} of {image.shape}")
    return image
