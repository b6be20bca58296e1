"""The augmentation, the synthetic images and the task of a plane classifier, without Ray."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.models.provenance import Schedule
from pipeline.training.classification.augmentation import BatchAugmenter
from pipeline.training.classification.dataset import ClassificationDataset
from pipeline.training.classification.recipes import CLASSIFIER_RECIPES, ClassifierRecipe
from pipeline.training.classification.synthetic import generate_synthetic_dataset
from pipeline.training.classification.task import ClassificationTask
from tests.support.classifiers import SMALL_ARCHITECTURE, build_random_classifier, generate_plane_dataset

CPU = torch.device("cpu")


def build_task(step_count, batch_size, **fields):
    schedule = Schedule(step_count=step_count, batch_size=batch_size, learning_rate=1e-3)
    recipe = ClassifierRecipe(name="test", architecture=SMALL_ARCHITECTURE, pretrained="none", schedule=schedule)
    return ClassificationTask(recipe, generate_plane_dataset(12), **fields)


def test_rendering_of_image_does_not_depend_on_its_margins():
    plain = np.full((216, 288), 60, np.uint8)
    with_preset = plain.copy()
    with_preset[:30, -45:] = 255
    with_anatomy = plain.copy()
    with_anatomy[90:120, 120:165] = 255
    dataset = ClassificationDataset((plain, with_preset, with_anatomy, plain), ("femur",) * 3 + ("other",))
    augmenter = BatchAugmenter(dataset, (64, 96), CPU, seed=0)

    def render_image(index):
        torch.manual_seed(0)
        return augmenter.render_batch(torch.full((48,), index))

    assert torch.equal(render_image(1), render_image(0))
    assert not torch.equal(render_image(2), render_image(0))


def test_phantoms_are_added_only_for_planes_of_the_dataset():
    dataset = generate_plane_dataset(20)
    assert generate_synthetic_dataset(dataset, seed=0).plane_names == (*["other"] * 4, "abdomen", "femur")
    cervix_only = replace(dataset, plane_names=("cervix",) * 20)
    assert generate_synthetic_dataset(cervix_only, seed=0).plane_names == ("other",) * 4


def test_distillation_resumes_exactly():
    task = build_task(step_count=3, batch_size=2, teacher_model=build_random_classifier())
    initial_state = task.prepare_initial_state(CPU)
    trainer = task.create_trainer(initial_state, CPU)
    steps = trainer.run_steps()
    assert next(steps).keys() == {"step", "cross_entropy", "logit_distillation", "feature_distillation"}
    checkpoint = copy.deepcopy(trainer.state_dict())
    list(steps)

    resumed = task.create_trainer(initial_state, CPU)
    resumed.load_state_dict(checkpoint)
    assert [metrics["step"] for metrics in resumed.run_steps()] == [2, 3]
    assert resumed.history == trainer.history
    assert task.finalize_model(initial_state, resumed).id == task.finalize_model(initial_state, trainer).id


@pytest.mark.slow
def test_classifier_learns_and_is_calibrated():
    task = build_task(step_count=50, batch_size=8, validation_dataset=generate_plane_dataset(10, seed=1))
    initial_state = task.prepare_initial_state(CPU)
    trainer = task.create_trainer(initial_state, CPU)
    list(trainer.run_steps())
    manifest = task.finalize_model(initial_state, trainer).manifest
    assert manifest.accuracy[0].accuracy >= 0.9
    assert manifest.temperature < 1


def test_fingerprint_covers_pixels_labels_and_teacher():
    task = build_task(step_count=1, batch_size=1)
    variants = [
        replace(task, dataset=generate_plane_dataset(12, seed=1)),
        replace(task, dataset=replace(task.dataset, plane_names=task.dataset.plane_names[::-1])),
        replace(task, teacher_model=build_random_classifier()),
    ]
    assert len({variant.fingerprint for variant in [task, *variants]}) == 4
    assert build_task(step_count=1, batch_size=1).fingerprint == task.fingerprint


def test_teacher_schedule_follows_step_count_and_seed():
    recipe = CLASSIFIER_RECIPES["planes-distilled"]
    schedule = recipe.schedule.model_copy(update={"step_count": 2 * recipe.schedule.step_count, "seed": 5})
    teacher_schedule = recipe.with_schedule(schedule).teacher.schedule
    assert teacher_schedule.step_count == 2 * recipe.teacher.schedule.step_count
    assert teacher_schedule.seed == 5
