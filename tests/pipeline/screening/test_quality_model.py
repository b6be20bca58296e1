import numpy as np
import pytest

from pipeline.core.detections import Detections
from pipeline.core.errors import ConfigError, DataError
from pipeline.models.manifest import QualityModel
from pipeline.models.registry import open_model
from pipeline.screening.features import QualityFeatures
from pipeline.screening.quality_model import encode_features, fit_quality_model, predict_quality


def test_fitted_model_recovers_true_probability():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=1500)
    is_standard = rng.random(1500) < 1 / (1 + np.exp(-2 * signal + 1))
    feature_rows = [{"signal": value, "agreement": rng.random()} for value in signal]

    model = fit_quality_model(feature_rows, is_standard.tolist())

    probabilities = [predict_quality(model, {"signal": value}) for value in (-1, 0.5, 2)]
    assert probabilities == pytest.approx([0.047, 0.5, 0.953], abs=0.04)


def test_absent_agreement_takes_its_training_mean():
    model = QualityModel(weights={"agreement": 2}, bias=-1, feature_means={"agreement": 0.75}, image_count=20)
    assert predict_quality(model, {}) == predict_quality(model, {"agreement": 0.75})


def test_unknown_stored_feature_is_rejected():
    model = QualityModel(weights={"sharpness": 2}, bias=0, feature_means={"sharpness": 0.5}, image_count=20)
    with pytest.raises(ConfigError, match="unknown feature 'sharpness'"):
        predict_quality(model, {"agreement": 1})


def test_encoded_feature_names_match_bundled_model():
    manifest = open_model("first-trimester").manifest
    class_count = len(manifest.class_names)
    features = QualityFeatures(Detections.empty(), np.full(class_count, 0.5), 1.0, np.zeros(class_count))
    assert encode_features(features, manifest.class_names).keys() == manifest.quality.weights.keys()


def test_fit_rejects_too_few_images_of_a_class():
    with pytest.raises(DataError, match="have 30 and 9"):
        fit_quality_model([{"agreement": 1}] * 39, [True] * 30 + [False] * 9)
