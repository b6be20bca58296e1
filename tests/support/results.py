"""Read and compare stored results, as a user's own code would."""

from operator import itemgetter

import pyarrow.dataset
import pytest


def read_rows(results_directory, dataset):
    return pyarrow.dataset.dataset(results_directory / dataset).to_table().to_pylist()


def assert_same_detections(actual_directory, expected_directory, ignored_columns=()):
    """Assert that both hold the same frames, each once, with boxes within half a pixel."""

    def read_frame_keys(directory):
        return sorted(map(itemgetter("source", "frame", "status"), read_rows(directory, "images")))

    def read_sorted_boxes(directory):
        table = pyarrow.dataset.dataset(directory / "detections").to_table()
        # Results of format version 1 lack the later columns.
        table = table.select([name for name in table.column_names if name not in ignored_columns])
        return sorted(table.to_pylist(), key=itemgetter("source", "frame", "structure", "x0"))

    assert read_frame_keys(actual_directory) == read_frame_keys(expected_directory)
    expected_boxes = read_sorted_boxes(expected_directory)
    assert expected_boxes
    assert read_sorted_boxes(actual_directory) == [pytest.approx(row, abs=0.5) for row in expected_boxes]
