"""Choose among each structure's candidate boxes by the distances between the structures.

A detector scores each class alone, so it can call both ventricles the left one. The left atrium is the chamber nearest
the aorta, and each ventricle adjoins its own atrium, which the layout prior records. This step only lowers the scores
of candidates that fit worse than another of their class. It never adds a box, moves one or raises a score.
"""

import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.core.detections import Detections, box_iou
from pipeline.core.geometry import FloatArray
from pipeline.inference.layout_prior import compute_log_distance_matrix
from pipeline.models.manifest import LayoutPrior

_MIN_CLASS_COUNT = 4
_MIN_CANDIDATE_SCORE = 0.05
# A low-scoring box in the usual position must not hide a confident one that shows unusual anatomy.
_MIN_ALTERNATIVE_SCORE_FRACTION = 0.4
_MAX_CANDIDATES_PER_CLASS = 3
# Alternatives beyond this count keep their scores, which bounds the assignments at 2 to this power.
_MAX_ALTERNATIVE_COUNT = 12
# Of the Student-t distribution of a distance. Its heavy tails limit the effect of one misplaced neighbor.
_DEGREES_OF_FREEDOM = 4
# Overlapping boxes whose classes are usually far apart claim the same region.
_SAME_REGION_IOU = 0.5
_SAME_REGION_Z_SCORE = -4
_SAME_REGION_COST = 30
_DEMOTED_SCORE_FRACTION = 0.5


def rescore_by_topology(detections: Detections, prior: LayoutPrior, max_per_class: tuple[int, ...]) -> Detections:
    """Choose the jointly most probable candidate of each class, and rank those that outscored it below it.

    Returns:
        The same boxes, by descending score.
    """
    detections = detections.sort_by_score()
    groups = _group_candidates(detections, max_per_class)
    if len(groups) < _MIN_CLASS_COUNT or all(len(group) == 1 for group in groups):
        return detections

    candidate_indices = np.concatenate(groups)
    candidates = detections[candidate_indices]
    offsets = np.cumsum([0, *map(len, groups)])
    # One row for each way to choose one candidate of every class. The first row has the top scores.
    assignments = np.array(list(itertools.product(*itertools.starmap(range, itertools.pairwise(offsets)))))
    pair_costs = _compute_pair_costs(candidates, assignments[0], prior)
    # The distances of one structure are not independent, so their costs are averaged.
    layout_costs = pair_costs[assignments[:, :, None], assignments[:, None]].sum(axis=(1, 2)) / (2 * (len(groups) - 1))
    log_probabilities = np.log(candidates.scores)[assignments].sum(axis=1) - layout_costs

    chosen_indices = np.repeat(assignments[log_probabilities.argmax()], np.diff(offsets))
    is_demoted = np.arange(len(candidates)) < chosen_indices
    scores = detections.scores.copy()
    chosen_scores = candidates.scores[chosen_indices]
    scores[candidate_indices[is_demoted]] = _DEMOTED_SCORE_FRACTION * chosen_scores[is_demoted]
    return replace(detections, scores=scores).sort_by_score()


def _group_candidates(ranked: Detections, max_per_class: tuple[int, ...]) -> list[list[int]]:
    """Return the indices of each single-instance class's candidates, best first."""
    groups: dict[int, list[int]] = {}
    alternative_count = 0
    for index in np.flatnonzero(ranked.scores >= _MIN_CANDIDATE_SCORE).tolist():
        label = int(ranked.labels[index])
        if max_per_class[label] != 1:
            continue
        group = groups.setdefault(label, [index])
        min_score = _MIN_ALTERNATIVE_SCORE_FRACTION * ranked.scores[group[0]]
        is_alternative = index != group[0] and ranked.scores[index] >= min_score
        if is_alternative and len(group) < _MAX_CANDIDATES_PER_CLASS and alternative_count < _MAX_ALTERNATIVE_COUNT:
            group.append(index)
            alternative_count += 1
    return list(groups.values())


def _compute_pair_costs(candidates: Detections, top_indices: NDArray[np.int64], prior: LayoutPrior) -> FloatArray:
    """Return the (N, N) negative log likelihoods of the distances, at the scale of the candidates at `top_indices`."""
    label_pairs = np.ix_(candidates.labels, candidates.labels)
    log_distances = compute_log_distance_matrix(candidates.centers_xy, top_indices)
    residuals = log_distances - np.array(prior.log_distance_mean)[label_pairs]
    log_scale = np.nanmedian(residuals[np.ix_(top_indices, top_indices)])
    z_scores = np.nan_to_num(residuals - log_scale) / np.array(prior.log_distance_std)[label_pairs]
    costs = (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(z_scores**2 / _DEGREES_OF_FREEDOM)
    is_overlapping = box_iou(candidates.xyxy, candidates.xyxy) > _SAME_REGION_IOU
    is_same_region = is_overlapping & (z_scores < _SAME_REGION_Z_SCORE)
    return np.asarray(costs + _SAME_REGION_COST * is_same_region)
