"""Seeded training and adaptation give the losses that 0.1.0 gave.

Set SONOFLEET_EXACT_LOSSES=1 to require equality, which holds with the CPU type and torch version of the fixture.
"""

import json
import os

import numpy as np
import pytest
import torch

from pipeline.data.synthetic.datasets import write_dataset
from pipeline.models.loading import load_detector
from pipeline.models.registry import open_model
from pipeline.training.adaptation.aats import create_aats_trainer
from pipeline.training.adaptation.config import ADAPTATION_RECIPES
from pipeline.training.checkpoint_directory import InitialState
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.recipes import RECIPES
from pipeline.training.supervised_task import SupervisedTask

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
# A small learning rate keeps rounding differences between CPUs from growing from step to step.
SCHEDULE_OVERRIDES = {"step_count": 4, "batch_size": 2, "learning_rate": 1e-4}
RELATIVE_TOLERANCE = 0.01
# These terms depend on the order of the proposals. Rounding can swap two of nearly equal score, which changes the RoIs
# that a step samples. With other convolution kernels, that moved single steps by up to 10%, and RPN losses by 0.05%.
ROI_LOSS_NAMES = {"class", "box", "usr", "gma_nodes", "gma_alignment"}
ROI_RELATIVE_TOLERANCE = 0.3


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """Not the shared `synthetic_dataset`, whose size and seed may change."""
    directory = tmp_path_factory.mktemp("seeded")
    write_dataset(directory, "source", image_count=8, seed=7)
    return directory


@pytest.fixture(scope="module")
def expected_losses(v1_directory):
    return json.loads((v1_directory / "losses.json").read_text())


@pytest.fixture(autouse=True)
def _float32_only(monkeypatch):
    """Hide the CPU features that select bfloat16 or int8, whose results differ between processors."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx2_supported", lambda: False)


def override_schedule(recipe):
    return recipe.model_copy(update={"schedule": recipe.schedule.model_copy(update=SCHEDULE_OVERRIDES)})


def assert_same_losses(trainer, expected_steps):
    actual_steps = list(trainer.run_steps())
    if os.environ.get("SONOFLEET_EXACT_LOSSES"):
        assert actual_steps == expected_steps
    assert [step.keys() for step in actual_steps] == [step.keys() for step in expected_steps]

    for name in expected_steps[0]:
        actual = np.array([step[name] for step in actual_steps])
        expected = np.array([step[name] for step in expected_steps])
        if name in ROI_LOSS_NAMES:
            np.testing.assert_allclose(actual, expected, rtol=ROI_RELATIVE_TOLERANCE, err_msg=name)
            # A changed formula or weight would move every step.
            assert np.isclose(actual, expected, rtol=RELATIVE_TOLERANCE).any(), name
        else:
            np.testing.assert_allclose(actual, expected, rtol=RELATIVE_TOLERANCE, err_msg=name)


@pytest.mark.parametrize("recipe_name", ["quick", "hardened"])
def test_supervised_losses_are_unchanged(recipe_name, dataset_directory, expected_losses):
    task = SupervisedTask(override_schedule(RECIPES[recipe_name]), load_detection_dataset(dataset_directory))
    torch.manual_seed(0)

    trainer = task.create_trainer(InitialState(open_model("phantom")), CPU)

    assert_same_losses(trainer, expected_losses[f"train-{recipe_name}"])


@pytest.mark.parametrize("recipe_name", ["default", "paper"])
def test_aats_losses_are_unchanged(recipe_name, dataset_directory, expected_losses):
    model = open_model("phantom")
    image_paths = sorted((dataset_directory / "images").iterdir())
    config = override_schedule(ADAPTATION_RECIPES[recipe_name])
    # GMA's initial weights depend on the random state after the detector is built.
    torch.manual_seed(0)

    trainer = create_aats_trainer(load_detector(model, CPU), image_paths, model.manifest, config)

    assert_same_losses(trainer, expected_losses[f"adapt-{recipe_name}"])
