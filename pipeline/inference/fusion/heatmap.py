"""T³A's Gaussian heatmaps (eq. 1 and 2) and their peaks (eq. 3)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray, SizeHW

_MAX_ITERATIONS = 300
_CONVERGENCE_TOLERANCE_PX = 0.02
# Any step shorter than twice the mean shift step is guaranteed to ascend.
_MAX_STEP_RATIO = 1.9
# Removing converged seeds copies the arrays, so it waits until at most this fraction is still moving.
_COMPACTION_FRACTION = 0.25


class Peaks(NamedTuple):
    """P local maxima, sorted by heatmap. Several seeds may converge on the same maximum.

    Attributes:
        heatmap_indices: Shape (P,). The row of `ClassHeatmaps.member_indices` for each peak.
        points_xy: Shape (P, 2), in image pixels.
        weights: Shape (P, M). The value of each member's kernel at the peak (eq. 4).
    """

    heatmap_indices: NDArray[np.intp]
    points_xy: FloatArray
    weights: FloatArray


class ClassHeatmaps:
    """One heatmap per class, each a sum of Gaussian kernels that is never rasterized.

    All classes are processed in one padded array, because NumPy's per-call overhead dominates the cost.

    Args:
        detections: At least one box, sorted by label.
        alpha: A kernel's standard deviation, as a fraction of its box's side.

    Attributes:
        member_indices: Shape (C, M). Row k indexes the boxes of the k-th class present. Shorter rows are padded
            by repeating their last index, and the padding has a score of 0.
    """

    def __init__(self, detections: Detections, alpha: float) -> None:
        self._heatmap_indices = compute_dense_ranks(detections.labels)
        box_counts = np.bincount(self._heatmap_indices)
        start_indices = box_counts.cumsum() - box_counts
        columns = np.arange(box_counts.max())
        self.member_indices = start_indices[:, None] + np.minimum(columns, box_counts[:, None] - 1)
        self._member_scores = detections.scores[self.member_indices] * (columns < box_counts[:, None])
        # Shape (2, N), copied so that each axis is contiguous.
        self._centers = detections.centers_xy.T.copy()
        self._sigmas = alpha * detections.sizes_wh.T.copy()

    def find_peaks(self) -> Peaks:
        """Ascend from the box centers to the local maxima, by accelerated mean shift."""
        seed_indices = self._select_seeds()
        heatmap_indices = self._heatmap_indices[seed_indices]
        member_indices = self.member_indices[heatmap_indices]
        peaks = self._centers[:, seed_indices]

        # These hold the active seeds only. Centers and precisions have shape (axis, seed, member).
        active_indices = np.arange(len(seed_indices))
        points = peaks
        scores = self._member_scores[heatmap_indices]
        centers = self._centers.take(member_indices, axis=1)
        precisions = (self._sigmas**-2).take(member_indices, axis=1)

        weights = np.empty_like(scores)
        for _ in range(_MAX_ITERATIONS):
            step, kernel_values = _compute_ascent_step(points, centers, precisions, scores)
            points = points + step
            peaks[:, active_indices] = points
            weights[active_indices] = kernel_values
            unconverged = (np.hypot(*step) > _CONVERGENCE_TOLERANCE_PX).nonzero()[0]
            if not len(unconverged):
                break
            if len(unconverged) <= len(active_indices) * _COMPACTION_FRACTION:
                active_indices = active_indices[unconverged]
                points = points[:, unconverged]
                scores = scores[unconverged]
                centers = centers[:, unconverged]
                precisions = precisions[:, unconverged]
        return Peaks(heatmap_indices, peaks.T, weights)

    def _select_seeds(self) -> NDArray[np.intp]:
        """Pick one box per grid cell: kernels of similar size within one sigma of each other share a peak."""
        octaves = np.floor(np.log2(self._sigmas))
        grid_positions = np.floor(self._centers / np.exp2(octaves))
        cell_keys = np.concatenate([grid_positions, octaves, self._heatmap_indices[None]])
        order = np.lexsort(cell_keys)
        sorted_keys = cell_keys.take(order, axis=1)
        is_first_in_cell = np.ones(len(order), bool)
        is_first_in_cell[1:] = (sorted_keys[:, 1:] != sorted_keys[:, :-1]).any(axis=0)
        return order[is_first_in_cell]


def _compute_ascent_step(
    points: FloatArray, centers: FloatArray, precisions: FloatArray, scores: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each seed's step, of shape (axis, seed), and the kernel values at `points`, of shape (seed, member)."""
    offsets = centers - points[..., None]
    log_gradients = offsets * precisions
    squared_distances = offsets * log_gradients
    kernel_values = scores * np.exp(-0.5 * (squared_distances[0] + squared_distances[1]))
    gradient = np.vecdot(log_gradients, kernel_values)
    # Mean shift divides the gradient by the total precision. The true curvature converges in fewer steps.
    total_precision = np.vecdot(precisions, kernel_values)
    curvature = total_precision - np.vecdot(log_gradients * log_gradients, kernel_values)
    return gradient / np.maximum(curvature, total_precision / _MAX_STEP_RATIO), kernel_values


def compute_dense_ranks(sorted_values: NDArray[np.int64]) -> NDArray[np.intp]:
    """Number the distinct values of a sorted array from 0: [3, 3, 7] gives [0, 0, 1]."""
    is_new_value = np.zeros(len(sorted_values), np.intp)
    is_new_value[1:] = sorted_values[1:] != sorted_values[:-1]
    return is_new_value.cumsum()


def render_heatmap(detections: Detections, size_hw: SizeHW, alpha: float) -> FloatArray:
    """Evaluate the heatmap of one class's boxes at each pixel center. Used for figures, never for fusion."""
    centers_xy = detections.centers_xy
    precisions_xy = (alpha * detections.sizes_wh) ** -2

    def evaluate_axis(axis: int, length_px: int) -> FloatArray:
        offsets = np.arange(length_px)[:, None] + 0.5 - centers_xy[:, axis]
        return np.exp(-0.5 * offsets**2 * precisions_xy[:, axis])

    height, width = size_hw
    return evaluate_axis(1, height) * detections.scores @ evaluate_axis(0, width).T
