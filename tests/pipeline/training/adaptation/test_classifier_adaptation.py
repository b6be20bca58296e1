"""The objective, the gate and the task that adapt a plane classifier, without Ray."""

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from benchmarks.common.simulated_scanners import simulate_scanner
from pipeline.core.planes import PLANE_NAMES
from pipeline.models.artifact import read_model
from pipeline.models.registry import open_classifier
from pipeline.training.adaptation.classifier.calibration import blend_batch_norm_statistics
from pipeline.training.adaptation.classifier.gate import ClassifierOutputs, compare_classifiers
from pipeline.training.adaptation.classifier.objective import OffsetNetwork, OtherOffset, OtherOffsetObjective
from pipeline.training.adaptation.classifier.scores import OTHER_LABEL, compute_logits
from pipeline.training.adaptation.classifier.task import ClassifierAdaptationTask
from pipeline.training.adaptation.config import CLASSIFIER_SCHEDULE
from pipeline.training.checkpoint_directory import CheckpointDirectory
from pipeline.training.classification.dataset import iter_largest_panes, list_labeled_images
from pipeline.training.trainer import Trainer
from pipeline.training.worker import run_worker
from tests.support.classifiers import build_random_classifier, generate_plane_dataset
from tests.support.environment import REAL_DATA

CPU = torch.device("cpu")


def save_panes(panes, directory):
    paths = tuple(directory / f"{index}.png" for index in range(len(panes)))
    for pane, path in zip(panes, paths, strict=True):
        Image.fromarray(pane).save(path)
    return paths


def make_logits(other_log_odds, plane="femur"):
    logits = np.full((len(other_log_odds), len(PLANE_NAMES)), -20.0)
    logits[:, PLANE_NAMES.index(plane)] = 0
    logits[:, OTHER_LABEL] = other_log_odds
    return logits


@pytest.mark.parametrize(
    ("other_log_odds", "expected_offset"),
    [
        # At these offsets, the mean probability of `other` equals the mean target.
        pytest.param([-5, -4.5, -4, -4], -0.41, id="familiar scanner without other"),
        pytest.param([-3, -2, -1, 0.3], 3.15, id="planes that drifted"),
        pytest.param([-4, -4, 3, 3], 2.0, id="half are other"),
    ],
)
def test_offset_follows_the_drift(other_log_odds, expected_offset):
    objective = OtherOffsetObjective(np.array(other_log_odds), CPU)
    trainer = Trainer(OtherOffset(OffsetNetwork()), objective, CLASSIFIER_SCHEDULE)
    list(trainer.run_steps())
    assert trainer.teacher.network.offset.item() == pytest.approx(expected_offset, abs=0.3)


@pytest.mark.parametrize(
    ("parent_log_odds", "negative_log_odds", "candidate_plane", "expected_reason"),
    [
        pytest.param([-3, -2, -1, 0.3], 4, "femur", "it is more confident", id="planes that drifted"),
        pytest.param([-6, -5, -5, -5], 4, "femur", "not clearly more confident", id="familiar scanner"),
        pytest.param([-2, 2.5, 3, 3], 4, "femur", "not clearly more confident", id="many other images"),
        pytest.param([-3, -2, -1, 0.3], 1, "femur", "without anatomy", id="other is erased"),
        pytest.param([-4, -2, -1, 0.3], 4, "abdomen", "contradicts", id="a plane is erased"),
    ],
)
def test_gate_on_an_offset_of_two(parent_log_odds, negative_log_odds, candidate_plane, expected_reason):
    parent = ClassifierOutputs(make_logits(parent_log_odds), make_logits([negative_log_odds]))
    candidate = ClassifierOutputs(
        make_logits(np.array(parent_log_odds) - 2, candidate_plane), make_logits([negative_log_odds - 2])
    )
    decision = compare_classifiers(parent, candidate)
    assert expected_reason in decision.reason
    assert decision.accepted == (expected_reason == "it is more confident")


def test_calibration_changes_only_the_statistics_of_early_layers(tmp_path):
    parent = build_random_classifier()
    blended = blend_batch_norm_statistics(parent, save_panes(generate_plane_dataset(4).panes, tmp_path), CPU)
    parent_weights, blended_weights = (safetensors.torch.load(model.weights) for model in (parent, blended))
    changed_keys = [key for key, tensor in parent_weights.items() if not torch.equal(tensor, blended_weights[key])]
    assert {key.split(".")[1] for key in changed_keys} == {"bn1", "layer1", "layer2"}
    assert {key.split(".")[-1] for key in changed_keys} == {"running_mean", "running_var", "num_batches_tracked"}


@pytest.mark.parametrize(("learned_offset", "negative_log_odds", "expected"), [(2, 5, 2), (3, 2, 1.5), (-1, 5, 0)])
def test_offset_neither_raises_other_nor_erases_it(learned_offset, negative_log_odds, expected, tmp_path, monkeypatch):
    target = "pipeline.training.adaptation.classifier.task.compute_logits"
    monkeypatch.setattr(target, lambda *arguments: make_logits([negative_log_odds]))
    task = ClassifierAdaptationTask(build_random_classifier(), ())
    assert task._limit_offset(learned_offset, task.parent, CPU) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.real_data
def test_adaptation_recovers_planes_that_drifted_and_keeps_absent_ones(tmp_path):
    planes_by_path = list_labeled_images(REAL_DATA / "planes/val/plane_labels.csv")
    rng = np.random.default_rng(0)

    def load_panes(plane, positions):
        paths = [path for path, name in planes_by_path.items() if name == plane][positions]
        return [simulate_scanner("echoing", pane, rng) for pane in iter_largest_panes(REAL_DATA, paths)]

    site_planes = ("four-chamber", "abdomen", "femur", "trans-thalamic")
    site_panes = [pane for plane in site_planes for pane in load_panes(plane, slice(0, 20, 4))]
    parent = open_classifier("plane-classifier")
    directory = CheckpointDirectory(tmp_path)
    run_worker(ClassifierAdaptationTask(parent, save_panes(site_panes, tmp_path)), directory, CPU, lambda metrics: None)
    candidate = read_model(directory.result_directory)
    assert candidate.manifest.adaptation.gate.accepted, candidate.manifest.adaptation.gate.metrics
    assert candidate.manifest.parent_id == parent.id

    def count_correct(planes, count_per_plane):
        """Return the counts of the parent and of the candidate, on other patients."""
        positions = slice(-count_per_plane, None)
        panes = [pane for plane in planes for pane in load_panes(plane, positions)]
        labels = np.repeat([PLANE_NAMES.index(plane) for plane in planes], count_per_plane)
        return [(compute_logits(model, panes, CPU).argmax(axis=1) == labels).sum() for model in (parent, candidate)]

    parent_count, candidate_count = count_correct(site_planes, 6)
    assert candidate_count >= parent_count + 3
    parent_count, candidate_count = count_correct(["cervix"], 8)
    assert candidate_count >= parent_count
    # Near misses are lost to the offset, but `other` must stay the most frequent answer for its images.
    assert count_correct(["other"], 24)[1] >= 12
