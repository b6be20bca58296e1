"""Box annotations, independent of the file format."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from pipeline.core.class_names import normalize_class_name
from pipeline.core.detections import Detections
from pipeline.core.errors import DataError
from pipeline.core.geometry import FloatArray, SizeHW

_MAX_LISTED_ERRORS = 20
_UNMAPPED_LABEL = -1

type Subset = Literal["train", "val", "test"]
type BoxXYXY = tuple[float, float, float, float]
type BoxRow = Sequence[float]
"""x0, y0, x1, y1 and the label."""
type Outlines = tuple[FloatArray | None, ...]
"""For each box, None or the (N, 2) vertices of its object, as fractions of the box's width and height."""


@dataclass(frozen=True)
class ImageAnnotation:
    """The ground truth of one image or frame.

    Attributes:
        name: The image's path, with forward slashes. In YOLO and VOC annotations it has no suffix.
        size_hw: The image size that the annotation states, if any.
        boxes: The objects, each with a score of 1.
        crowd_boxes: Regions marked `iscrowd` or `difficult`. They count as neither objects nor background.
        frame_index: The frame, if the file is a clip.
        is_normalized: Whether `boxes` are fractions of the image's width and height, instead of pixels.
        image_path: The image file, if reading the labels has already found it.
        outlines: The polygons of `boxes`. Empty if the format has none.
    """

    name: str
    size_hw: SizeHW | None
    boxes: Detections
    crowd_boxes: Detections = field(default_factory=Detections.empty)
    frame_index: int = 0
    is_normalized: bool = False
    image_path: Path | None = None
    outlines: Outlines = ()

    def describe_size_mismatch(self, actual_hw: SizeHW) -> str | None:
        """Return an error message if the annotation states a size other than `actual_hw`."""
        if self.size_hw is None or self.size_hw == actual_hw:
            return None
        stated_height, stated_width = self.size_hw
        actual_height, actual_width = actual_hw
        return f"labeled as {stated_width}x{stated_height}, but the image is {actual_width}x{actual_height}"

    def to_pixel_coordinates(self, size_hw: SizeHW) -> Self:
        """Return the annotation with its boxes in pixels of an image of `size_hw`."""
        boxes = self.boxes
        if self.is_normalized:
            height, width = size_hw
            boxes = boxes.with_boxes(boxes.xyxy * (width, height, width, height))
        return replace(self, size_hw=size_hw, boxes=boxes, is_normalized=False)


@dataclass(frozen=True)
class AnnotationSet:
    """The ground truth of a dataset.

    Attributes:
        path: The COCO file, or the directory of a YOLO or VOC dataset. Images are searched for relative to it.
        class_names: The names that the boxes' labels index.
        images: One annotation for each image, including background images without boxes.
        clipped_box_count: The number of boxes that extended past their image and were clipped.
        subset: The subset that `images` are, if the dataset declares subsets.
    """

    path: Path
    class_names: tuple[str, ...]
    images: tuple[ImageAnnotation, ...]
    clipped_box_count: int = 0
    subset: Subset | None = None

    def find_unknown_classes(self, class_names: Sequence[str]) -> list[str]:
        """Return the sorted names of the classes that have boxes and match none of `class_names`."""
        known_keys = {normalize_class_name(name) for name in class_names}
        used_names = {self.class_names[label] for image in self.images for label in image.boxes.labels}
        return sorted(name for name in used_names if normalize_class_name(name) not in known_keys)

    def remap_classes(self, class_names: Sequence[str]) -> Self:
        """Relabel the boxes to index `class_names`, ignoring case and spacing. Boxes of other classes are dropped."""
        label_by_key = {normalize_class_name(name): label for label, name in enumerate(class_names)}
        new_labels = [label_by_key.get(normalize_class_name(name), _UNMAPPED_LABEL) for name in self.class_names]
        label_map = np.array(new_labels, np.int64)

        def remap_boxes(boxes: Detections) -> Detections:
            relabeled = replace(boxes, labels=label_map[boxes.labels])
            return relabeled[relabeled.labels != _UNMAPPED_LABEL]

        def remap_image(image: ImageAnnotation) -> ImageAnnotation:
            outlines = tuple(compress(image.outlines, label_map[image.boxes.labels] != _UNMAPPED_LABEL))
            return replace(
                image, boxes=remap_boxes(image.boxes), crowd_boxes=remap_boxes(image.crowd_boxes), outlines=outlines
            )

        return replace(self, class_names=tuple(class_names), images=tuple(map(remap_image, self.images)))


class InvalidAnnotationsError(DataError):
    """Reports all errors in a set of annotations at once, so that they can be fixed in one pass.

    Args:
        path: The annotation file or directory.
        errors: One line for each error. The first 20 become the `details`.
    """

    def __init__(self, path: Path, errors: Sequence[str]) -> None:
        noun = "error" if len(errors) == 1 else "errors"
        summary = f"{len(errors):,} {noun} in the labels"
        details = list(errors[:_MAX_LISTED_ERRORS])
        omitted_count = len(errors) - len(details)
        if omitted_count:
            details.append(f"and {omitted_count:,} more")
        super().__init__(f"{path}: {summary}", public_message=summary, details=details)
        self._init_arguments = (path, errors)

    def __reduce__(self) -> tuple[Any, ...]:
        # Actors return errors by pickling them, and the default would call `__init__` with the message alone.
        return type(self), self._init_arguments, self.__dict__


def clean_class_name(name: str) -> str:
    """Strip a name, and replace no-break spaces and other whitespace with single spaces."""
    return " ".join(name.split())


def is_valid_class_name(name: str) -> bool:
    """Test that a name is not blank, and has no control characters besides whitespace."""
    cleaned_name = clean_class_name(name)
    return bool(cleaned_name) and all(unicodedata.category(character) != "Cc" for character in cleaned_name)


def build_ground_truth(rows: Sequence[BoxRow]) -> Detections:
    """Convert rows to `Detections` with a score of 1."""
    table = np.reshape(rows, (-1, 5))
    return Detections.from_arrays(table[:, :4], np.ones(len(table)), table[:, 4])


def compute_polygon_bounds(coordinates: Sequence[float]) -> BoxXYXY:
    """Return the box that encloses the vertices x0, y0, x1, y1 and so on."""
    x_values = coordinates[::2]
    y_values = coordinates[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def enclose_rotated_box(box_xyxy: BoxXYXY, degrees: float) -> BoxXYXY:
    """Return the box that encloses `box_xyxy` after a rotation about its center."""
    if not degrees:
        return box_xyxy
    x0, y0, x1, y1 = box_xyxy
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    half_width = (cosine * (x1 - x0) + sine * (y1 - y0)) / 2
    half_height = (sine * (x1 - x0) + cosine * (y1 - y0)) / 2
    center_x = (x0 + x1) / 2
    center_y = (y0 + y1) / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height
