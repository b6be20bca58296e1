"""De-identify pixel data. Any frame can have a burned-in patient name, whatever its DICOM tags state."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import ConvexHull

from pipeline.core.geometry import BoolArray, GrayImage, Window, crop_image, scale_window
from pipeline.data.decoders.pixel_aspect import resample_to_square_pixels
from pipeline.data.panes import locate_panes
from pipeline.data.speckle import compute_block_grid
from pipeline.data.text_segmentation import compute_text_mask
from pipeline.data.tissue import compute_tissue_mask

MASKING_VERSION = 2
"""Increases when masking hides more. An image that an earlier version masked must not be reused."""

# A banner can overlay the tissue itself, so this fraction of the frame's height is always masked at the top.
_BANNER_HEIGHT_FRACTION = 0.1
# Text that the hull cuts is recognized with its surroundings.
_TEXT_CONTEXT_PX = 24
_CELL_CORNER_OFFSETS_YX = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def mask_non_tissue(image: GrayImage, panes: Sequence[Window]) -> GrayImage:
    """Return a copy of `image` that is black on text and outside the convex hull of each pane's tissue.

    The hull keeps the anechoic fluid that the tissue encloses. A frame without a scan becomes all black.

    Args:
        image: The whole frame.
        panes: The stored panes. They are searched again, since an earlier version may have stored a whole screenshot.
    """
    masked_image = np.zeros_like(image)
    for pane in locate_panes(image, panes):
        pane_image = crop_image(image, pane)
        crop_image(masked_image, pane)[:] = pane_image * _compute_keep_mask(pane_image)
    masked_image[: math.ceil(_BANNER_HEIGHT_FRACTION * len(image))] = 0
    return masked_image


def mask_stored_frame(image: GrayImage, panes: Sequence[Window], pixel_aspect_ratio: float | None) -> GrayImage:
    """Apply `mask_non_tissue` to a frame whose pixels may not be square. Text is detected in the undistorted frame."""
    if pixel_aspect_ratio is None:
        return mask_non_tissue(image, panes)
    square_image = resample_to_square_pixels(0, image, (), pixel_aspect_ratio).image
    height, width = image.shape
    scale_xy = (square_image.shape[1] / width, square_image.shape[0] / height)
    masked_image = mask_non_tissue(square_image, [scale_window(pane, scale_xy) for pane in panes])
    keep_mask = Image.fromarray(masked_image > 0).resize((width, height), Image.Resampling.NEAREST)
    return image * np.asarray(keep_mask)


def _compute_keep_mask(pane_image: GrayImage) -> BoolArray:
    """Return the pixels of the tissue's hull that are not text."""
    keep_mask = _compute_hull_mask(pane_image)
    rows, columns = (np.flatnonzero(keep_mask.any(axis=axis)) for axis in (1, 0))
    if len(rows):
        search_area = np.s_[
            max(0, rows[0] - _TEXT_CONTEXT_PX) : rows[-1] + _TEXT_CONTEXT_PX,
            max(0, columns[0] - _TEXT_CONTEXT_PX) : columns[-1] + _TEXT_CONTEXT_PX,
        ]
        keep_mask[search_area] &= ~compute_text_mask(pane_image[search_area])
    return keep_mask


def _compute_hull_mask(pane_image: GrayImage) -> BoolArray:
    """Return the pixels within the convex hull of the pane's tissue cells."""
    height, width = pane_image.shape
    hull_mask = Image.new("1", (width, height))
    tissue_mask = compute_tissue_mask(pane_image, compute_block_grid(pane_image))
    if tissue_mask.any():
        corners_yx = (np.argwhere(tissue_mask)[:, None] + _CELL_CORNER_OFFSETS_YX).reshape(-1, 2)
        hull_yx = corners_yx[ConvexHull(corners_yx).vertices] * (height, width) / tissue_mask.shape
        ImageDraw.Draw(hull_mask).polygon(hull_yx[:, ::-1].ravel().tolist(), fill=1)
    return np.array(hull_mask)
