"""Tell a plane that a clip shows from a few misclassified frames.

A sweep gives the classifier many chances of an error, and no detector checks a plane that is recognized only.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from pipeline.core.planes import STANDARD_PLANES
from pipeline.core.records import FrameResult, PlaneRecognition

# With this probability, one frame confirms its plane.
_MIN_SINGLE_FRAME_SCORE = 0.9
# Not 2, since a video may repeat each frame of the scanner.
_MIN_CONSECUTIVE_FRAMES = 3


def find_confirmed_planes(
    recognitions_by_index: Mapping[int, Sequence[PlaneRecognition]], frame_indices: Iterable[int], frame_count: int
) -> set[str]:
    """Return the planes that have a high score in any frame, or that consecutive frames show.

    Args:
        recognitions_by_index: The plane of each pane, by frame index. A frame without a scan has no key.
        frame_indices: The frames that were read, ascending. Each also represents the near-duplicates that follow it.
        frame_count: The clip's length. If it is shorter than the required sequence, all frames must agree.
    """
    min_run_length = min(_MIN_CONSECUTIVE_FRAMES, frame_count)
    confirmed_planes = set()
    run_lengths: dict[str, int] = {}
    for index, next_index in pairwise([*frame_indices, frame_count]):
        recognitions = recognitions_by_index.get(index, ())
        planes = {recognition.plane for recognition in recognitions}
        run_lengths = {plane: run_lengths.get(plane, 0) + next_index - index for plane in planes}
        for recognition in recognitions:
            if recognition.score >= _MIN_SINGLE_FRAME_SCORE or run_lengths[recognition.plane] >= min_run_length:
                confirmed_planes.add(recognition.plane)
    return confirmed_planes


def mark_unconfirmed_planes(
    results: Iterable[FrameResult], confirmed_planes: Collection[str], graded_planes: Collection[str]
) -> list[FrameResult]:
    """Set `FrameResult.unconfirmed_planes`. A graded plane has its verdict instead."""
    unconfirmed_planes = set(STANDARD_PLANES).difference(confirmed_planes, graded_planes)
    marked_results = []
    for result in results:
        planes = unconfirmed_planes.intersection(recognition.plane for recognition in result.pane_recognitions)
        marked_results.append(replace(result, unconfirmed_planes=tuple(sorted(planes))))
    return marked_results
