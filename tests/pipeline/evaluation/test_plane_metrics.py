import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from pipeline.core.errors import DataError
from pipeline.evaluation import classification
from pipeline.evaluation.classification import evaluate_planes

IS_STANDARD = [True, True, True, False, False]
QUALITY_SCORES = [0.9, 0.7, 0.3, 0.3, 0.1]
VERDICTS = ["standard", "review", "non-standard", "standard", "non-standard"]


def test_plane_metrics_on_worked_example():
    metrics = evaluate_planes(IS_STANDARD, QUALITY_SCORES, VERDICTS)
    assert metrics.auc.value == pytest.approx(5.5 / 6)
    assert metrics.sensitivity.value == pytest.approx(1 / 3)
    assert metrics.specificity.value == pytest.approx(1 / 2)
    assert metrics.brier.value == pytest.approx((0.01 + 0.09 + 0.49 + 0.09 + 0.01) / 5)
    assert metrics.calibration_error == pytest.approx((0.1 + 0.3 + 2 * 0.2 + 0.1) / 5)


def test_plane_metrics_dump_documented_json_keys():
    dump = evaluate_planes(IS_STANDARD, QUALITY_SCORES, VERDICTS).model_dump()
    assert (dump["images"], dump["standard"], dump["review"]) == (5, 3, 1)
    assert dump["calibration"][0] == {"images": 1, "mean_quality": 0.1, "standard_share": 0}


def test_vectorized_intervals_match_running_sklearn_on_each_resample(monkeypatch):
    resample_count = 60
    monkeypatch.setattr(classification, "DEFAULT_RESAMPLE_COUNT", resample_count)
    labels = np.arange(40) < 15
    # Rounding produces ties.
    scores = (0.3 * labels + 0.7 * np.random.default_rng(1).random(40)).round(1)
    rng = np.random.default_rng(0)
    resamples = [np.hstack([rng.choice(15, 15), 15 + rng.choice(25, 25)]) for _ in range(resample_count)]

    metrics = evaluate_planes(labels.tolist(), scores.tolist(), ["standard"] * 40)

    for estimate, metric_function in ((metrics.auc, roc_auc_score), (metrics.brier, brier_score_loss)):
        expected_values = [metric_function(labels[indices], scores[indices]) for indices in resamples]
        assert [estimate.low, estimate.high] == pytest.approx(np.percentile(expected_values, [2.5, 97.5]))


@pytest.mark.filterwarnings("error")
def test_constant_scores_give_chance_auc():
    auc = evaluate_planes(IS_STANDARD, [0.5] * 5, VERDICTS).auc
    assert (auc.low, auc.value, auc.high) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("is_standard", [True, False])
def test_labels_of_one_class_are_rejected(is_standard):
    with pytest.raises(DataError, match="needs standard and non-standard images"):
        evaluate_planes([is_standard] * 5, QUALITY_SCORES, VERDICTS)
