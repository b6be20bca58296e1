"""Select the best frames of a clip at a fraction of the cost of screening every frame.

Runs of near-duplicate frames are dropped, and the others are clustered. A cheap preview pass scores one representative
of each cluster, then more members of the best clusters. The frames with the highest scores are the keyframes.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pipeline.data.decoders.base import Decoder

MAX_SHORT_CLIP_FRAMES = 8
"""A file with at most this many frames is screened in full, without keyframe selection."""

_THUMBNAIL_SIZE_WH = (32, 24)
# In gray levels. Speckle averages out in a thumbnail, and probe motion does not.
_NEAR_DUPLICATE_RMS_DISTANCE = 1.0
_MAX_CLUSTERS = 48
_REFINED_CLUSTER_COUNT = 3
_MAX_PREVIEWS_PER_CLUSTER = 6
_MAX_KEYFRAMES = 8
# The best preview's neighbors are up to this fraction of the clip's distinct frames away.
_NEIGHBOR_DISTANCE_FRACTION = 0.002

type FrameScorer = Callable[[list[int]], dict[int, float]]
"""Maps ascending frame indices to scores by index. Higher is better. A frame without a scan has no score."""


@dataclass(frozen=True)
class DistinctFrames:
    """The frames of a clip that are not near-duplicates of an earlier, adjacent one.

    Attributes:
        indices: Ascending frame indices.
        thumbnails: Their flattened uint8 thumbnails, shape (frames, pixels).
    """

    indices: list[int]
    thumbnails: np.ndarray

    def select(self, indices: Collection[int]) -> "DistinctFrames":
        """Return the frames at `indices`."""
        is_selected = np.isin(self.indices, list(indices))
        return DistinctFrames(np.array(self.indices)[is_selected].tolist(), self.thumbnails[is_selected])

    def cluster(self) -> dict[int, list[int]]:
        """See `cluster_thumbnails`."""
        return cluster_thumbnails(self.indices, self.thumbnails)


def find_distinct_frames(decoder: Decoder) -> DistinctFrames:
    """Decode every frame of a clip, so that a section of a single frame is found too."""
    indices: list[int] = []
    thumbnails: list[np.ndarray] = []
    for frame_index, image in decoder.iter_frames():
        thumbnail = np.asarray(Image.fromarray(image).resize(_THUMBNAIL_SIZE_WH, Image.Resampling.BOX)).ravel()
        if not thumbnails or _compute_rms_distance(thumbnail, thumbnails[-1]) >= _NEAR_DUPLICATE_RMS_DISTANCE:
            indices.append(frame_index)
            thumbnails.append(thumbnail)
    return DistinctFrames(indices, np.array(thumbnails, np.uint8))


def _compute_rms_distance(thumbnails: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.square(np.subtract(thumbnails, reference, dtype=np.float32)).mean(axis=-1)))


def cluster_thumbnails(frame_indices: Sequence[int], thumbnails: np.ndarray) -> dict[int, list[int]]:
    """Cluster frames by farthest-point sampling, which gives a brief, distinct section a cluster of its own.

    Args:
        frame_indices: The frame index of each thumbnail.
        thumbnails: Flattened thumbnails in gray levels, shape (frames, pixels).

    Returns:
        Member frame indices, keyed by the representative's frame index, in order of selection.
    """
    if not len(frame_indices):
        return {}
    nearest_distances = np.full(len(frame_indices), np.inf)
    assignments = np.zeros(len(frame_indices), int)
    representative_rows = []
    for _ in range(_MAX_CLUSTERS):
        farthest_row = int(nearest_distances.argmax())
        if nearest_distances[farthest_row] < _NEAR_DUPLICATE_RMS_DISTANCE:
            break
        representative_rows.append(farthest_row)
        distances = _compute_rms_distance(thumbnails, thumbnails[farthest_row])
        assignments[distances < nearest_distances] = farthest_row
        nearest_distances = np.minimum(nearest_distances, distances)

    index_array = np.asarray(frame_indices)
    return {frame_indices[row]: index_array[assignments == row].tolist() for row in representative_rows}


def select_keyframes(frames: DistinctFrames, score_frames: FrameScorer) -> list[int]:
    """Search a clip for its best frames, coarse to fine.

    Args:
        frames: The candidates.
        score_frames: The preview pass. It is called at most three times, and never twice for the same frame.

    Returns:
        At most 8 frame indices, ascending.
    """
    scores: dict[int, float] = {}
    previewed_indices: set[int] = set()

    def score_and_rank(candidate_indices: Iterable[int]) -> list[int]:
        """Score the candidates, and return all frames scored so far, best first."""
        new_indices = sorted(set(candidate_indices) - previewed_indices)
        if new_indices:
            previewed_indices.update(new_indices)
            scores.update(score_frames(new_indices))
        return sorted(scores, key=lambda frame_index: -scores[frame_index])

    clusters = frames.cluster()
    ranked_representatives = score_and_rank(clusters)

    member_indices = []
    for representative in ranked_representatives[:_REFINED_CLUSTER_COUNT]:
        members = clusters[representative]
        step = math.ceil(len(members) / _MAX_PREVIEWS_PER_CLUSTER)
        member_indices += members[::step]
    ranked_indices = score_and_rank(member_indices)

    if ranked_indices:
        ranked_indices = score_and_rank(_get_neighbor_indices(ranked_indices[0], frames.indices))
    return sorted(ranked_indices[:_MAX_KEYFRAMES])


def _get_neighbor_indices(frame_index: int, candidate_indices: Sequence[int]) -> list[int]:
    """Return up to two of `candidate_indices` on either side of `frame_index`."""
    distance = math.ceil(_NEIGHBOR_DISTANCE_FRACTION * len(candidate_indices))
    offsets = np.array([-distance, -(distance // 2), distance // 2, distance])
    positions = np.clip(candidate_indices.index(frame_index) + offsets, 0, len(candidate_indices) - 1)
    return [candidate_indices[position] for position in positions.tolist()]
