from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from pipeline.core.records import PlaneAssessment
from pipeline.data.decoders.dispatch import read_image
from pipeline.models.manifest import QualityModel
from pipeline.models.provenance import GateDecision
from pipeline.screening.protocol import resolve_protocol
from pipeline.training.adaptation import model_evaluation, task
from pipeline.training.adaptation.config import ADAPTATION_RECIPES
from pipeline.training.adaptation.model_evaluation import AssessedImage, ModelEvaluation
from pipeline.training.adaptation.split import ImageSplit
from pipeline.training.adaptation.verdict_guard import guard_verdicts

CPU = torch.device("cpu")
ACCEPTED = GateDecision(accepted=True, reason="better boxes", metrics={"agreement": (0.5, 0.9)})


def make_image(verdict, quality, scores=(0.9, 0.9, 0.9)):
    return AssessedImage(PlaneAssessment(verdict, quality, (), (), 0.9, 1), np.array(scores))


CLEAR_PASS = make_image("standard", 0.95)
WEAK_PASS = make_image("standard", 0.55)
ABSENT_STRUCTURE = make_image("non-standard", 0.2, (0.9, 0.9, 0))
LOW_QUALITY = make_image("non-standard", 0.02)
NOTHING_DETECTED = make_image("non-standard", 0, (0.2, 0.1, 0))


def make_measurements(images, occlusion_pass_count=0, is_trained_with_occlusion=True):
    return SimpleNamespace(
        assessed_images=images,
        occlusion_passes=[trial < occlusion_pass_count for trial in range(16)],
        has_fitted_quality=True,
        is_trained_with_occlusion=is_trained_with_occlusion,
    )


@pytest.mark.parametrize(
    ("parent_image", "candidate_image", "changed_count", "expected_reason"),
    [
        (CLEAR_PASS, ABSENT_STRUCTURE, 3, "verdicts of its parent's clear passes"),
        (CLEAR_PASS, make_image("review", 0.95), 3, "verdicts of its parent's clear passes"),
        (ABSENT_STRUCTURE, WEAK_PASS, 3, "verdicts of its parent's clear failures"),
        (LOW_QUALITY, WEAK_PASS, 3, "verdicts of its parent's clear failures"),
        (CLEAR_PASS, WEAK_PASS, 6, "quality score does not hold on its parent's clear passes"),
        (
            LOW_QUALITY,
            make_image("non-standard", 0.29),
            6,
            "quality score does not hold on its parent's clear failures",
        ),
        pytest.param(CLEAR_PASS, ABSENT_STRUCTURE, 1, "better boxes", id="one outlier"),
        pytest.param(WEAK_PASS, LOW_QUALITY, 6, "better boxes", id="borderline passes"),
        pytest.param(NOTHING_DETECTED, CLEAR_PASS, 6, "better boxes", id="recovered images"),
    ],
)
def test_guard_on_changed_verdicts(parent_image, candidate_image, changed_count, expected_reason):
    candidate_images = [candidate_image] * changed_count + [parent_image] * (6 - changed_count)
    parent = make_measurements([CLEAR_PASS, *[parent_image] * 6])
    decision = guard_verdicts(ACCEPTED, parent, make_measurements([CLEAR_PASS, *candidate_images]))
    assert expected_reason in decision.reason
    assert decision.accepted == (expected_reason == ACCEPTED.reason)
    assert decision.metrics["agreement"] == (0.5, 0.9)


@pytest.mark.parametrize(
    ("parent_count", "candidate_count", "is_accepted"), [(0, 1, True), (0, 3, False), (4, 5, True), (4, 9, False)]
)
def test_guard_on_occluded_structures(parent_count, candidate_count, is_accepted):
    images = [CLEAR_PASS] * 6
    decision = guard_verdicts(
        ACCEPTED, make_measurements(images, parent_count), make_measurements(images, candidate_count)
    )
    assert decision.accepted == is_accepted
    assert decision.metrics["standard with a structure occluded"] == (parent_count / 16, candidate_count / 16)


@pytest.mark.parametrize(
    ("is_trained_with_occlusion", "candidate_count", "is_accepted"),
    [(True, 4, True), (True, 8, False), (False, 16, True)],
)
def test_guard_on_occlusion_if_parent_passes_no_image(is_trained_with_occlusion, candidate_count, is_accepted):
    parent = make_measurements([NOTHING_DETECTED] * 6, 0, is_trained_with_occlusion)
    assert (
        guard_verdicts(ACCEPTED, parent, make_measurements([CLEAR_PASS] * 6, candidate_count)).accepted == is_accepted
    )


def test_structure_that_the_parent_misses_in_every_image_may_be_recovered():
    assert guard_verdicts(
        ACCEPTED, make_measurements([ABSENT_STRUCTURE] * 6), make_measurements([CLEAR_PASS] * 6)
    ).accepted


def test_rejected_candidate_is_not_measured_further():
    rejected = ACCEPTED.model_copy(update={"accepted": False})
    assert guard_verdicts(rejected, None, None) == rejected


def test_detector_that_ignores_occlusion_is_rejected(phantom, synthetic_dataset, monkeypatch):
    image = read_image(min((synthetic_dataset / "images").iterdir()))
    protocol = resolve_protocol(None, phantom.manifest)
    parent, candidate = (ModelEvaluation(phantom, protocol, [image], None, CPU) for _ in range(2))
    output = model_evaluation.detect_proxy_views(parent._predictor, image)

    def detect_structures(predictor, pane):
        """The parent drops the boxes whose center is occluded, and the candidate keeps them."""
        if predictor is not parent._predictor:
            return output
        changed_mask = ndimage.maximum_filter(pane != image, size=3)
        visible_boxes = [boxes[~changed_mask[*boxes.centers_xy.astype(int).T[::-1]]] for boxes in output.detections]
        return replace(output, detections=visible_boxes)

    monkeypatch.setattr(model_evaluation, "detect_proxy_views", detect_structures)
    decision = guard_verdicts(ACCEPTED, parent, candidate)
    assert not decision.accepted
    assert decision.metrics["standard with a structure occluded"] == (0, 1)
    assert len(candidate.occlusion_passes) == len(protocol.structures)


def test_task_rejects_better_boxes_whose_quality_score_collapsed(phantom, synthetic_dataset, monkeypatch):
    def replace_quality(bias):
        quality = QualityModel(weights={}, bias=bias, feature_means={}, image_count=20)
        return replace(phantom, manifest=phantom.manifest.model_copy(update={"quality": quality}))

    monkeypatch.setattr(task, "compare_proxy_metrics", lambda parent, candidate: ACCEPTED)
    paths = tuple(sorted((synthetic_dataset / "images").iterdir())[:2])
    split = ImageSplit((), paths, Counter())
    compare_with_parent = task.AdaptationTask(replace_quality(3), split, ADAPTATION_RECIPES["default"])._create_gate(
        CPU
    )
    decision = compare_with_parent(replace_quality(0.1))
    assert not decision.accepted
    assert decision.metrics["quality of clear passes"] == pytest.approx((0.953, 0.525), abs=0.001)
