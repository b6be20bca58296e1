"""T³A on the caller's own boxes or detector."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.api.boxes import Boxes, validate_image
from pipeline.api.torchvision_adapter import TorchvisionAdapter, is_torchvision_detector
from pipeline.core.detections import Detections
from pipeline.inference.fusion.t3a import DEFAULT_SETTINGS, T3ASettings, fuse_t3a
from pipeline.inference.views import View, build_views
from pipeline.models.manifest import MAX_LONG_SIDE_PX, MAX_SHORT_SIDE_PX, MIN_SHORT_SIDE_PX, Preprocessing

# T³A's tolerances are in pixels, so coordinates in any unit are rescaled to an image of this size.
_NOMINAL_SIDE_PX = 1000


def fuse_boxes(per_view: Sequence[Sequence[Any]], settings: T3ASettings = DEFAULT_SETTINGS) -> Boxes:
    """Fuse the detections of several views with T³A.

    Args:
        per_view: Each view's `(xyxy, scores, labels)`, as lists, arrays or tensors. All boxes are in one
            coordinate system, of any unit. Boxes that are not finite or have no area are dropped.
        settings: The parameters of T³A.

    Raises:
        ValueError: If the shapes do not match, or a score is outside 0 to 1.
    """
    detections, label_values = _parse_detections(per_view)
    max_coordinate = np.abs(Detections.concatenate(detections).xyxy).max(initial=0)
    scale = _NOMINAL_SIDE_PX / (max_coordinate or 1)
    fused = fuse_t3a([boxes.with_boxes(boxes.xyxy * scale) for boxes in detections], settings=settings)
    return Boxes(fused.xyxy / scale, fused.scores, label_values[fused.labels])


def with_t3a(
    detect: Callable[[Any], Sequence[Any]],
    short_side: int | None = None,
    settings: T3ASettings = DEFAULT_SETTINGS,
) -> Callable[[Any], Any]:
    """Wrap a detector so that it runs on the T³A paper's 16 views and fuses their boxes.

    Args:
        detect: Takes one view, and returns `(xyxy, scores, labels)` in that view's pixels. Or a detection model
            of torchvision, as it is.
        short_side: The short side at which the detector was trained, in pixels. Defaults to a torchvision
            model's `min_size`, or else to each image's own.
        settings: The parameters of T³A.

    Returns:
        A function from a uint8 image, of shape (height, width) or (height, width, 3), to `Boxes` in its pixels. A
        list of images gives a list.
    """
    if is_torchvision_detector(detect):
        adapter = TorchvisionAdapter(detect)
        return with_t3a(adapter.detect_view, short_side or adapter.short_side_px, settings)

    def detect_fused(image: np.ndarray) -> Boxes:
        image = validate_image(image)
        image_hw = (image.shape[0], image.shape[1])
        short_side_px = short_side or int(np.clip(min(image_hw), MIN_SHORT_SIDE_PX, MAX_SHORT_SIDE_PX))
        preprocessing = Preprocessing(short_side_px=short_side_px, max_long_side_px=MAX_LONG_SIDE_PX)
        views = build_views("paper", image_hw, preprocessing)

        view_detections, label_values = _parse_detections([detect(_render_array(image, view)) for view in views])
        image_detections = [
            view.to_frame(boxes).clip_to_image(image_hw) for view, boxes in zip(views, view_detections, strict=True)
        ]
        fused = fuse_t3a(image_detections, views, settings)
        return Boxes(fused.xyxy, fused.scores, label_values[fused.labels])

    def detect_images(images: np.ndarray | Sequence[np.ndarray]) -> Boxes | list[Boxes]:
        return list(map(detect_fused, images)) if isinstance(images, Sequence) else detect_fused(images)

    return detect_images


def _render_array(image: np.ndarray, view: View) -> np.ndarray:
    """Apply `view` to each channel of a uint8 image."""
    # Imported here to keep `import pipeline.api` free of torch.
    import torch

    from pipeline.inference.transforms import render_view

    channels = np.atleast_3d(image).transpose(2, 0, 1).copy()
    rendered = torch.stack([render_view(torch.tensor(channel), view) for channel in channels], dim=2)
    return rendered.round().byte().numpy().reshape(*view.size_hw, *image.shape[2:])


def _parse_detections(per_view: Sequence[Sequence[Any]]) -> tuple[list[Detections], np.ndarray]:
    """Return each view's valid boxes, and the sorted distinct label values, which their labels index."""
    view_arrays = [[_convert_to_array(values) for values in output] for output in per_view]
    if any(len(arrays) != len(Boxes._fields) for arrays in view_arrays):
        raise ValueError("expected (xyxy, scores, labels) for each view")
    # An empty list is a float array, which would change the labels' dtype.
    label_arrays = [labels for _, _, labels in view_arrays if labels.size]
    label_values = np.unique(np.concatenate(label_arrays)) if label_arrays else np.empty(0, int)

    detections = []
    for xyxy, scores, labels in view_arrays:
        boxes = Detections.from_arrays(xyxy, scores, np.zeros(labels.shape))
        invalid_scores = boxes.scores[(boxes.scores < 0) | (boxes.scores > 1)]
        if len(invalid_scores):
            raise ValueError(f"scores must be from 0 to 1, got {invalid_scores[0]}")
        label_indices = np.searchsorted(label_values, labels.astype(label_values.dtype))
        detections.append(replace(boxes, labels=label_indices).filter_valid())
    return detections, label_values


def _convert_to_array(values: Any) -> np.ndarray:
    # np.asarray rejects a tensor that is on a GPU or requires a gradient.
    is_tensor = hasattr(values, "detach")
    return np.asarray(values.tolist() if is_tensor else values)
