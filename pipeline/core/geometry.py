"""Array types and integer pixel windows. The origin is the top left corner of the top left pixel."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type GrayImage = np.ndarray[tuple[int, int], np.dtype[np.uint8]]
"""An 8-bit grayscale image of shape (height, width)."""
type SizeHW = tuple[int, int]
"""Height and width, in pixels."""
type Window = tuple[int, int, int, int]
"""A pixel rectangle (x0, y0, x1, y1) that excludes x1 and y1."""


def crop_image(image: GrayImage, window: Window) -> GrayImage:
    """Return the part of `image` inside `window`, without copying."""
    x0, y0, x1, y1 = window
    return image[y0:y1, x0:x1]


def get_window_size(window: Window) -> SizeHW:
    """Return the (height, width) of `window`."""
    x0, y0, x1, y1 = window
    return y1 - y0, x1 - x0


def scale_window(window: Window, scale_xy: tuple[float, float]) -> Window:
    """Map `window` to an image that is resized by `scale_xy`. Edges are rounded to the nearest pixel."""
    x0, y0, x1, y1 = window
    scale_x, scale_y = scale_xy
    return round(x0 * scale_x), round(y0 * scale_y), round(x1 * scale_x), round(y1 * scale_y)


def compute_containment_mask(points_xy: FloatArray, box_xyxy: ArrayLike) -> BoolArray:
    """Test which points lie in a box, whose right and bottom edges are excluded.

    Args:
        points_xy: Shape (N, 2).
        box_xyxy: Shape (4,), in the same unit as the points.

    Returns:
        Shape (N,).
    """
    corners = np.asarray(box_xyxy)
    is_inside_per_axis = (points_xy >= corners[:2]) & (points_xy < corners[2:])
    return np.asarray(is_inside_per_axis.all(axis=1))
