"""Parse the rows of a YOLO label file: boxes, poses, oriented boxes and polygons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.data.annotations.files import read_annotation_text
from pipeline.data.annotations.types import BoxRow, BoxXYXY, compute_polygon_bounds

# Rounding can move a normalized coordinate this far past 1. A larger value is an error.
_MAX_COORDINATE = 1.05
# The corners of an oriented box at the image border lie well outside it.
_MAX_VERTEX_COORDINATE = 2
# A box that overshoots by less than this is clipped without being counted.
_CLIP_COUNT_TOLERANCE = 1e-4
_BOX_VALUE_COUNT = 4
_MIN_POLYGON_COORDINATES = 6
_VALUES_PER_KEYPOINT = 3
_VISIBILITY_FLAGS = {0, 1, 2}


@dataclass
class ParsedLabelFile:
    """The normalized boxes of one file, and an error message for each invalid line."""

    rows: list[BoxRow] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    clipped_box_count: int = 0


def parse_label_file(path: Path, class_count: int, keypoint_value_count: int) -> ParsedLabelFile:
    """Parse every line. `keypoint_value_count` is the product of the dataset's `kpt_shape`, or 0 if it has none."""
    parsed = ParsedLabelFile()
    for line_number, line in enumerate(read_annotation_text(path).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            label, box_xyxy = _parse_line(line, class_count, keypoint_value_count)
        except ValueError as error:
            parsed.errors.append(f"line {line_number}: {error}")
            continue
        if min(box_xyxy) <= -_CLIP_COUNT_TOLERANCE or max(box_xyxy) >= 1 + _CLIP_COUNT_TOLERANCE:
            parsed.clipped_box_count += 1
        clipped_xyxy = [min(max(coordinate, 0), 1) for coordinate in box_xyxy]
        parsed.rows.append([*clipped_xyxy, label])
    return parsed


def _parse_line(line: str, class_count: int, keypoint_value_count: int) -> tuple[int, BoxXYXY]:
    """Return the label, and the normalized box before clipping."""
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise ValueError("expected numbers with decimal points, separated by spaces") from None
    if len(values) < _BOX_VALUE_COUNT or not all(map(math.isfinite, (label, *values))):
        raise ValueError("expected a class, then center x, center y, width and height")
    if not label.is_integer() or not 0 <= label < class_count:
        raise ValueError(f"the class is {label:g}, but there are {class_count} names, numbered from 0")

    coordinates = _select_coordinates(values, keypoint_value_count)
    is_box = len(coordinates) == _BOX_VALUE_COUNT
    if max(coordinates) > (_MAX_COORDINATE if is_box else _MAX_VERTEX_COORDINATE):
        raise ValueError("the values look like pixels; YOLO coordinates are fractions of the image size, from 0 to 1")
    x0, y0, x1, y1 = _convert_cxcywh_to_xyxy(coordinates) if is_box else compute_polygon_bounds(coordinates)
    if min(x1, 1) <= max(x0, 0) or min(y1, 1) <= max(y0, 0):
        raise ValueError("the box has no area inside the image")
    return int(label), (x0, y0, x1, y1)


def _select_coordinates(values: list[float], keypoint_value_count: int) -> list[float]:
    """Return the four values of a box, or the vertices of a polygon, without keypoints and score."""
    box_values = values[:_BOX_VALUE_COUNT]
    extra_values = values[_BOX_VALUE_COUNT:]
    if len(extra_values) == 1 and not 0 <= extra_values[0] <= 1:
        raise ValueError("the sixth value is not a score from 0 to 1; write an oriented box as its four corners")
    if len(values) < _MIN_POLYGON_COORDINATES:
        return box_values
    if keypoint_value_count:
        if len(extra_values) - keypoint_value_count not in (0, 1):
            raise ValueError(f"kpt_shape needs {keypoint_value_count} values after the box; got {len(extra_values)}")
        return box_values

    is_even = len(values) % 2 == 0
    if len(extra_values) % _VALUES_PER_KEYPOINT == 0:
        if set(extra_values[2::_VALUES_PER_KEYPOINT]) <= _VISIBILITY_FLAGS:
            return box_values
        if not is_even:
            raise ValueError(
                "the row could be a pose, or a polygon with a score; for poses, set kpt_shape in data.yaml"
            )
    return values if is_even else values[:-1]


def _convert_cxcywh_to_xyxy(coordinates: Sequence[float]) -> BoxXYXY:
    center_x, center_y, width, height = coordinates
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
