"""Heavy degradation that simulates a low-quality scanner, for robustness to scanners outside the training set."""

import numpy as np
import torch
from torch import Tensor

from pipeline.training.augmentation.functional import (
    add_gaussian_noise,
    add_speckle,
    apply_jpeg_compression,
    blur_image,
    sample_speckle,
    sharpen_image,
)

_BLUR_PROBABILITY = 0.45
_CLUTTER_PROBABILITY = 0.35
_SPECKLE_PROBABILITY = 0.5
_DEPTH_GAIN_PROBABILITY = 0.4
_SHADOW_PROBABILITY = 0.2
_NOISE_PROBABILITY = 0.45
_SHARPEN_PROBABILITY = 0.3
_JPEG_PROBABILITY = 0.25

_CLUTTER_SPECKLE_STRENGTH = 0.5


def apply_scanner_degradation(rng: np.random.Generator, image: Tensor) -> Tensor:
    """Degrade an (H, W) image with values in [0, 255], in the order of a scanner's signal chain.

    The stages are resolution, clutter, speckle, depth gain, shadow, gray map, noise, sharpening and JPEG.
    """
    normalized = image / 255
    if rng.random() < _BLUR_PROBABILITY:
        axial_factor = rng.uniform(1.3, 5.5)
        normalized = blur_image(normalized, axial_factor, lateral_factor=axial_factor * rng.uniform(0.8, 2.2))
    if rng.random() < _CLUTTER_PROBABILITY:
        normalized = _add_clutter(rng, normalized)
    if rng.random() < _SPECKLE_PROBABILITY:
        normalized = add_speckle(rng, normalized, strength=rng.uniform(0.1, 0.55), max_height_px=5)
    if rng.random() < _DEPTH_GAIN_PROBABILITY:
        normalized = _apply_depth_gain(rng, normalized)
    if rng.random() < _SHADOW_PROBABILITY:
        normalized = _add_acoustic_shadow(rng, normalized)
    normalized = _apply_gray_map(rng, normalized.clamp(0, 1))
    if rng.random() < _NOISE_PROBABILITY:
        normalized = add_gaussian_noise(rng, normalized, std=rng.uniform(0.01, 0.07))
    if rng.random() < _SHARPEN_PROBABILITY:
        normalized = sharpen_image(normalized, blur_factor=rng.uniform(2, 7), amount=rng.uniform(0.5, 3.5))

    degraded = normalized.clamp(0, 1) * 255
    if rng.random() < _JPEG_PROBABILITY:
        degraded = apply_jpeg_compression(degraded, quality=int(rng.integers(10, 60)))
    return degraded


def _add_clutter(rng: np.random.Generator, normalized: Tensor) -> Tensor:
    signal_gain = rng.uniform(0.6, 1)
    clutter_level = rng.uniform(0.03, 0.25)
    clutter = 1 + _CLUTTER_SPECKLE_STRENGTH * sample_speckle(rng, max_height_px=6, reference=normalized)
    return normalized * signal_gain + clutter_level * clutter.clamp(min=0)


def _apply_depth_gain(rng: np.random.Generator, normalized: Tensor) -> Tensor:
    depth = torch.linspace(-1, 1, normalized.shape[0])[:, None]
    log_gain_slope = rng.uniform(-0.6, 0.4)
    return normalized * (log_gain_slope * depth).exp()


def _add_acoustic_shadow(rng: np.random.Generator, normalized: Tensor) -> Tensor:
    """Darken a vertical band that has a Gaussian profile."""
    center_fraction = rng.random()
    width_fraction = rng.uniform(0.02, 0.1)
    attenuation = rng.uniform(0.2, 0.6)
    distances = (torch.linspace(0, 1, normalized.shape[1]) - center_fraction) / width_fraction
    return normalized * (1 - attenuation * (-distances.square()).exp())


def _apply_gray_map(rng: np.random.Generator, normalized: Tensor) -> Tensor:
    """Apply a monotonic gray map: a gamma, an S-curve or its inverse, and a change of output range."""
    gamma = float(np.exp(rng.uniform(-0.7, 0.6)))
    curve_amplitude = rng.uniform(-0.12, 0.12)
    offset = rng.uniform(-0.05, 0.2)
    gain = float(np.exp(rng.uniform(-0.9, 0.35)))
    mapped = normalized**gamma
    mapped = mapped + curve_amplitude * torch.sin(2 * torch.pi * mapped)
    return offset + mapped * gain
