"""Metrics of quality scores and verdicts against plane labels.

The aliases of the metric records are the keys of `sonofleet evaluate --json`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.stats import mannwhitneyu
from sklearn.metrics import brier_score_loss, roc_auc_score

from pipeline.core.errors import DataError
from pipeline.core.geometry import BoolArray, FloatArray
from pipeline.core.schema import FrozenModel
from pipeline.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT, RESAMPLING_SEED, Estimate, get_chunk_sizes

_CALIBRATION_BIN_COUNT = 5


class CalibrationBin(FrozenModel):
    """The images in one interval of the quality score, and the fraction of them that is labeled standard."""

    image_count: Annotated[int, Field(alias="images")]
    mean_quality: float
    standard_fraction: Annotated[float, Field(alias="standard_share")]


class PlaneMetrics(FrozenModel):
    """Metrics from 0 to 1. `standard` is the positive class, and a `review` verdict is a negative prediction."""

    image_count: Annotated[int, Field(alias="images")]
    standard_count: Annotated[int, Field(alias="standard")]
    """Images labeled standard."""
    review_count: Annotated[int, Field(alias="review")]
    """Images with the verdict `review`."""
    auc: Estimate
    sensitivity: Estimate
    specificity: Estimate
    brier: Estimate
    calibration_error: float
    """The expected calibration error over the bins of `calibration`."""
    calibration: list[CalibrationBin]


def evaluate_planes(
    is_standard: Sequence[bool], quality_scores: Sequence[float], verdicts: Sequence[str]
) -> PlaneMetrics:
    """Compare each image's quality score and verdict with its label. Intervals come from a stratified bootstrap.

    Raises:
        DataError: If `is_standard` does not contain both values.
    """
    labels = np.array(is_standard, bool)
    scores = np.array(quality_scores)
    predictions = np.array(verdicts) == "standard"
    if labels.all() or not labels.any():
        raise DataError(
            "the plane labels of the screened images are all alike; scoring needs standard and non-standard images"
        )

    resampled = _resample_metrics(labels, scores, predictions)
    calibration = _compute_calibration_bins(labels, scores)
    weighted_errors = [
        calibration_bin.image_count * abs(calibration_bin.mean_quality - calibration_bin.standard_fraction)
        for calibration_bin in calibration
    ]
    return PlaneMetrics(
        image_count=len(labels),
        standard_count=int(labels.sum()),
        review_count=list(verdicts).count("review"),
        auc=Estimate.from_resamples(roc_auc_score(labels, scores), resampled["auc"]),
        sensitivity=Estimate.from_resamples(predictions[labels].mean(), resampled["sensitivity"]),
        specificity=Estimate.from_resamples(1 - predictions[~labels].mean(), resampled["specificity"]),
        brier=Estimate.from_resamples(brier_score_loss(labels, scores), resampled["brier"]),
        calibration_error=sum(weighted_errors) / len(labels),
        calibration=calibration,
    )


def _resample_metrics(labels: BoolArray, scores: FloatArray, predictions: BoolArray) -> dict[str, list[float]]:
    """Compute each metric on each resample.

    sklearn.metrics scores one sample per call, which takes seconds for all resamples. These forms are vectorized.
    """
    squared_errors = np.square(scores - labels)
    metrics: dict[str, list[float]] = defaultdict(list)
    for positives, negatives in _draw_stratified_resamples(labels):
        # AUC is the Mann-Whitney U statistic divided by the number of positive-negative pairs.
        u_statistics = mannwhitneyu(scores[positives], scores[negatives], axis=1, method="asymptotic").statistic
        metrics["auc"].extend(u_statistics / (positives.shape[1] * negatives.shape[1]))
        metrics["sensitivity"].extend(predictions[positives].mean(axis=1))
        metrics["specificity"].extend(1 - predictions[negatives].mean(axis=1))
        metrics["brier"].extend(squared_errors[np.hstack([positives, negatives])].mean(axis=1))
    return metrics


def _draw_stratified_resamples(labels: BoolArray) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield chunks of positive and negative image indices, each of shape (resample, class size)."""
    rng = np.random.default_rng(RESAMPLING_SEED)
    positive_indices = np.flatnonzero(labels)
    negative_indices = np.flatnonzero(~labels)
    for chunk_size in get_chunk_sizes(DEFAULT_RESAMPLE_COUNT):
        positives = []
        negatives = []
        for _ in range(chunk_size):
            positives.append(rng.choice(positive_indices, len(positive_indices)))
            negatives.append(rng.choice(negative_indices, len(negative_indices)))
        yield np.array(positives), np.array(negatives)


def _compute_calibration_bins(labels: BoolArray, scores: FloatArray) -> list[CalibrationBin]:
    """Group the images into equal-width bins of score, omitting empty bins."""
    bin_indices = np.minimum(scores * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    bins = []
    for bin_index in np.unique(bin_indices):
        is_in_bin = bin_indices == bin_index
        bins.append(
            CalibrationBin(
                image_count=int(is_in_bin.sum()),
                mean_quality=float(scores[is_in_bin].mean()),
                standard_fraction=float(labels[is_in_bin].mean()),
            )
        )
    return bins
