"""The arithmetic of the cross-scanner benchmark's tables."""

from pathlib import Path

import pytest

from benchmarks.cross_scanner.results import MethodResult, TransferResults, build_summary_table, merge_results
from pipeline.core.detections import Detections
from pipeline.data.annotations.types import AnnotationSet, ImageAnnotation

IMAGE_COUNT = 100
GROUND_TRUTH = Detections.from_arrays([(0, 0, 10, 10)], [1], [0])
ANNOTATIONS = AnnotationSet(
    Path(), ("LV",), tuple(ImageAnnotation(str(index), None, GROUND_TRUTH) for index in range(IMAGE_COUNT))
)


def make_result(detected_count):
    detections = [GROUND_TRUTH] * detected_count + [Detections.empty()] * (IMAGE_COUNT - detected_count)
    return MethodResult(detections, ms_per_image=1)


def make_transfer_results(unadapted_count, aats_counts, oracle_count):
    results_by_row = {
        "single view": [make_result(unadapted_count)],
        "AATS, single view": [make_result(count) for count in aats_counts],
        "target labels, single view": [make_result(oracle_count)],
    }
    return TransferResults(ANNOTATIONS, results_by_row)


def test_summary_averages_seeds_and_transfers_and_omits_small_gaps():
    results_by_transfer = {
        "large gap": make_transfer_results(20, [70, 90], 100),
        "small gap": make_transfer_results(98, [98], 100),
    }
    cells_by_row = {name: cells for name, *cells in build_summary_table(results_by_transfer)}
    # COCO samples recall at 101 points, so AP is close to the percentage of boxes detected.
    assert [float(cell) for cell in cells_by_row["AATS, single view"][:3]] == pytest.approx([80, 98, 89], abs=0.5)
    assert cells_by_row["gap closed, single view"][:2] == ["74%", "-"]


def test_merge_concatenates_detections_and_averages_costs():
    merged = merge_results([MethodResult([GROUND_TRUTH], 10, 100, 1), MethodResult([GROUND_TRUTH] * 2, 20, 300, 0)])
    assert len(merged.detections) == 3
    assert (merged.ms_per_image, merged.adaptation_s, merged.acceptance_rate) == (15, 200, 0.5)
