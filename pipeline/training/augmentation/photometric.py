"""Random changes of appearance that leave boxes in place.

Public functions take and return (H, W) float tensors with values in [0, 255]. Seeded runs depend on the order of the
draws from `rng`.
"""

import math

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import RandomErasing
from torchvision.transforms.v2 import functional as transforms

from pipeline.training.augmentation.functional import (
    add_gaussian_noise,
    add_speckle,
    apply_jpeg_compression,
    blur_image,
    sample_smooth_noise,
    sharpen_image,
)

_BLUR_PROBABILITY = 0.25
_SHARPEN_PROBABILITY = 0.2
_SPECKLE_PROBABILITY = 0.25
_LOCAL_GAIN_PROBABILITY = 0.4
_TONE_CURVE_PROBABILITY = 0.85
_NOISE_PROBABILITY = 0.15
_CALIPER_PROBABILITY = 0.2
_JPEG_PROBABILITY = 0.12

_LOCAL_GAIN_LOG_STD = 0.2
# Standard deviations of a short and of a long measurement, as fractions of the image size.
_CALIPER_LENGTH_STDS = (0.03, 0.3)
_CALIPER_DOT_SPACING_PX = 6

_PAPER_JITTER_PROBABILITY = 0.8
_PAPER_JITTER_RANGE = (0.6, 1.4)
_PAPER_BLUR_PROBABILITY = 0.5
_PAPER_ERASING_PROBABILITIES = (0.7, 0.5, 0.3)


def apply_ultrasound_augmentation(rng: np.random.Generator, image: Tensor) -> Tensor:
    """Randomize resolution, sharpness, speckle, gain, shadows, noise, caliper overlays and compression."""
    normalized = image / 255
    if rng.random() < _BLUR_PROBABILITY:
        normalized = blur_image(normalized, axial_factor=rng.uniform(1.2, 2.2), lateral_factor=rng.uniform(1.2, 3))
    elif rng.random() < _SHARPEN_PROBABILITY:
        normalized = sharpen_image(normalized, amount=rng.uniform(0.3, 1.5), blur_factor=3)
    if rng.random() < _SPECKLE_PROBABILITY:
        normalized = add_speckle(rng, normalized, strength=rng.uniform(0.05, 0.25), max_height_px=4)
    if rng.random() < _LOCAL_GAIN_PROBABILITY:
        normalized = _apply_local_gain(rng, normalized)
    if rng.random() < _TONE_CURVE_PROBABILITY:
        normalized = _apply_tone_curve(rng, normalized)
    if rng.random() < _NOISE_PROBABILITY:
        normalized = add_gaussian_noise(rng, normalized, std=rng.uniform(0.005, 0.04))

    augmented = normalized.clamp(0, 1) * 255
    if rng.random() < _CALIPER_PROBABILITY:
        _draw_calipers(rng, augmented)
    if rng.random() < _JPEG_PROBABILITY:
        augmented = apply_jpeg_compression(augmented, quality=int(rng.integers(15, 70)))
    return augmented


def apply_paper_augmentation(rng: np.random.Generator, image: Tensor) -> Tensor:
    """Apply the AATS paper's strong augmentation: brightness and contrast jitter, blur and random erasing.

    `RandomErasing` draws from torch's global generator, not from `rng`.
    """
    normalized = image[None] / 255
    if rng.random() < _PAPER_JITTER_PROBABILITY:
        normalized = transforms.adjust_brightness(normalized, rng.uniform(*_PAPER_JITTER_RANGE))
        normalized = transforms.adjust_contrast(normalized, rng.uniform(*_PAPER_JITTER_RANGE))
    if rng.random() < _PAPER_BLUR_PROBABILITY:
        normalized = transforms.gaussian_blur(normalized, kernel_size=[9, 9], sigma=[rng.uniform(0.1, 2)])
    for probability in _PAPER_ERASING_PROBABILITIES:
        normalized = RandomErasing(probability, scale=(0.02, 0.2), value="random")(normalized)
    return normalized[0].clamp(0, 1) * 255


def _apply_local_gain(rng: np.random.Generator, normalized: Tensor) -> Tensor:
    """Multiply by a low-frequency gain field, which simulates shadows and uneven gain."""
    grid_hw = (rng.uniform(2, 5), rng.uniform(2, 7))
    log_gain = _LOCAL_GAIN_LOG_STD * sample_smooth_noise(rng, grid_hw, normalized)
    return normalized * log_gain.exp()


def _apply_tone_curve(rng: np.random.Generator, normalized: Tensor) -> Tensor:
    gamma = math.exp(rng.uniform(-0.4, 0.4))
    gain = math.exp(rng.uniform(-0.3, 0.3))
    offset = rng.uniform(-0.04, 0.04)
    return normalized.clamp(0, 1) ** gamma * gain + offset


def _draw_calipers(rng: np.random.Generator, image: Tensor) -> None:
    """Draw a measurement overlay in place: two crosses joined by a dotted line."""
    size_hw = np.array(image.shape)
    start_yx = rng.uniform(0.15, 0.85, size=2) * size_hw
    length_std = rng.choice(_CALIPER_LENGTH_STDS)
    end_yx = start_yx + rng.normal(0, length_std, size=2) * size_hw
    arm_px = int(rng.integers(3, 8))
    intensity = rng.uniform(170, 255)

    cross_centers_yx = np.clip([start_yx, end_yx], arm_px, size_hw - arm_px - 1).astype(int)
    for y, x in cross_centers_yx:
        image[y, x - arm_px : x + arm_px + 1] = intensity
        image[y - arm_px : y + arm_px + 1, x] = intensity

    dot_count = int(np.hypot(*(end_yx - start_yx)) / _CALIPER_DOT_SPACING_PX)
    dots_yx = np.linspace(start_yx, end_yx, dot_count).clip(0, size_hw - 1).astype(int)
    image[dots_yx[:, 0], dots_yx[:, 1]] = intensity
