"""The calibrated quality score: a logistic regression for the probability that a frame is a standard plane."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.core.errors import ConfigError, DataError
from pipeline.models.manifest import QualityModel
from pipeline.screening.features import QualityFeatures

MIN_IMAGES_PER_CLASS = 10

# The feature names that a manifest stores. Features are keyed by name so that a stored model stays valid when
# features are added. Changing a spelling breaks every stored model.
_CLASS_LOGIT_KEY = "log-odds of {class_name}"
_RANKED_LOGIT_KEY = "log-odds, {rank} from the lowest"
_LAYOUT_DEVIATION_KEY = "layout deviation"
_AGREEMENT_KEY = "agreement"
# A single view has no agreement. An optional feature that is absent takes its training mean.
_OPTIONAL_KEYS = frozenset({_AGREEMENT_KEY})

_LOGIT_EPSILON = 0.003
# Without this floor, a feature that barely varies in the labeled images would get a huge weight.
_MIN_FEATURE_STD = 0.1
_FOLD_COUNT = 5
_L2_PENALTIES = np.logspace(-2.5, 0.5, 7)
_STORED_DECIMALS = 4


def encode_features(features: QualityFeatures, class_names: Sequence[str]) -> dict[str, float]:
    """Convert features to the regression's inputs, keyed by their stored names."""
    # Good and fair planes differ in scores near 1, which the logit spreads out.
    scores = features.class_scores
    logits = np.log((scores + _LOGIT_EPSILON) / (1 + _LOGIT_EPSILON - scores))

    feature_row = {}
    for class_name, logit in zip(class_names, logits.tolist(), strict=True):
        feature_row[_CLASS_LOGIT_KEY.format(class_name=class_name)] = logit
    # A plane's quality is limited by its lowest-scoring structures, whichever classes those are.
    for rank, logit in enumerate(np.sort(logits).tolist()):
        feature_row[_RANKED_LOGIT_KEY.format(rank=rank)] = logit
    feature_row[_LAYOUT_DEVIATION_KEY] = np.log1p(features.layout_deviations.max())
    if features.agreement is not None:
        feature_row[_AGREEMENT_KEY] = features.agreement
    return feature_row


def predict_quality(model: QualityModel, feature_row: Mapping[str, float]) -> float:
    """Return the probability of a standard plane, given a row from `encode_features`.

    Raises:
        ConfigError: If the model has a weight for a feature that is neither in the row nor optional.
    """
    unknown_keys = model.weights.keys() - feature_row.keys() - _OPTIONAL_KEYS
    if unknown_keys:
        raise ConfigError(
            f"the manifest's quality model has the unknown feature {min(unknown_keys)!r};"
            " refit it with `sonofleet models fit-quality`"
        )
    terms = [weight * feature_row.get(key, model.feature_means[key]) for key, weight in model.weights.items()]
    logit = model.bias + sum(terms)
    # The sigmoid, in a form that cannot overflow.
    return 0.5 + 0.5 * math.tanh(logit / 2)


def validate_label_balance(is_standard: Sequence[bool]) -> None:
    """Raise DataError unless both classes have at least `MIN_IMAGES_PER_CLASS` images."""
    standard_count = sum(is_standard)
    non_standard_count = len(is_standard) - standard_count
    if min(standard_count, non_standard_count) < MIN_IMAGES_PER_CLASS:
        raise DataError(
            f"the quality score needs {MIN_IMAGES_PER_CLASS} standard and {MIN_IMAGES_PER_CLASS} non-standard images;"
            f" the plane labels have {standard_count} and {non_standard_count}"
        )


def fit_quality_model(feature_rows: Sequence[Mapping[str, float]], is_standard: Sequence[bool]) -> QualityModel:
    """Fit the regression. Its L2 penalty minimizes cross-validated log loss, which keeps the score calibrated.

    Args:
        feature_rows: One per image, from `encode_features`.
        is_standard: Each image's label.

    Raises:
        DataError: If either class has too few images.
    """
    # Imported here to keep start-up fast: screening needs only `predict_quality`.
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, StratifiedKFold

    validate_label_balance(is_standard)
    keys = list(dict.fromkeys(key for row in feature_rows for key in row))
    values = np.array([[row.get(key, np.nan) for key in keys] for row in feature_rows])
    means = np.nanmean(values, axis=0)
    stds = np.nanstd(values, axis=0).clip(_MIN_FEATURE_STD)
    standardized = np.nan_to_num((values - means) / stds)

    folds = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=0)
    search = GridSearchCV(LogisticRegression(alpha=1), {"alpha": _L2_PENALTIES}, scoring="neg_log_loss", cv=folds)
    regression = search.fit(standardized, is_standard).best_estimator_

    # Fold the standardization into the coefficients, so that they apply to raw features.
    weights = regression.coef_[0] / stds
    bias = float(regression.intercept_[0] - weights @ means)
    return QualityModel(
        weights=dict(zip(keys, weights.round(_STORED_DECIMALS).tolist(), strict=True)),
        bias=round(bias, _STORED_DECIMALS),
        feature_means=dict(zip(keys, means.round(_STORED_DECIMALS).tolist(), strict=True)),
        image_count=len(is_standard),
    )
