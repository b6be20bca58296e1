"""Measure how far two runs' detections on the same images differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.detections import Detections, box_iou
from pipeline.core.geometry import FloatArray

# Low-confidence boxes appear and disappear with rounding, and affect no verdict.
_MIN_SCORE = 0.3
_MIN_IOU = 0.5

BOX_COMPARISON_HEADER = ["boxes matched", "median error px", "max error px"]


@dataclass(frozen=True)
class BoxComparison:
    """Agreement with the reference boxes that score at least 0.3.

    Attributes:
        reference_count: The number of those boxes.
        errors_px: For each that has a match, the largest absolute difference of its four coordinates.
    """

    reference_count: int
    errors_px: FloatArray

    def format_cells(self) -> list[str]:
        """Return the table cells for `BOX_COMPARISON_HEADER`."""
        matched = f"{len(self.errors_px)} of {self.reference_count}"
        if not len(self.errors_px):
            return [matched, "-", "-"]
        return [matched, f"{np.median(self.errors_px):.3f}", f"{self.errors_px.max():.3f}"]


def compare_boxes(reference: Sequence[Detections], actual: Sequence[Detections]) -> BoxComparison:
    """Match each reference box to the same image's box of the same class with the highest IoU, if at least 0.5."""
    reference_count = 0
    errors_px: list[float] = []
    for reference_boxes, actual_boxes in zip(reference, actual, strict=True):
        expected = reference_boxes[reference_boxes.scores >= _MIN_SCORE]
        reference_count += len(expected)
        if not len(expected) or not len(actual_boxes):
            continue
        is_same_class = expected.labels[:, None] == actual_boxes.labels
        ious = box_iou(expected.xyxy, actual_boxes.xyxy) * is_same_class
        is_matched = ious.max(axis=1) >= _MIN_IOU
        differences_px = np.abs(expected.xyxy - actual_boxes.xyxy[ious.argmax(axis=1)])
        errors_px.extend(differences_px[is_matched].max(axis=1).tolist())
    return BoxComparison(reference_count, np.array(errors_px))
