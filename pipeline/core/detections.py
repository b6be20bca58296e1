"""`Detections`, the only container for boxes, and box matching."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core.geometry import BoolArray, FloatArray, SizeHW

MATCH_IOU_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Detections:
    """N scored and labeled boxes. Every method returns a new instance.

    Attributes:
        xyxy: Shape (N, 4), in pixels from the top left corner of the top left pixel.
        scores: Shape (N,), from 0 to 1. Ground truth has a score of 1.
        labels: Shape (N,), zero-based indices into the model's classes.

    Raises:
        ValueError: If the shapes are inconsistent.
    """

    xyxy: FloatArray
    scores: FloatArray
    labels: NDArray[np.int64]

    def __post_init__(self) -> None:
        box_count = len(self.scores)
        shapes = (self.xyxy.shape, self.scores.shape, self.labels.shape)
        if shapes != ((box_count, 4), (box_count,), (box_count,)):
            raise ValueError(f"expected xyxy, scores and labels of shapes (n, 4), (n,) and (n,), got {shapes}")

    @classmethod
    def from_arrays(cls, xyxy: ArrayLike, scores: ArrayLike, labels: ArrayLike) -> Self:
        """Convert lists or arrays of any numeric dtype. An empty `xyxy` may have any shape."""
        boxes = np.asarray(xyxy, np.float64)
        if not boxes.size:
            boxes = np.empty((0, 4))
        return cls(boxes, np.asarray(scores, np.float64), np.asarray(labels, np.int64))

    @classmethod
    def empty(cls) -> Self:
        """Return an instance without boxes."""
        return cls.from_arrays([], [], [])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the boxes of `parts`, in order."""
        if not parts:
            return cls.empty()
        return cls(
            np.concatenate([part.xyxy for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.labels for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: NDArray[Any] | slice) -> Self:
        """Select boxes by boolean mask, index array or slice."""
        return type(self)(self.xyxy[index], self.scores[index], self.labels[index])

    @property
    def centers_xy(self) -> FloatArray:
        """Shape (N, 2)."""
        return (self.xyxy[:, :2] + self.xyxy[:, 2:]) / 2

    @property
    def sizes_wh(self) -> FloatArray:
        """Shape (N, 2)."""
        return self.xyxy[:, 2:] - self.xyxy[:, :2]

    @property
    def valid_mask(self) -> BoolArray:
        """Shape (N,). True for finite boxes with a positive area and score."""
        x0, y0, x1, y1 = self.xyxy.T
        is_finite = np.isfinite(self.xyxy).all(axis=1) & np.isfinite(self.scores)
        return is_finite & (x1 > x0) & (y1 > y0) & (self.scores > 0)

    def with_boxes(self, xyxy: FloatArray) -> Self:
        """Replace the coordinates, and keep scores and labels."""
        return replace(self, xyxy=xyxy)

    def translate(self, x: float, y: float) -> Self:
        """Shift every box by (`x`, `y`) pixels."""
        return self.with_boxes(self.xyxy + np.array([x, y, x, y]))

    def sort_by_score(self) -> Self:
        """Sort by descending score. Ties keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def filter_valid(self) -> Self:
        """Drop the boxes outside `valid_mask`."""
        return self[self.valid_mask]

    def clip_to_image(self, image_hw: SizeHW) -> Self:
        """Clip boxes to an image, and drop those that are invalid or lie outside it."""
        height, width = image_hw
        valid = self.filter_valid()
        clipped_xyxy = valid.xyxy.clip(0, [width, height, width, height])
        return valid.with_boxes(clipped_xyxy).filter_valid()

    def keep_top_per_class(self, max_per_class: Sequence[int]) -> Self:
        """Keep the `max_per_class[label]` highest scores of each class, sorted by descending score."""
        ranked = self.sort_by_score()
        is_same_class = ranked.labels[:, None] == ranked.labels
        rank_in_class = np.tril(is_same_class).sum(axis=1)
        return ranked[rank_in_class <= np.asarray(max_per_class)[ranked.labels]]


def box_iou(first_xyxy: FloatArray, second_xyxy: FloatArray) -> FloatArray:
    """Compute pairwise intersection over union, like `torchvision.ops.box_iou`.

    Args:
        first_xyxy: Shape (N, 4). Every box must have a positive area.
        second_xyxy: Shape (M, 4). Every box must have a positive area.

    Returns:
        Shape (N, M).
    """
    first = first_xyxy[:, None]
    second = second_xyxy[None]
    intersection_wh = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection = intersection_wh.clip(0).prod(axis=-1)
    first_area = (first[..., 2:] - first[..., :2]).prod(axis=-1)
    second_area = (second[..., 2:] - second[..., :2]).prod(axis=-1)
    return intersection / (first_area + second_area - intersection)


def compute_match_mask(detections: Detections, references: Detections) -> BoolArray:
    """Test which of `detections` overlap a reference of the same class by at least `MATCH_IOU_THRESHOLD`.

    Returns:
        Shape (len(detections),).
    """
    overlaps = box_iou(detections.xyxy, references.xyxy) >= MATCH_IOU_THRESHOLD
    is_same_class = detections.labels[:, None] == references.labels
    return np.asarray((overlaps & is_same_class).any(axis=1))
