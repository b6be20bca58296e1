"""TTA views: invertible geometric transforms of an image, and the fixed sets of them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.detections import Detections
from pipeline.core.geometry import BoolArray, FloatArray, SizeHW, Window, get_window_size
from pipeline.core.orientation import Orientation
from pipeline.models.manifest import Preprocessing

MAX_ROTATION_DEGREES = 30
# Inverting a rotation shrinks each side of a box to no less than this fraction of its length.
_MIN_SIDE_FRACTION = 0.2
# Larger views saturate the CPU cores alone, and batching them only causes cache misses.
_MAX_CPU_BATCHED_VIEW_PIXELS = 500_000


@dataclass(frozen=True)
class View:
    """One test-time augmentation: crop, resize, flip, rotate, then add noise.

    Attributes:
        window_xyxy: The crop, in integer image pixels. Any part outside the image is black.
        size_hw: The size to which the crop is resized.
        flip: Whether to flip horizontally. Labels are unchanged: they name anatomy, not a side of the image.
        degrees: Clockwise rotation about the view's center.
        noise: Standard deviation of Gaussian noise, in gray levels.
        test_time_norm: Whether the backbone's batch norms take their statistics from this view.
        orientation: How the image is stored. It is made upright first, so the window and all boxes are in pixels of
            the upright image.
    """

    window_xyxy: Window
    size_hw: SizeHW
    flip: bool = False
    degrees: float = 0.0
    noise: float = 0.0
    test_time_norm: bool = False
    orientation: Orientation = Orientation.UPRIGHT

    def __post_init__(self) -> None:
        if min(*get_window_size(self.window_xyxy), *self.size_hw) < 1:
            raise ValueError(
                f"window_xyxy={self.window_xyxy} and size_hw={self.size_hw} must span at least 1 px on each axis"
            )

    def to_view(self, detections: Detections) -> Detections:
        """Transform boxes from image pixels to view pixels.

        A box is treated as its inscribed ellipse. The bounding box of its four rotated corners would instead
        grow with every rotation, and double the height of a thin structure.
        """
        squared_sizes_wh = (detections.sizes_wh * self._scale_xy) ** 2
        sizes_wh = np.sqrt(squared_sizes_wh @ self.rotation_matrix**2)
        centers_xy = self.compute_center_offsets(detections.centers_xy) + self.center_xy
        return _replace_boxes(detections, centers_xy, sizes_wh)

    def to_frame(self, detections: Detections) -> Detections:
        """Transform boxes from view pixels back to image pixels. The inverse of `to_view`."""
        if abs(math.remainder(self.degrees, 90)) > MAX_ROTATION_DEGREES:
            raise ValueError(
                f"degrees={self.degrees}: axis-aligned boxes cannot be recovered beyond {MAX_ROTATION_DEGREES} degrees"
                " from a quarter turn"
            )
        rotation_matrix = self.rotation_matrix
        squared_sizes_wh = detections.sizes_wh**2
        unrotated_squares_wh = squared_sizes_wh @ np.linalg.inv(rotation_matrix**2)
        # Rounded, the matrix swaps the sides for a quarter turn.
        min_squares_wh = squared_sizes_wh @ (rotation_matrix**2).round() * _MIN_SIDE_FRACTION**2
        sizes_wh = np.sqrt(np.maximum(unrotated_squares_wh, min_squares_wh)) / self._scale_xy

        offsets_xy = (detections.centers_xy - self.center_xy) @ rotation_matrix * self._flip_signs_xy
        centers_xy = (offsets_xy + self.center_xy) / self._scale_xy + self.window_xyxy[:2]
        return _replace_boxes(detections, centers_xy, sizes_wh)

    def compute_center_offsets(self, points_xy: FloatArray) -> FloatArray:
        """Transform (N, 2) image points to offsets from the view's center, in view pixels."""
        offsets_xy = (points_xy - self.window_xyxy[:2]) * self._scale_xy - self.center_xy
        return offsets_xy * self._flip_signs_xy @ self.rotation_matrix.T

    @property
    def center_xy(self) -> FloatArray:
        """The center of the view, in view pixels."""
        return np.array(self.size_hw[::-1]) / 2

    @property
    def rotation_matrix(self) -> FloatArray:
        """The (2, 2) rotation of column vectors, with the y axis pointing down."""
        radians = math.radians(self.degrees)
        cos = math.cos(radians)
        sin = math.sin(radians)
        return np.array([[cos, -sin], [sin, cos]])

    @property
    def _scale_xy(self) -> FloatArray:
        window_height, window_width = get_window_size(self.window_xyxy)
        height, width = self.size_hw
        return np.array([width / window_width, height / window_height])

    @property
    def _flip_signs_xy(self) -> FloatArray:
        return np.array([-1.0 if self.flip else 1.0, 1.0])


