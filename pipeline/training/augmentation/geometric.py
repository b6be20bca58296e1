"""Random scale, crop, rotation and flip, expressed as a `View`."""

import math
from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray, GrayImage, SizeHW
from pipeline.data.annotations.types import Outlines
from pipeline.inference.views import View, ViewSpec, compute_base_scale
from pipeline.models.manifest import Preprocessing

DEFAULT_MAX_ROTATION_DEGREES = 12

_FLIP_PROBABILITY = 0.5
_ROTATION_PROBABILITY = 0.35
_CROP_AROUND_BOXES_PROBABILITY = 0.85
_MAX_LOG_STRETCH = 0.08
# The fraction of the crop window that may extend past the image border.
_MAX_OVERHANG_FRACTION = 0.08
_MIN_WINDOW_SIDE_PX = 2
_MIN_VISIBLE_AREA_FRACTION = 0.4


def sample_training_view(
    rng: np.random.Generator,
    image_hw: SizeHW,
    boxes: Detections,
    preprocessing: Preprocessing,
    zoom_range: tuple[float, float],
    canvas_hw: SizeHW | None,
    max_rotation_degrees: float = DEFAULT_MAX_ROTATION_DEGREES,
) -> View:
    """Sample the geometry of one training view.

    Args:
        rng: Source of all randomness.
        image_hw: Size of the source image.
        boxes: Targets in image pixels. Most crops are positioned to contain them.
        preprocessing: Defines the base scale.
        zoom_range: Bounds of the log-uniform zoom, relative to the base scale.
        canvas_hw: Size of the view. If None, the view is the full image, only resized and flipped.
        max_rotation_degrees: Bound of the rotation in either direction.
    """
    zoom = math.exp(rng.uniform(*np.log(zoom_range)))
    if canvas_hw is None:
        return ViewSpec(zoom, flip=rng.random() < _FLIP_PROBABILITY).to_view(image_hw, preprocessing)

    scale = zoom * compute_base_scale(image_hw, preprocessing)
    stretch = math.exp(rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH))
    window_wh = np.array(canvas_hw[::-1]) / scale * [stretch, 1 / stretch]
    origin_xy = _sample_window_origin(rng, window_wh, np.array(image_hw[::-1]), boxes)
    x0, y0 = (round(coordinate) for coordinate in origin_xy)
    width, height = (max(_MIN_WINDOW_SIDE_PX, round(side)) for side in window_wh)

    degrees = 0.0
    if rng.random() < _ROTATION_PROBABILITY:
        degrees = rng.uniform(-max_rotation_degrees, max_rotation_degrees)
    flip = rng.random() < _FLIP_PROBABILITY
    return View((x0, y0, x0 + width, y0 + height), canvas_hw, flip=flip, degrees=degrees)


def sample_free_rotation(rng: np.random.Generator, view: View, outlines: Outlines) -> View:
    """Turn `view` by any angle if there are outlines, and otherwise by quarter turns, which keep boxes exact."""
    if any(outline is not None for outline in outlines):
        return replace(view, degrees=rng.uniform(-180, 180))
    return replace(view, degrees=view.degrees + 90 * int(rng.integers(4)))


def render_rotated_view(image: GrayImage, view: View) -> Tensor:
    """Render like `render_view`, but fill the corners of a rotated view from the image around its window."""
    size_wh = np.array(view.size_hw[::-1])
    margin_wh = np.ceil((np.abs(view.rotation_matrix) @ size_wh - size_wh) / 2).clip(0).astype(int)
    window_xyxy = np.array(view.window_xyxy)
    source_margin_wh = margin_wh * (window_xyxy[2:] - window_xyxy[:2]) / size_wh
    source_xyxy = window_xyxy + np.hstack([-source_margin_wh, source_margin_wh])
    # `crop` pads with black but takes integers, and `resize` takes a fractional box inside its input.
    crop_xyxy = np.hstack([np.floor(source_xyxy[:2]), np.ceil(source_xyxy[2:])])
    rendered = Image.fromarray(image).crop(crop_xyxy.tolist())
    source_box = (source_xyxy - np.tile(crop_xyxy[:2], 2)).tolist()
    rendered = rendered.resize((size_wh + 2 * margin_wh).tolist(), Image.Resampling.BILINEAR, source_box)
    if view.flip:
        rendered = ImageOps.mirror(rendered)
    rendered = rendered.rotate(-view.degrees, Image.Resampling.BILINEAR)
    rendered = rendered.crop(np.hstack([margin_wh, margin_wh + size_wh]).tolist())
    return torch.from_numpy(np.asarray(rendered, np.float32))


def project_visible_boxes(view: View, boxes: Detections, outlines: Outlines = ()) -> Detections:
    """Map boxes from image pixels to view pixels, clip them, and drop those that lie mostly outside the view.

    A box that has an outline encloses the transformed outline.
    """
    projected = view.to_view(boxes)
    for index, outline in enumerate(outlines):
        if outline is not None:
            points_xy = boxes.xyxy[index, :2] + outline * boxes.sizes_wh[index]
            projected_xy = view.compute_center_offsets(points_xy) + view.center_xy
            projected.xyxy[index] = np.hstack([projected_xy.min(axis=0), projected_xy.max(axis=0)])
    height, width = view.size_hw
    clipped = projected.with_boxes(projected.xyxy.clip(0, (width, height, width, height)))
    is_visible = clipped.sizes_wh.prod(axis=1) > _MIN_VISIBLE_AREA_FRACTION * projected.sizes_wh.prod(axis=1)
    return clipped[is_visible]


def project_crowd_boxes(view: View, crowd_boxes: Detections) -> Detections:
    """Map regions to view pixels. Unlike a structure, a region fills the corners of its box."""
    projected = view.to_view(crowd_boxes)
    scaled_sizes_wh = replace(view, degrees=0).to_view(crowd_boxes).sizes_wh
    half_sizes_wh = scaled_sizes_wh @ np.abs(view.rotation_matrix) / 2
    return projected.with_boxes(np.hstack([projected.centers_xy - half_sizes_wh, projected.centers_xy + half_sizes_wh]))


def _sample_window_origin(
    rng: np.random.Generator, window_wh: FloatArray, image_wh: FloatArray, boxes: Detections
) -> FloatArray:
    """Sample the top-left corner of a crop window, in image pixels."""
    if len(boxes) and rng.random() < _CROP_AROUND_BOXES_PROBABILITY:
        target_min_xy = boxes.xyxy[:, :2].min(axis=0)
        target_max_xy = boxes.xyxy[:, 2:].max(axis=0)
    else:
        target_min_xy = np.zeros(2)
        target_max_xy = image_wh
    # In this range the window contains the target region, or lies inside it if the window is the smaller one.
    origin_xy = target_min_xy + rng.random(2) * (target_max_xy - window_wh - target_min_xy)

    margin_wh = image_wh - window_wh
    overhang_wh = _MAX_OVERHANG_FRACTION * window_wh
    return np.clip(origin_xy, np.minimum(margin_wh, 0) - overhang_wh, np.maximum(margin_wh, 0) + overhang_wh)
