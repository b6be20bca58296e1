"""The benchmarks' measurement tools."""

import pytest

from benchmarks.common.box_comparison import compare_boxes
from benchmarks.common.processes import Command, measure_commands
from pipeline.core.detections import Detections

BOX_XYXY = (0, 0, 20, 20)


def test_box_comparison_matches_by_class_and_ignores_low_confidence_boxes():
    reference = Detections.from_arrays([BOX_XYXY] * 3, [0.9, 0.9, 0.1], [0, 1, 2])
    actual = Detections.from_arrays([(0, 1, 20, 22), (50, 50, 70, 70), BOX_XYXY], [0.8] * 3, [0, 1, 2])
    comparison = compare_boxes([reference, reference], [actual, Detections.empty()])
    assert comparison.format_cells() == ["1 of 4", "2.000", "2.000"]


def test_box_comparison_without_boxes():
    assert compare_boxes([Detections.empty()], [Detections.empty()]).format_cells() == ["0 of 0", "-", "-"]


def test_measurement_checks_exit_status():
    arguments = ["jobs.demo", "--unknown-flag"]
    assert measure_commands(Command(arguments, expected_exit_status=2)).duration_s > 0
    with pytest.raises(RuntimeError, match=r"status 2:\n.*unrecognized arguments"):
        measure_commands(Command(arguments))
