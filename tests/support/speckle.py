"""The cheapest image that the reader accepts as a scan. A flat image, or one under 32 px a side, is skipped."""

import numpy as np


def generate_speckle(size_hw, level=90, seed=0):
    """Return uniform noise within 50 gray levels of `level`, which must be from 50 to 205. It is one pane."""
    return np.random.default_rng(seed).integers(level - 50, level + 51, size_hw, np.uint8)
