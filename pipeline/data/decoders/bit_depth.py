"""Rescale samples of any type to 8 bits, with one scale for all frames of a file."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

MAX_GRAY_LEVEL = 255

_CANDIDATE_BIT_DEPTHS = range(8, 66, 2)
_MAX_FLOAT_MAGNITUDE = 2**31
_MAX_PROBED_FRAME_COUNT = 16
# The brightest foreground samples may be hot pixels or calipers, and must not decide the scale of the tissue.
_PEAK_QUANTILE = 0.995


@dataclass(frozen=True)
class SampleScale:
    """A mapping of samples to gray levels.

    Attributes:
        bit_depth: The number of significant bits, after the two steps below.
        float_multiplier: The factor by which floating-point samples become integers.
        min_value: The integer that becomes black.
    """

    bit_depth: int
    float_multiplier: int = 1
    min_value: int = 0

    def convert_to_uint8(self, samples: np.ndarray) -> np.ndarray:
        """Rescale `samples` of any shape. Those outside the range are clipped."""
        if samples.dtype == np.uint8 and self.bit_depth == 8:
            return samples
        levels = _round_to_integers(samples, self.float_multiplier) - self.min_value
        if self.bit_depth >= 8:
            levels >>= self.bit_depth - 8
        else:
            levels = levels * MAX_GRAY_LEVEL // (2**self.bit_depth - 1)
        return levels.clip(0, MAX_GRAY_LEVEL).astype(np.uint8)


def select_probe_indices(frame_count: int) -> range:
    """Return the evenly spaced frames from which a file's scale is estimated."""
    return range(0, frame_count, math.ceil(frame_count / _MAX_PROBED_FRAME_COUNT))


def estimate_sample_scale(frames: Iterable[np.ndarray]) -> SampleScale:
    """Find the smallest even bit depth, from 8, that holds the samples of `frames`. Scanners leave high bits unused.

    Floats of at most 1 are taken to span 0 to 1. If any sample is negative, all are shifted to start at 0.
    """
    ranges = np.array([_measure_sample_range(frame) for frame in frames])
    is_normalized = ranges.dtype.kind == "f" and ranges.max() <= 1
    float_multiplier = MAX_GRAY_LEVEL if is_normalized else 1
    integer_ranges = _round_to_integers(ranges, float_multiplier)
    min_value = min(0, int(integer_ranges.min()))
    peak_level = int(integer_ranges.max()) - min_value
    bit_depth = next(depth for depth in _CANDIDATE_BIT_DEPTHS if peak_level < 2**depth)
    return SampleScale(bit_depth, float_multiplier, min_value)


def _measure_sample_range(samples: np.ndarray) -> np.ndarray:
    """Return the minimum, and the maximum without outliers, in the dtype of `samples`."""
    finite_samples = np.nan_to_num(samples, posinf=0, neginf=0)
    min_value = finite_samples.min()
    foreground = finite_samples[finite_samples > min_value]
    peak_value = np.quantile(foreground, _PEAK_QUANTILE, method="lower") if foreground.size else min_value
    return np.array([min_value, peak_value], samples.dtype)


def _round_to_integers(samples: np.ndarray, float_multiplier: int) -> np.ndarray:
    if samples.dtype.kind == "f":
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
        samples = np.rint(samples * float_multiplier).clip(-_MAX_FLOAT_MAGNITUDE, _MAX_FLOAT_MAGNITUDE)
    return samples.astype(np.int64)
