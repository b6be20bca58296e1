"""Resample frames with non-square pixels. The detectors are trained on undistorted anatomy."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.core.geometry import GrayImage, SizeHW
from pipeline.core.records import UltrasoundRegion
from pipeline.data.decoders.limits import check_frame_size

# A smaller distortion does not affect detection, and is often a rounding error in the header.
_MIN_DISTORTION = 1.02
# No display has such pixels, so the header is wrong.
_MAX_DISTORTION = 8


class SquarePixelFrame(NamedTuple):
    """A frame as the detector must see it.

    Attributes:
        frame_index: Zero-based position in its file.
        image: The frame, with square pixels.
        regions: The DICOM ultrasound regions, in pixels of `image`.
        stored_size_hw: The size before resampling. Labels and stored boxes are in pixels of this size.
    """

    frame_index: int
    image: GrayImage
    regions: tuple[UltrasoundRegion, ...]
    stored_size_hw: SizeHW


def select_pixel_aspect_ratio(pixel_sizes_hw: Iterable[Sequence[Any]]) -> float | None:
    """Return the first ratio of a header's (height, width) pairs that is well-formed, plausible and not about 1."""
    for pixel_height, pixel_width in pixel_sizes_hw:
        try:
            ratio = float(pixel_height) / float(pixel_width)
            distortion = max(ratio, 1 / ratio)
        except (TypeError, ValueError, ZeroDivisionError):
            continue
        if _MIN_DISTORTION < distortion <= _MAX_DISTORTION:
            return ratio
    return None


def resample_to_square_pixels(
    frame_index: int, image: GrayImage, regions: tuple[UltrasoundRegion, ...], pixel_aspect_ratio: float | None
) -> SquarePixelFrame:
    """Upsample the coarser axis, so that no detail is lost. `pixel_aspect_ratio` is height over width, or None.

    Raises:
        InputError: If the resampled frame would exceed the size limit.
    """
    if pixel_aspect_ratio is None:
        return SquarePixelFrame(frame_index, image, regions, image.shape)
    stored_height, stored_width = image.shape
    height = round(stored_height * max(1, pixel_aspect_ratio))
    width = round(stored_width * max(1, 1 / pixel_aspect_ratio))
    check_frame_size(height, width)
    resampled = np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))
    scale_xy = (width / stored_width, height / stored_height)
    return SquarePixelFrame(frame_index, resampled, tuple(region.scale(scale_xy) for region in regions), image.shape)
