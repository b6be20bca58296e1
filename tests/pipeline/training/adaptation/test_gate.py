from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.detections import Detections
from pipeline.models.manifest import Accuracy
from pipeline.training.adaptation.gate import compare_accuracy, compare_proxy_metrics
from pipeline.training.adaptation.proxy_metrics import ProxyMetrics
from tests.support.detections import make_detections

PARENT_BOXES = make_detections((0, 0, 10, 10, 0.9, 0), (20, 20, 40, 40, 0.9, 1), (50, 0, 60, 9, 0.6, 2))


def make_proxy_metrics(detections, agreement):
    return ProxyMetrics([detections] * 20, np.full(20, agreement), np.full(20, detections.scores.sum() / 3))


@pytest.mark.parametrize(
    ("detections", "agreement", "is_accepted", "reason"),
    [
        pytest.param(PARENT_BOXES, 0.8, True, "agree better", id="higher agreement"),
        pytest.param(PARENT_BOXES, 0.61, False, "do not agree clearly better", id="negligible gain"),
        pytest.param(PARENT_BOXES[:2], 0.9, False, "fewer structures", id="lower recall"),
        pytest.param(Detections.empty(), 1, False, "fewer structures", id="no detections"),
        pytest.param(replace(PARENT_BOXES, labels=np.array([1, 0, 2])), 1, False, "contradicts", id="swapped classes"),
        pytest.param(PARENT_BOXES.translate(7, 7), 1, False, "contradicts", id="shifted boxes"),
    ],
)
def test_gate_on_proxy_metrics(detections, agreement, is_accepted, reason):
    decision = compare_proxy_metrics(make_proxy_metrics(PARENT_BOXES, 0.6), make_proxy_metrics(detections, agreement))
    assert decision.accepted == is_accepted
    assert reason in decision.reason


@pytest.mark.parametrize(("improved_count", "is_accepted"), [(2, False), (6, True)])
def test_gate_requires_statistically_significant_gain(improved_count, is_accepted):
    parent = make_proxy_metrics(PARENT_BOXES, 0.5)
    candidate = replace(parent, agreement=np.where(np.arange(20) < improved_count, 1, 0.5))
    assert compare_proxy_metrics(parent, candidate).accepted == is_accepted


@pytest.mark.parametrize(
    ("ap50", "ap", "is_accepted"), [(81, 40, True), (80, 41, True), (80, 40, False), (79, 50, False)]
)
def test_gate_on_labeled_accuracy(ap50, ap, is_accepted):
    parent = Accuracy(dataset_name="", image_count=9, view_set="single", ap50=80, ap=40)
    candidate = parent.model_copy(update={"ap50": ap50, "ap": ap})
    assert compare_accuracy(parent, candidate).accepted == is_accepted
