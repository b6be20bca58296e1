"""The eight lossless ways to store an upright scan, in which the probe is at the top."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.detections import Detections
from pipeline.core.geometry import SizeHW


class Orientation(Enum):
    """The transform that turned an upright image into the stored one. Rotations are counterclockwise.

    A value says whether the image is transposed, then flipped top to bottom, then flipped left to right.
    """

    UPRIGHT = (False, False, False)
    MIRRORED = (False, False, True)
    INVERTED = (False, True, False)
    ROTATED_180 = (False, True, True)
    ROTATED_90 = (True, True, False)
    TRANSPOSED = (True, False, False)
    ROTATED_270 = (True, False, True)
    TRANSVERSE = (True, True, True)

    def __init__(self, is_transposed: bool, flips_y: bool, flips_x: bool) -> None:
        self.is_transposed = is_transposed
        self.flips_y = flips_y
        self.flips_x = flips_x

    @property
    def label(self) -> str:
        """The name in the stored `views` column, such as "rotated-90"."""
        return self.name.lower().replace("_", "-")

    @property
    def flipped_axes(self) -> tuple[int, ...]:
        """The flipped axes of a stored (..., height, width) array."""
        return tuple(axis for axis, is_flipped in ((-2, self.flips_y), (-1, self.flips_x)) if is_flipped)

    def to_stored[T: NDArray[Any]](self, upright: T) -> T:
        """Transform an upright (..., height, width) array, without copying."""
        transposed = upright.swapaxes(-2, -1) if self.is_transposed else upright
        return np.flip(transposed, self.flipped_axes)

    def to_upright[T: NDArray[Any]](self, stored: T) -> T:
        """The inverse of `to_stored`."""
        flipped = np.flip(stored, self.flipped_axes)
        return flipped.swapaxes(-2, -1) if self.is_transposed else flipped

    def get_upright_size(self, stored_hw: SizeHW) -> SizeHW:
        """Return the size of the upright image."""
        return stored_hw[::-1] if self.is_transposed else stored_hw

    def to_stored_boxes(self, detections: Detections, stored_hw: SizeHW) -> Detections:
        """Transform boxes from pixels of the upright image to pixels of the stored one, of size `stored_hw`."""
        x0, y0, x1, y1 = detections.xyxy.T
        height, width = stored_hw
        if self.is_transposed:
            x0, y0, x1, y1 = y0, x0, y1, x1
        if self.flips_y:
            y0, y1 = height - y1, height - y0
        if self.flips_x:
            x0, x1 = width - x1, width - x0
        return detections.with_boxes(np.stack([x0, y0, x1, y1], axis=1))


@dataclass(frozen=True)
class OrientationCandidate:
    """An orientation that a pane may have, and its log odds against `Orientation.UPRIGHT`, from the pixels alone."""

    orientation: Orientation
    log_odds: float
