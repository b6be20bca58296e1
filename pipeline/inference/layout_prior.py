"""A prior on the distances between structures, invariant to scale, rotation and reflection.

A deviation from the prior can send a frame to review. It never moves a box.
"""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray
from pipeline.models.manifest import LayoutPrior

_MIN_STRUCTURE_COUNT = 4
_MIN_IMAGE_COUNT = 20
_MIN_IMAGES_PER_PAIR = 10
_MIN_STD = 0.04
# For a pair with too few images: so large that no distance deviates.
_UNKNOWN_STD = 100.0
# Added to each distance before the log, as a fraction of the mean distance.
_DISTANCE_OFFSET_FRACTION = 0.1
_STORED_DECIMALS = 3


def fit_layout_prior(ground_truth: Sequence[Detections], max_per_class: Sequence[int]) -> LayoutPrior | None:
    """Fit the prior to each image's ground-truth boxes. Returns None if too few images have enough structures."""
    matrices = [_compute_log_distances(boxes, max_per_class) for boxes in ground_truth]
    log_distances = np.array([matrix for matrix in matrices if matrix is not None])
    if len(log_distances) < _MIN_IMAGE_COUNT:
        return None

    # The diagonal, and pairs that never occur together, are all NaN.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        mean = np.nanmean(log_distances, axis=0)
        residuals = log_distances - mean
        # An image's scale is a constant offset of all its log distances.
        residuals -= np.nanmedian(residuals, axis=(1, 2), keepdims=True)
        std = np.nanstd(residuals, axis=0).clip(_MIN_STD)
    pair_image_counts = np.isfinite(log_distances).sum(axis=0)
    std[pair_image_counts < _MIN_IMAGES_PER_PAIR] = _UNKNOWN_STD
    return LayoutPrior(
        log_distance_mean=np.nan_to_num(mean).round(_STORED_DECIMALS).tolist(),
        log_distance_std=std.round(_STORED_DECIMALS).tolist(),
    )


def compute_layout_deviations(prior: LayoutPrior, detections: Detections, max_per_class: Sequence[int]) -> FloatArray:
    """Return each class's median absolute z-score over its distances to the other classes, of shape (C,).

    The value is 0 for a class that is absent or may occur more than once, and for all classes if too few are present.
    """
    deviations = np.zeros(len(max_per_class))
    log_distances = _compute_log_distances(detections, max_per_class)
    if log_distances is None:
        return deviations

    pair_mask = np.isfinite(log_distances)
    present_labels = np.flatnonzero(pair_mask.any(axis=1))
    residuals = (log_distances - prior.log_distance_mean)[pair_mask]
    z_scores = np.abs(residuals - np.median(residuals)) / np.array(prior.log_distance_std)[pair_mask]
    deviations[present_labels] = np.median(z_scores.reshape(len(present_labels), -1), axis=1)
    return deviations


def compute_log_distance_matrix(centers_xy: FloatArray, landmark_indices: NDArray[np.int64]) -> FloatArray:
    """Return the (N, N) log distances of points, with NaN on the diagonal. The landmarks among them set the offset."""
    distances_px = np.linalg.norm(centers_xy[:, None] - centers_xy, axis=2)
    np.fill_diagonal(distances_px, np.nan)
    mean_distance_px = np.nanmean(distances_px[np.ix_(landmark_indices, landmark_indices)])
    # Adjacent structures lie a few pixels apart, and without an offset the log would amplify a one-pixel error.
    return np.asarray(np.log(distances_px + _DISTANCE_OFFSET_FRACTION * mean_distance_px + 1))


def _compute_log_distances(detections: Detections, max_per_class: Sequence[int]) -> FloatArray | None:
    """Return the (C, C) log distances between the centers of single-instance classes, with NaN elsewhere."""
    is_single_instance = np.asarray(max_per_class)[detections.labels] == 1
    landmarks = detections[is_single_instance].keep_top_per_class(max_per_class)
    if len(landmarks) < _MIN_STRUCTURE_COUNT:
        return None

    centers_xy = np.full((len(max_per_class), 2), np.nan)
    centers_xy[landmarks.labels] = landmarks.centers_xy
    return compute_log_distance_matrix(centers_xy, landmarks.labels)
