"""How often a rotated or inverted image gets the verdict of its upright twin, and what upright images pay for that.

python -m benchmarks.accuracy.orientation IMAGE_DIRECTORY... [--model M] [--count N]
"""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.command_line import create_parser
from jobs.common.terminal import print_table
from pipeline.core.geometry import GrayImage
from pipeline.core.orientation import Orientation
from pipeline.core.records import FrameResult
from pipeline.data.decoders.dispatch import read_frame
from pipeline.data.orientation.estimator import add_orientation_candidates
from pipeline.data.reader import describe_frame
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_model
from pipeline.screening.dispatch import require_output, screen_frames
from pipeline.screening.interfaces import DecodedFrame
from pipeline.screening.local import LocalScreener

_BASELINE_STRIDE = 5
_ORIENTATIONS = (
    Orientation.ROTATED_90,
    Orientation.ROTATED_180,
    Orientation.ROTATED_270,
    Orientation.INVERTED,
    Orientation.TRANSPOSED,
)


def time_screening(screener: LocalScreener, frame: DecodedFrame) -> tuple[FrameResult, float]:
    """Screen a frame with the orientation candidates that it has. Return the result and the CPU seconds."""
    start_time = time.process_time()
    [result] = screen_frames([frame], screener, "fast", "t3a")
    return require_output(result), time.process_time() - start_time


def measure_upright_images(screener: LocalScreener, images: Sequence[GrayImage]) -> list[str]:
    """Return table cells: the images that get candidates, those whose boxes change, and the added CPU time."""
    previewed_count = 0
    changed_count = 0
    added_duration_s = 0.0
    baseline_durations_s = []
    for index, image in enumerate(images):
        plain_frame = describe_frame(0, image)
        start_time = time.process_time()
        frame = add_orientation_candidates(plain_frame, image)
        added_duration_s += time.process_time() - start_time
        # Without candidates, both runs are the same computation, so a sample of them suffices for the baseline.
        is_sampled = index % _BASELINE_STRIDE == 0
        if not (is_sampled or frame.orientation_candidates):
            continue
        expected, baseline_duration_s = time_screening(screener, DecodedFrame(plain_frame, image))
        if is_sampled:
            baseline_durations_s.append(baseline_duration_s)
        if frame.orientation_candidates:
            actual, duration_s = time_screening(screener, DecodedFrame(frame, image))
            previewed_count += 1
            changed_count += not np.array_equal(actual.detections.xyxy, expected.detections.xyxy)
            added_duration_s += duration_s - baseline_duration_s
    added_fraction = added_duration_s / len(images) / np.mean(baseline_durations_s)
    return [str(len(images)), str(previewed_count), str(changed_count), f"{added_fraction:.1%}"]


def measure_turned_images(screener: LocalScreener, images: Sequence[GrayImage], max_twin_count: int) -> list[str]:
    """Return table cells: the number of standard images that were turned, and two counts for each orientation.

    The counts are of the images that stay standard, and in parentheses of those with their twin's very assessment.
    """
    twin_count = 0
    standard_counts = dict.fromkeys(_ORIENTATIONS, 0)
    identical_counts = dict.fromkeys(_ORIENTATIONS, 0)
    for image in images:
        if twin_count == max_twin_count:
            break
        expected = screener.screen_image(image).require_assessment()
        if expected.verdict != "standard":
            continue
        twin_count += 1
        for orientation in _ORIENTATIONS:
            actual = screener.screen_image(orientation.to_stored(image)).require_assessment()
            standard_counts[orientation] += actual.verdict == "standard"
            identical_counts[orientation] += actual == expected
    count_cells = [f"{standard_counts[key]} ({identical_counts[key]})" for key in _ORIENTATIONS]
    return [str(twin_count), *count_cells]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directories", type=Path, nargs="+", help="upright images")
    parser.add_argument("--model", default="first-trimester")
    parser.add_argument("--count", type=int, default=20, help="standard images to turn, for each directory")
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    screener = LocalScreener.from_model(open_model(options.model))
    labels = [orientation.label for orientation in _ORIENTATIONS]
    table = [["directory", "images", "previewed", "changed", "added time", "standard", *labels]]
    for directory in options.directories:
        images = [read_frame(path)[0] for path in sorted(directory.rglob("*.jpg"))]
        turned_cells = measure_turned_images(screener, images, options.count)
        table.append([directory.name, *measure_upright_images(screener, images), *turned_cells])
    print_table(table)


if __name__ == "__main__":
    main()