@dataclass(frozen=True)
class ViewDetections:
    """The output of TTA on one image: `detections[i]` holds the boxes of `views[i]`, in image pixels."""

    views: list[View]
    detections: list[Detections]

    @property
    def orientation(self) -> Orientation:
        """The orientation that all views of a TTA result share. Boxes are in pixels of the upright image."""
        return self.views[0].orientation if self.views else Orientation.UPRIGHT


@dataclass(frozen=True)
class ViewSpec:
    """A view defined independently of the image size.

    Attributes:
        scale: Relative to the size at which the model was trained.
        flip: As in `View`.
        degrees: As in `View`.
        noise: As in `View`.
        crop_ltrb: The fraction of the image to remove at the left, top, right and bottom.
    """

    scale: float = 1.0
    flip: bool = False
    degrees: float = 0.0
    noise: float = 0.0
    crop_ltrb: tuple[float, float, float, float] = (0, 0, 0, 0)

    def to_view(self, image_hw: SizeHW, preprocessing: Preprocessing) -> View:
        """Build the view for an image of size `image_hw`."""
        height, width = image_hw
        left, top, right, bottom = self.crop_ltrb
        window_xyxy = (int(left * width), int(top * height), width - int(right * width), height - int(bottom * height))
        scale = self.scale * compute_base_scale(image_hw, preprocessing)
        view_height, view_width = (max(1, int(side_px * scale + 0.5)) for side_px in get_window_size(window_xyxy))
        return View(window_xyxy, (view_height, view_width), self.flip, self.degrees, self.noise)


# The T³A paper's short sides, 500 to 1200 px, are for a model trained at 800 px. It names the four
# types of transform, but not their magnitudes or which scale gets which.
_PAPER_AUGMENTED_SPECS = (
    ViewSpec(500 / 800, flip=True),
    ViewSpec(600 / 800, degrees=5),
    ViewSpec(700 / 800, noise=5),
    ViewSpec(800 / 800, flip=True),
    ViewSpec(900 / 800, crop_ltrb=(0.08, 0.08, 0.02, 0.02)),
    ViewSpec(1000 / 800, degrees=-5),
    ViewSpec(1100 / 800, noise=5),
    ViewSpec(1200 / 800, crop_ltrb=(0.02, 0.02, 0.08, 0.08)),
)

PREVIEW_SPEC = ViewSpec(0.8)
"""A cheap first pass. It starts adaptive TTA, and ranks the frames of a clip."""

FIXED_VIEW_SETS: dict[str, tuple[ViewSpec, ...]] = {
    "single": (ViewSpec(),),
    "preview": (PREVIEW_SPEC,),
    "paper": tuple(spec for augmented in _PAPER_AUGMENTED_SPECS for spec in (ViewSpec(augmented.scale), augmented)),
}


def build_views(view_set: str, image_hw: SizeHW, preprocessing: Preprocessing) -> list[View]:
    """Build the views of `FIXED_VIEW_SETS[view_set]` for an image of size `image_hw`."""
    return [spec.to_view(image_hw, preprocessing) for spec in FIXED_VIEW_SETS[view_set]]


def compute_base_scale(image_hw: SizeHW, preprocessing: Preprocessing) -> float:
    """Return the view pixels per image pixel of the model's default resize, which is `ViewSpec(scale=1)`."""
    return min(preprocessing.short_side_px / min(image_hw), preprocessing.max_long_side_px / max(image_hw))


def compute_visibility_mask(views: Sequence[View], points_xy: FloatArray) -> BoolArray:
    """Test which image points each view contains, borders included.

    Args:
        views: V views of one image.
        points_xy: Shape (N, 2), in image pixels.

    Returns:
        A mask of shape (V, N).
    """
    windows_xyxy = np.array([view.window_xyxy for view in views])[:, None]
    is_visible = ((points_xy >= windows_xyxy[..., :2]) & (points_xy <= windows_xyxy[..., 2:])).all(axis=2)
    for index, view in enumerate(views):
        # Only a rotation moves part of the window out of the view.
        if view.degrees:
            is_visible[index] &= (np.abs(view.compute_center_offsets(points_xy)) <= view.center_xy).all(axis=1)
    return is_visible


def group_views_by_shape(views: Sequence[View]) -> list[list[int]]:
    """Group the indices of one image's views into CPU batches, each of one size, norm mode and orientation."""
    batches: dict[tuple[SizeHW, bool, Orientation] | int, list[int]] = defaultdict(list)
    for index, view in enumerate(views):
        is_batchable = math.prod(view.size_hw) <= _MAX_CPU_BATCHED_VIEW_PIXELS
        batch_key = (view.size_hw, view.test_time_norm, view.orientation) if is_batchable else index
        batches[batch_key].append(index)
    return list(batches.values())


def _replace_boxes(detections: Detections, centers_xy: FloatArray, sizes_wh: FloatArray) -> Detections:
    return detections.with_boxes(np.hstack([centers_xy - sizes_wh / 2, centers_xy + sizes_wh / 2]))
