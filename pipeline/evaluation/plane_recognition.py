"""Metrics and calibration of plane recognition against the planes of `plane_labels.csv`."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.metrics import confusion_matrix

from pipeline.core.geometry import FloatArray
from pipeline.core.planes import BRAIN_PLANES, MERGED_BRAIN_PLANE, PLANE_NAMES
from pipeline.core.schema import FrozenModel
from pipeline.evaluation.bootstrap import DEFAULT_RESAMPLE_COUNT, RESAMPLING_SEED, Estimate
from pipeline.evaluation.proportions import estimate_proportion

_LABEL_NAMES = (*PLANE_NAMES, MERGED_BRAIN_PLANE)
# Without bounds, a validation set with no error would drive the temperature to 0.
_TEMPERATURE_BOUNDS = (0.5, 5.0)


class PlaneScores(FrozenModel):
    """One plane's metrics, with Wilson intervals: resampling a few images without an error gives no interval."""

    image_count: Annotated[int, Field(alias="images")]
    """Images labeled as the plane."""
    precision: Estimate | None
    """None if the plane was never predicted."""
    recall: Estimate | None
    """None if no image is labeled as the plane."""


class RecognitionMetrics(FrozenModel):
    """Metrics from 0 to 1, with intervals from resampling the images. The aliases are keys of `evaluate --json`."""

    image_count: Annotated[int, Field(alias="images")]
    accuracy: Estimate
    macro_f1: Estimate
    """The mean F1 of the planes that occur in the labels."""
    plane_names: tuple[str, ...]
    """The planes that occur in the labels or the predictions."""
    confusion_matrix: list[list[int]]
    """Image counts by labeled plane (row) and predicted plane (column), in the order of `plane_names`."""
    per_plane: dict[str, PlaneScores]


def evaluate_recognition(
    labeled_planes: Sequence[str], predicted_planes: Sequence[str], *, merge_brain_planes: bool = False
) -> RecognitionMetrics:
    """Compare each image's predicted plane with its label.

    Args:
        labeled_planes: At least one name from `PLANE_NAMES`, or `brain`.
        predicted_planes: One name from `PLANE_NAMES` for each label.
        merge_brain_planes: Whether to count the four brain planes as one class. Implied by any `brain` label.
    """
    if merge_brain_planes or MERGED_BRAIN_PLANE in labeled_planes:
        labeled_planes = _merge_brain_planes(labeled_planes)
        predicted_planes = _merge_brain_planes(predicted_planes)
    plane_names = tuple(name for name in _LABEL_NAMES if name in labeled_planes or name in predicted_planes)
    matrix = _compute_confusion_matrix(labeled_planes, predicted_planes, plane_names)

    # Resampling the images with replacement is a multinomial draw over the cells of the confusion matrix.
    image_count = len(labeled_planes)
    rng = np.random.default_rng(RESAMPLING_SEED)
    resampled_cells = rng.multinomial(image_count, matrix.ravel() / image_count, DEFAULT_RESAMPLE_COUNT)
    resampled_accuracy, resampled_macro_f1 = _score_matrices(resampled_cells.reshape(-1, *matrix.shape))
    accuracy, macro_f1 = _score_matrices(matrix)
    return RecognitionMetrics(
        image_count=image_count,
        accuracy=Estimate.from_resamples(float(accuracy), resampled_accuracy),
        macro_f1=Estimate.from_resamples(float(macro_f1), resampled_macro_f1),
        plane_names=plane_names,
        confusion_matrix=matrix.tolist(),
        per_plane={name: _score_plane(matrix, index) for index, name in enumerate(plane_names)},
    )


def fit_temperature(logits: FloatArray, labels: np.ndarray) -> float:
    """Return the divisor of the (images, classes) `logits` that minimizes the negative log-likelihood of `labels`."""

    def compute_loss(temperature: float) -> float:
        return -log_softmax(logits / temperature, axis=1)[np.arange(len(labels)), labels].mean()

    return float(minimize_scalar(compute_loss, bounds=_TEMPERATURE_BOUNDS, method="bounded").x)


def _merge_brain_planes(planes: Sequence[str]) -> list[str]:
    return [MERGED_BRAIN_PLANE if plane in BRAIN_PLANES else plane for plane in planes]


def _compute_confusion_matrix(
    labeled_planes: Sequence[str], predicted_planes: Sequence[str], plane_names: Sequence[str]
) -> np.ndarray:
    # sklearn warns about a matrix with a single class, so the unused classes are dropped afterwards.
    indices = [_LABEL_NAMES.index(name) for name in plane_names]
    return confusion_matrix(labeled_planes, predicted_planes, labels=_LABEL_NAMES)[np.ix_(indices, indices)]


def _score_plane(matrix: np.ndarray, index: int) -> PlaneScores:
    correct_count = int(matrix[index, index])
    label_count = int(matrix[index].sum())
    prediction_count = int(matrix[:, index].sum())
    return PlaneScores(
        image_count=label_count,
        precision=_estimate_proportion(correct_count, prediction_count),
        recall=_estimate_proportion(correct_count, label_count),
    )


def _estimate_proportion(success_count: int, trial_count: int) -> Estimate | None:
    return estimate_proportion(success_count, trial_count) if trial_count else None


def _score_matrices(matrices: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """Return the accuracy and the macro F1 of (..., classes, classes) confusion matrices.

    sklearn.metrics scores one sample per call, which takes seconds for all resamples. These forms are vectorized.
    """
    correct_counts = matrices.diagonal(axis1=-2, axis2=-1)
    label_counts = matrices.sum(axis=-1)
    prediction_counts = matrices.sum(axis=-2)
    f1_scores = 2 * correct_counts / np.maximum(label_counts + prediction_counts, 1)
    accuracy = correct_counts.sum(axis=-1) / label_counts.sum(axis=-1)
    return accuracy, f1_scores.mean(axis=-1, where=label_counts > 0)
