"""Simulated scanners: image corruptions that imitate a lower-quality machine, applied to real images.

Each corruption maps an (H, W) float image in [0, 1] to one that may exceed that range. The coefficients define the
benchmark's datasets, so changing one invalidates the published figures.
"""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray, GrayImage

type _FloatPair = tuple[float, float]
type _Corruption = Callable[[FloatArray, Generator], FloatArray]


def _build_depth_ramp(top_and_bottom: _FloatPair, image: FloatArray) -> FloatArray:
    """Return an (H, 1) linear ramp from the top row's value to the bottom row's."""
    return np.linspace(*top_and_bottom, len(image))[:, None]


def _add_speckle(image: FloatArray, rng: Generator, sigma_yx: _FloatPair, strength: float) -> FloatArray:
    """Multiply by unit-mean Rayleigh noise with the correlation lengths `sigma_yx`, blended in by `strength`."""
    real, imaginary = ndimage.gaussian_filter(rng.standard_normal((2, *image.shape)), (0, *sigma_yx))
    envelope = np.hypot(real, imaginary)
    return image * (1 - strength + strength * envelope / envelope.mean())


def _apply_jpeg_compression(image: FloatArray, quality: int) -> FloatArray:
    buffer = io.BytesIO()
    Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8)).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer)) / 255


def _simulate_speckle(image: FloatArray, rng: Generator) -> FloatArray:
    return _add_speckle(0.06 + 0.94 * image, rng, sigma_yx=(1.0, 2.2), strength=0.75)


def _simulate_heavy_speckle(image: FloatArray, rng: Generator) -> FloatArray:
    coarse = _add_speckle(0.1 + 0.9 * image, rng, sigma_yx=(2, 4.5), strength=0.9)
    return _add_speckle(coarse, rng, sigma_yx=(1, 2), strength=0.5)


def _simulate_blur(image: FloatArray, rng: Generator, *, sigma_yx: _FloatPair, noise_std: float) -> FloatArray:
    return 0.12 + 0.6 * ndimage.gaussian_filter(image, sigma_yx) + rng.normal(0, noise_std, image.shape)


def _simulate_oversharpening(image: FloatArray, rng: Generator) -> FloatArray:
    noisy = image**0.6 + rng.normal(0, 0.025, image.shape)
    sharpened = noisy + 3.5 * (noisy - ndimage.gaussian_filter(noisy, 3))
    return _apply_jpeg_compression(sharpened, quality=30)


def _simulate_low_gain(
    image: FloatArray, rng: Generator, *, gamma: float, gains: _FloatPair, noise_std: float, jpeg_quality: int
) -> FloatArray:
    attenuated = image**gamma * _build_depth_ramp(gains, image)
    return _apply_jpeg_compression(attenuated + rng.normal(0, noise_std, image.shape), jpeg_quality)


def _simulate_clutter(
    image: FloatArray, rng: Generator, *, contrast: float, clutter_levels: _FloatPair, sigma_yx: _FloatPair
) -> FloatArray:
    texture = _add_speckle(np.ones_like(image), rng, sigma_yx, strength=0.8)
    return contrast * image**0.8 + _build_depth_ramp(clutter_levels, image) * texture


def _simulate_analog_capture(image: FloatArray, rng: Generator) -> FloatArray:
    """Few gray levels in a narrow range, with the scan lines of an analog video capture."""
    scan_lines = 1 + 0.28 * np.sin(np.arange(len(image)) * np.pi / 3)[:, None]
    smoothed = ndimage.gaussian_filter(image, (0.8, 2.5)) ** 0.7
    gray_levels = np.round(12 * smoothed + rng.normal(0, 0.5, image.shape))
    return (0.2 + 0.55 * gray_levels / 12) * scan_lines


def _simulate_reverberation(image: FloatArray, rng: Generator) -> FloatArray:
    """Two attenuated copies below each echo."""
    return 0.6 * image + 0.4 * np.roll(image, 22, axis=0) + 0.25 * np.roll(image, 44, axis=0)


def _simulate_element_gain_errors(image: FloatArray, rng: Generator) -> FloatArray:
    """Vertical streaks from a worn transducer whose elements differ in gain."""
    gain_errors = ndimage.gaussian_filter1d(rng.standard_normal(image.shape[1]), 2.5)
    return (0.12 + 0.8 * image) * (1 + 0.5 * gain_errors / gain_errors.std()).clip(0)


SIMULATED_SCANNERS: dict[str, _Corruption] = {
    "grainy": _simulate_speckle,
    "blurred": partial(_simulate_blur, sigma_yx=(3.2, 6), noise_std=0.012),
    "harsh": _simulate_oversharpening,
    "dim": partial(_simulate_low_gain, gamma=1.5, gains=(0.6, 0.18), noise_std=0.025, jpeg_quality=40),
    "hazy": partial(_simulate_clutter, contrast=0.7, clutter_levels=(0.2, 0.12), sigma_yx=(1.5, 6)),
    "old": _simulate_analog_capture,
    "very-grainy": _simulate_heavy_speckle,
    "very-blurred": partial(_simulate_blur, sigma_yx=(5, 10), noise_std=0.02),
    "very-dim": partial(_simulate_low_gain, gamma=1.8, gains=(0.4, 0.1), noise_std=0.04, jpeg_quality=25),
    "very-hazy": partial(_simulate_clutter, contrast=0.55, clutter_levels=(0.3, 0.2), sigma_yx=(2, 8)),
    "echoing": _simulate_reverberation,
    "streaky": _simulate_element_gain_errors,
}


def simulate_scanner(scanner_name: str, image: GrayImage, rng: Generator) -> GrayImage:
    """Apply one of `SIMULATED_SCANNERS` to a uint8 image. Boxes are unaffected."""
    corrupted = SIMULATED_SCANNERS[scanner_name](image / 255, rng)
    return (255 * corrupted.clip(0, 1)).round().astype(np.uint8)


def pad_to_large_screen(image: GrayImage, boxes: Detections, rng: Generator) -> tuple[GrayImage, Detections]:
    """Paste the image at a random offset on a black canvas of twice its height and width, and translate its boxes."""
    height, width = image.shape
    top, left = rng.integers(image.shape).tolist()
    canvas = np.pad(image, ((top, height - top), (left, width - left)))
    return canvas, boxes.translate(left, top)
