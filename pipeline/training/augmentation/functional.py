"""Blur, noise and compression primitives on (H, W) float tensors."""

import io
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pipeline.core.geometry import SizeHW

_MIN_SPECKLE_HEIGHT_PX = 1.5
_SPECKLE_ASPECT_RATIO_RANGE = (1, 2.5)


def apply_jpeg_compression(image: Tensor, quality: int) -> Tensor:
    """Encode an image with values in [0, 255] as JPEG and decode it again."""
    buffer = io.BytesIO()
    Image.fromarray(image.byte().numpy(force=True)).save(buffer, "JPEG", quality=quality)
    decoded = np.asarray(Image.open(buffer))
    return torch.tensor(decoded).to(image)


def blur_image(image: Tensor, axial_factor: float, lateral_factor: float) -> Tensor:
    """Downsample by `axial_factor` along y and `lateral_factor` along x, then upsample to the original size."""
    height, width = image.shape
    reduced_hw = (math.ceil(height / axial_factor), math.ceil(width / lateral_factor))
    return _resize_image(_resize_image(image, reduced_hw), (height, width))


def sharpen_image(image: Tensor, amount: float, blur_factor: float) -> Tensor:
    """Apply an unsharp mask. The result is not clamped."""
    return image + amount * (image - blur_image(image, blur_factor, blur_factor))


def sample_smooth_noise(rng: np.random.Generator, grid_hw: tuple[float, float], reference: Tensor) -> Tensor:
    """Sample standard normal noise on a `grid_hw` grid, and interpolate it to the shape and device of `reference`."""
    grid_shape = (math.ceil(grid_hw[0]), math.ceil(grid_hw[1]))
    grid = torch.from_numpy(rng.standard_normal(grid_shape, np.float32))
    height, width = reference.shape
    return _resize_image(grid.to(reference.device, non_blocking=True), (height, width))


def sample_speckle(rng: np.random.Generator, max_height_px: float, reference: Tensor) -> Tensor:
    """Sample zero-mean speckle. Its cells are wider than high, because lateral resolution is worse than axial."""
    cell_height_px = rng.uniform(_MIN_SPECKLE_HEIGHT_PX, max_height_px)
    aspect_ratio = rng.uniform(*_SPECKLE_ASPECT_RATIO_RANGE)
    height, width = reference.shape
    return sample_smooth_noise(rng, (height / cell_height_px, width / cell_height_px / aspect_ratio), reference)


def add_speckle(rng: np.random.Generator, image: Tensor, strength: float, max_height_px: float) -> Tensor:
    """Apply multiplicative speckle noise. The result is not clamped."""
    return image * (1 + strength * sample_speckle(rng, max_height_px, image))


def add_gaussian_noise(rng: np.random.Generator, image: Tensor, std: float) -> Tensor:
    """Add independent noise to each pixel. The result is not clamped."""
    height, width = image.shape
    return image + std * sample_smooth_noise(rng, (height, width), image)


def _resize_image(image: Tensor, size_hw: SizeHW) -> Tensor:
    if image.shape == size_hw:
        return image
    return functional.interpolate(image[None, None], size_hw, mode="bilinear", antialias=True)[0, 0]
