"""T³A box fusion: sum all views' boxes into a heatmap per class, and average the boxes at each peak.

Equation numbers refer to Pu et al., "Topology-Inspired Backward-Free Framework for Test-Time Adaptation in
Medical Detection".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.core.detections import Detections
from pipeline.core.geometry import BoolArray, FloatArray
from pipeline.inference.fusion.heatmap import ClassHeatmaps, compute_dense_ranks
from pipeline.inference.views import View, compute_visibility_mask

_MIN_WEIGHTED_SCORE = 1e-6
_DUPLICATE_PEAK_DISTANCE_PX = 0.5


@dataclass(frozen=True)
class T3ASettings:
    """Parameters of T³A, exported by `pipeline.api`.

    The defaults were chosen on validation data. `PUBLISHED` has the paper's values.
    """

    alpha: float = 0.2
    """A kernel's standard deviation, as a fraction of its box's side (eq. 1)."""
    tau: float = 0.02
    """The heatmap value that a peak must exceed (eq. 3)."""
    eta: float = 0.02
    """The weight that a box must exceed to contribute to a peak (eq. 4)."""
    same_iou: float = 0.55
    """Contributors with a lower IoU form separate boxes, since a peak gives a structure's position but not its size.

    At 0, each peak gives one box, and two peaks may share contributors.
    """
    trust_power: float = 3
    """The exponent of the view weights, which discount views at a poor scale. At 0, all views count equally."""
    score: Literal["vote", "best", "mean"] = "vote"
    """How to compute the fused score, which the paper does not define.

    With `vote`, each view that contains the peak votes with the weight of its strongest contributor, or 0, and the
    score is the mean vote. `best` is the contributors' maximum score, and `mean` their weighted mean score.
    """

    def __post_init__(self) -> None:
        if not (self.alpha > 0 and self.tau >= 0 and 0 <= self.eta < 1 and 0 <= self.same_iou < 1):
            raise ValueError(f"T³A needs alpha > 0, tau >= 0, 0 <= eta < 1 and 0 <= same_iou < 1, got {self}")


PUBLISHED = T3ASettings(alpha=0.2, tau=0.05, eta=0.1, same_iou=0, trust_power=0)
DEFAULT_SETTINGS = T3ASettings()


def fuse_t3a(
    per_view: Sequence[Detections], views: Sequence[View] | None = None, settings: T3ASettings = DEFAULT_SETTINGS
) -> Detections:
    """Fuse the detections of several views of one image.

    Args:
        per_view: Each view's boxes, in image pixels. Invalid boxes are ignored.
        views: The corresponding views. If None, every view is assumed to contain the whole image.
        settings: The method's parameters.

    Returns:
        The fused boxes by descending score, with scores from 0 to 1.
    """
    pooled, view_indices = _pool_views(per_view)
    view_weights = _compute_pooled_view_weights(pooled, view_indices, len(per_view), settings.trust_power)
    weighted_scores = pooled.scores * view_weights[view_indices]
    kept_indices = (weighted_scores > _MIN_WEIGHTED_SCORE).nonzero()[0]
    if not len(kept_indices):
        return Detections.empty()
    candidates = Detections(pooled.xyxy, weighted_scores, pooled.labels)[kept_indices]
    view_indices = view_indices[kept_indices]

    member_indices, weights = _cluster_candidates(candidates, settings)
    fused_xyxy = (weights[:, None] @ candidates.xyxy[member_indices])[:, 0] / weights.sum(
        axis=1, keepdims=True
    )  # eq. 5
    labels = candidates.labels[member_indices[:, 0]]

    if settings.score == "vote":
        votes = _collect_votes(view_indices[member_indices], weights, len(per_view))
        fused = Detections(fused_xyxy, votes.sum(axis=0), labels)
        # A view abstains on a box that it cropped out.
        is_visible = True if views is None else compute_visibility_mask(views, fused.centers_xy)
        is_voter = (votes > 0) | is_visible
        return replace(fused, scores=fused.scores / (view_weights @ is_voter)).sort_by_score()

    contributor_scores = candidates.scores[member_indices] * (weights > 0)
    if settings.score == "best":
        scores = contributor_scores.max(axis=1)
    else:
        scores = np.vecdot(contributor_scores, weights) / weights.sum(axis=1)
    return Detections(fused_xyxy, scores, labels).sort_by_score()


def compute_view_weights(per_view: Sequence[Detections], power: float) -> FloatArray:
    """Weight each view by the sum of its top score per class, relative to the best view and raised to `power`."""
    pooled, view_indices = _pool_views(per_view)
    return _compute_pooled_view_weights(pooled, view_indices, len(per_view), power)


def _pool_views(per_view: Sequence[Detections]) -> tuple[Detections, NDArray[np.intp]]:
    """Return the valid boxes of all views, sorted by label, and the view index of each."""
    pooled = Detections.concatenate(per_view)
    view_indices = np.arange(len(per_view)).repeat([len(detections.scores) for detections in per_view])
    valid_indices = pooled.valid_mask.nonzero()[0]
    order = valid_indices[pooled.labels[valid_indices].argsort(kind="stable")]
    return pooled[order], view_indices[order]


def _compute_pooled_view_weights(
    pooled: Detections, view_indices: NDArray[np.intp], view_count: int, power: float
) -> FloatArray:
    class_indices = compute_dense_ranks(pooled.labels)
    top_scores = np.zeros((view_count, class_indices.max(initial=0) + 1))
    np.maximum.at(top_scores, (view_indices, class_indices), pooled.scores)
    score_sums = top_scores.sum(axis=1)
    if not score_sums.any():
        return np.ones(view_count)
    return (score_sums / score_sums.max()) ** power


def _cluster_candidates(candidates: Detections, settings: T3ASettings) -> tuple[NDArray[np.intp], FloatArray]:
    """Assign boxes to K clusters, one per fused box.

    Returns:
        Indices into `candidates` and their weights, both of shape (K, M). Non-contributors have a weight of 0.
    """
    heatmaps = ClassHeatmaps(candidates, settings.alpha)
    heatmap_indices, peaks_xy, weights = heatmaps.find_peaks()
    is_peak_above_threshold = weights.sum(axis=1, keepdims=True) > settings.tau  # eq. 3
    weights *= is_peak_above_threshold & (weights > settings.eta)  # eq. 4

    if settings.same_iou:
        first_peak_indices = np.searchsorted(heatmap_indices, np.arange(len(heatmaps.member_indices)))
        max_weights = np.maximum.reduceat(weights, first_peak_indices)
        member_xyxy = candidates.xyxy[heatmaps.member_indices]
        heatmap_indices, weights = _cluster_by_iou(member_xyxy, max_weights, settings.same_iou)
        return heatmaps.member_indices[heatmap_indices], weights

    keep_mask = ~_compute_duplicate_mask(heatmap_indices, peaks_xy) & weights.any(axis=1)
    return heatmaps.member_indices[heatmap_indices[keep_mask]], weights[keep_mask]


def _compute_duplicate_mask(heatmap_indices: NDArray[np.intp], peaks_xy: FloatArray) -> BoolArray:
    """Mark each peak that coincides with an earlier peak of the same heatmap."""
    distances_px = np.abs(peaks_xy[:, None] - peaks_xy).max(axis=2)
    is_same_peak = (distances_px < _DUPLICATE_PEAK_DISTANCE_PX) & (heatmap_indices[:, None] == heatmap_indices)
    return np.tril(is_same_peak, k=-1).any(axis=1)


def _cluster_by_iou(
    member_xyxy: FloatArray, member_weights: FloatArray, iou_threshold: float
) -> tuple[NDArray[np.intp], FloatArray]:
    """Greedily cluster each class's contributors around the strongest unassigned one, so that each counts once.

    Args:
        member_xyxy: Shape (C, M, 4).
        member_weights: Shape (C, M).
        iou_threshold: The IoU with a cluster's leader that a member must exceed.

    Returns:
        Each cluster's heatmap index, of shape (K,), and its member weights, of shape (K, M).
    """
    x0, y0, x1, y1 = member_xyxy.transpose(2, 0, 1)
    # IoU > t exactly when the intersection exceeds t / (1 + t) of the sum of both areas.
    scaled_areas = iou_threshold / (1 + iou_threshold) * (x1 - x0) * (y1 - y0)
    # With x0 and y0 negated, one `minimum` gives all four edges of an intersection.
    geometry = np.array([-x0, -y0, x1, y1, scaled_areas])
    all_heatmaps = np.arange(len(member_weights))

    # The initial zeros keep the array three-dimensional when there are no contributors.
    weights_per_round = [np.zeros(member_weights.shape)]
    unassigned_weights = member_weights
    while np.count_nonzero(unassigned_weights):
        leader_indices = unassigned_weights.argmax(axis=1)
        leader_geometry = geometry[:, all_heatmaps, leader_indices, None]
        edges = np.minimum(geometry, leader_geometry)
        intersections = np.maximum(edges[0] + edges[2], 0) * (edges[1] + edges[3])
        is_member = intersections > scaled_areas + leader_geometry[4]
        is_member[all_heatmaps, leader_indices] = True
        weights_per_round.append(unassigned_weights * is_member)
        unassigned_weights = unassigned_weights - weights_per_round[-1]

    weights = np.array(weights_per_round)
    round_indices, heatmap_indices = weights.any(axis=2).nonzero()
    return heatmap_indices, weights[round_indices, heatmap_indices]


def _collect_votes(member_view_indices: NDArray[np.intp], weights: FloatArray, view_count: int) -> FloatArray:
    """Return the weight of each view's strongest contributor to each cluster, of shape (view_count, K)."""
    votes = np.zeros((view_count, len(weights)))
    clusters, members = weights.nonzero()
    np.maximum.at(votes, (member_view_indices[clusters, members], clusters), weights[clusters, members])
    return votes
