"""Local texture statistics that reveal the direction of the ultrasound beam.

Speckle and echoes are elongated across the beam and curve around the probe, and sharpness falls with depth.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.core.geometry import GrayImage
from pipeline.core.orientation import Orientation

type FeatureMaps = NDArray[np.float32]
"""Shape (..., `CHANNEL_COUNT`, `GRID_SIZE`, `GRID_SIZE`), with values of about -1 to 1."""

GRID_SIZE = 24
CHANNEL_COUNT = 6

_THUMBNAIL_SIDE_PX = 224
# Squared differences of square-root gray levels. A cell with less energy has no reliable direction.
_NOISE_ENERGY = 0.02
_LOG_ENERGY_SCALE = 0.3
# The channels that change sign when the image is transposed, and when it is flipped along one axis.
_TRANSPOSE_SIGNS = np.array([1, 1, 1, -1, -1, 1], np.float32)[:, None, None]
_FLIP_SIGNS = np.array([1, 1, 1, 1, 1, -1], np.float32)[:, None, None]


def compute_feature_maps(image: GrayImage) -> FeatureMaps:
    """Compute brightness, contrast, sharpness and three measures of direction, on a grid that spans `image`."""
    # The aspect ratio is kept, since stretching would change the directions.
    scale = _THUMBNAIL_SIDE_PX / max(image.shape)
    height, width = (max(GRID_SIZE, round(side_px * scale)) for side_px in image.shape)
    resampling = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    thumbnail = Image.fromarray(image).resize((width, height), resampling)
    # The square root keeps bright text and bone from outweighing the speckle.
    levels = np.sqrt(np.asarray(thumbnail), dtype=np.float32)

    center = levels[1:-1, 1:-1]
    left, right = levels[1:-1, :-2], levels[1:-1, 2:]
    above, below = levels[:-2, 1:-1], levels[2:, 1:-1]
    gradient_x = right - left
    gradient_y = below - above
    gradient_xx = _average_cells(gradient_x**2)
    gradient_yy = _average_cells(gradient_y**2)
    curvature_xx = _average_cells((left + right - 2 * center) ** 2)
    curvature_yy = _average_cells((above + below - 2 * center) ** 2)
    gradient_energy = gradient_xx + gradient_yy + _NOISE_ENERGY
    curvature_energy = curvature_xx + curvature_yy + _NOISE_ENERGY
    brightness = _average_cells(center)
    return np.stack(
        [
            brightness / (brightness.mean() + 1) - 1,
            _LOG_ENERGY_SCALE * np.log(gradient_energy / gradient_energy.mean()),
            np.log(curvature_energy / gradient_energy),
            (gradient_xx - gradient_yy) / gradient_energy,
            (curvature_xx - curvature_yy) / curvature_energy,
            2 * _average_cells(gradient_x * gradient_y) / gradient_energy,
        ]
    )


def reorient_feature_maps(feature_maps: FeatureMaps, orientation: Orientation) -> FeatureMaps:
    """Return the feature maps of `orientation.to_upright(image)`, from those of `image`."""
    upright_maps = orientation.to_upright(feature_maps)
    if orientation.is_transposed:
        upright_maps = upright_maps * _TRANSPOSE_SIGNS
    if orientation.flips_x != orientation.flips_y:
        upright_maps = upright_maps * _FLIP_SIGNS
    return upright_maps


def _average_cells(values: NDArray[np.floating]) -> NDArray[np.float32]:
    height, width = values.shape
    return np.asarray(_get_pooling_matrix(height) @ values @ _get_pooling_matrix(width).T, np.float32)


@lru_cache(maxsize=_THUMBNAIL_SIDE_PX)
def _get_pooling_matrix(pixel_count: int) -> NDArray[np.float32]:
    """Return the weight of each pixel in each cell, of shape (`GRID_SIZE`, `pixel_count`)."""
    cell_edges = np.linspace(0, pixel_count, GRID_SIZE + 1)
    covered_fractions = (cell_edges[:, None] - np.arange(pixel_count)).clip(0, 1)
    return (np.diff(covered_fractions, axis=0) * GRID_SIZE / pixel_count).astype(np.float32)
