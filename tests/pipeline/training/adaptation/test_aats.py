import copy
from dataclasses import replace
from itertools import islice

import pytest
import torch

from pipeline.models.loading import load_detector
from pipeline.training.adaptation.aats import create_aats_trainer
from pipeline.training.adaptation.config import ADAPTATION_RECIPES
from tests.support.detections import has_same_weights


def create_trainer(dataset_directory, model, recipe_name="default", **overrides):
    config = ADAPTATION_RECIPES[recipe_name].model_copy(update=overrides)
    config = config.model_copy(update={"schedule": config.schedule.model_copy(update={"batch_size": 2})})
    image_paths = sorted((dataset_directory / "images").iterdir())
    return create_aats_trainer(load_detector(model, torch.device("cpu")), image_paths, model.manifest, config)


def compute_first_losses(trainer):
    trainer.student.network.train()
    return trainer.objective.compute_losses(trainer)


@pytest.mark.parametrize(
    ("loss_name", "expected_gma_layers"),
    [
        ("class", set()),
        ("box", set()),
        ("usr", set()),
        ("gma_nodes", {"self_attention", "cross_attention", "convolution", "classifier"}),
        ("gma_alignment", {"self_attention", "cross_attention", "convolution"}),
    ],
)
def test_each_loss_has_gradients_in_detector_and_own_layers(loss_name, expected_gma_layers, synthetic_dataset, phantom):
    trainer = create_trainer(synthetic_dataset, phantom)
    compute_first_losses(trainer).terms[loss_name].backward()
    assert trainer.student.network.backbone.resnet.conv1.weight.grad.any()
    layers_with_gradients = {
        name.split(".")[0]
        for name, parameter in trainer.objective.auxiliary_modules["gma"].named_parameters()
        if parameter.grad is not None and parameter.grad.any()
    }
    assert layers_with_gradients == expected_gma_layers


def test_step_updates_every_gma_parameter_and_keeps_teacher_in_eval_mode(synthetic_dataset, phantom):
    schedule = ADAPTATION_RECIPES["default"].schedule.model_copy(update={"weight_decay": 0})
    trainer = create_trainer(synthetic_dataset, phantom, schedule=schedule)
    gma = trainer.objective.auxiliary_modules["gma"]
    initial_gma = copy.deepcopy(gma)
    initial_teacher = copy.deepcopy(trainer.teacher.network)
    next(trainer.run_steps())
    assert not any(map(torch.equal, initial_gma.parameters(), gma.parameters()))
    assert not has_same_weights(initial_teacher, trainer.teacher.network)
    assert not trainer.teacher.network.training


@pytest.mark.parametrize(
    ("use_usr", "use_gma", "expected_extra_losses"),
    [(False, False, set()), (True, False, {"usr"}), (False, True, {"gma_nodes", "gma_alignment"})],
)
def test_usr_and_gma_are_disabled_independently(use_usr, use_gma, expected_extra_losses, synthetic_dataset, phantom):
    losses = compute_first_losses(create_trainer(synthetic_dataset, phantom, use_usr=use_usr, use_gma=use_gma))
    assert set(losses.terms) == {"objectness", "proposal_box", "class", "box"} | expected_extra_losses


def test_eq_1_selects_one_box_per_class_and_two_ribs(synthetic_dataset, phantom):
    losses = compute_first_losses(create_trainer(synthetic_dataset, phantom, "paper", score_threshold=0.01))
    assert losses.metrics == {"pseudo_labels": 10, "unlabelled": 0}
    assert losses.terms["box"] == 0 < losses.terms["class"]


@pytest.mark.parametrize(("training_probability", "is_occluded"), [(0, False), (0.5, True)])
def test_occlusion_is_applied_only_if_model_was_trained_with_it(
    training_probability, is_occluded, synthetic_dataset, phantom, monkeypatch
):
    record = phantom.manifest.training.model_copy(update={"occlusion_probability": training_probability})
    model = replace(phantom, manifest=phantom.manifest.model_copy(update={"training": record}))
    trainer = create_trainer(synthetic_dataset, model)
    recorded_targets = []
    compute_losses = trainer.student.compute_losses

    def record_targets(features, targets):
        recorded_targets.extend(targets)
        return compute_losses(features, targets)

    monkeypatch.setattr(trainer.student, "compute_losses", record_targets)
    list(islice(trainer.run_steps(), 2))
    assert any((boxes.scores == 0).any() for boxes in recorded_targets) == is_occluded


@pytest.mark.parametrize("recipe_name", ADAPTATION_RECIPES)
def test_batch_without_pseudo_labels_has_finite_losses_and_is_counted(recipe_name, synthetic_dataset, phantom):
    trainer = create_trainer(synthetic_dataset, phantom, recipe_name)
    # The teacher classifies every RoI as background.
    trainer.teacher.network.roi_heads.box_predictor.cls_score.bias[0] += 1000
    losses = compute_first_losses(trainer)
    assert losses.metrics == {"pseudo_labels": 0, "unlabelled": 1}
    assert losses.terms["box"] == losses.terms["usr"] == losses.terms["gma_nodes"] == 0
    assert all(term.isfinite() for term in losses.terms.values())
