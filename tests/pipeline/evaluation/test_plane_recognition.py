"""Accuracy, macro F1, the confusion matrix and temperature scaling."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import accuracy_score, f1_score

from pipeline.evaluation.plane_recognition import evaluate_recognition, fit_temperature


def test_metrics_equal_sklearn_and_interval_has_binomial_width():
    rng = np.random.default_rng(0)
    labeled = rng.choice(["femur", "abdomen", "cervix"], 400, p=[0.7, 0.2, 0.1])
    predicted = np.where(rng.random(400) < 0.8, labeled, rng.choice(["femur", "other"], 400))
    metrics = evaluate_recognition(labeled.tolist(), predicted.tolist())

    accuracy = accuracy_score(labeled, predicted)
    assert metrics.accuracy.value == pytest.approx(accuracy)
    assert metrics.macro_f1.value == pytest.approx(f1_score(labeled, predicted, labels=[*{*labeled}], average="macro"))
    expected_width = 2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / 400)
    assert metrics.accuracy.high - metrics.accuracy.low == pytest.approx(expected_width, rel=0.15)
    assert metrics.macro_f1.low < metrics.macro_f1.value < metrics.macro_f1.high


def test_brain_planes_are_merged_on_request_or_by_a_brain_label():
    predicted = ["trans-ventricular", "other"]
    separate = evaluate_recognition(["trans-thalamic", "femur"], predicted)
    assert separate.plane_names == ("trans-ventricular", "trans-thalamic", "femur", "other")
    assert separate.confusion_matrix == [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert separate.accuracy.value == 0

    merged = evaluate_recognition(["trans-thalamic", "femur"], predicted, merge_brain_planes=True)
    assert merged.accuracy.value == 0.5
    assert evaluate_recognition(["brain", "femur"], predicted) == merged


def test_fitted_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 5))
    labels = rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)
    assert fit_temperature(2.5 * logits, labels) == pytest.approx(2.5, rel=0.05)


def test_temperature_is_bounded_without_validation_errors():
    assert fit_temperature(np.eye(3), np.arange(3)) == pytest.approx(0.5, abs=1e-3)
