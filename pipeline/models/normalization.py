"""The input normalization of the torchvision detectors and the classifiers, which can share backbone weights."""

from torch import Tensor

_PIXEL_MEAN = 64.0
_PIXEL_STD = 56.0


def normalize_pixels(batch: Tensor) -> Tensor:
    """Standardize grayscale pixels in [0, 255] with the typical statistics of B-mode frames."""
    return (batch - _PIXEL_MEAN) / _PIXEL_STD
