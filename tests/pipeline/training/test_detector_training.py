import io
import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torchvision

from pipeline.core.errors import ConfigError, DataError
from pipeline.models.layers.backbone import ResNetFPN
from pipeline.models.loading import load_detector
from pipeline.models.provenance import AdaptationConfig, Schedule
from pipeline.models.registry import open_model
from pipeline.training.adaptation.aats import create_aats_trainer
from pipeline.training.checkpoint_directory import InitialState
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.pretrained import load_pretrained_weights
from pipeline.training.recipes import RECIPES, select_default_recipe
from pipeline.training.supervised import SupervisedObjective
from pipeline.training.supervised_task import SupervisedTask
from pipeline.training.trainer import StepLosses, Trainer
from tests.support.detections import has_same_weights

CPU = torch.device("cpu")
SCHEDULE = Schedule(step_count=6, batch_size=2, learning_rate=1e-3, ema_fraction=0.5)


def create_supervised_trainer(dataset_directory, model, seed=0):
    recipe = RECIPES["quick"].model_copy(update={"schedule": SCHEDULE.model_copy(update={"seed": seed})})
    return SupervisedTask(recipe, load_detection_dataset(dataset_directory)).create_trainer(InitialState(model), CPU)


def create_adaptation_trainer(dataset_directory, model):
    image_paths = sorted((dataset_directory / "images").iterdir())
    config = AdaptationConfig(schedule=SCHEDULE)
    return create_aats_trainer(load_detector(model, CPU), image_paths, model.manifest, config)


def copy_with_edited_labels(dataset_directory, output_directory, edit_labels):
    shutil.copytree(dataset_directory, output_directory, dirs_exist_ok=True)
    coco = json.loads((dataset_directory / "boxes.json").read_text())
    edit_labels(coco)
    (output_directory / "boxes.json").write_text(json.dumps(coco))
    return output_directory


@pytest.mark.slow
@pytest.mark.parametrize("create_trainer", [create_supervised_trainer, create_adaptation_trainer])
def test_resume_is_exact(create_trainer, synthetic_dataset, phantom):
    uninterrupted = create_trainer(synthetic_dataset, phantom)
    checkpoint = io.BytesIO()
    for _ in uninterrupted.run_steps():
        if uninterrupted.step == 3:
            torch.save(uninterrupted.state_dict(), checkpoint)

    resumed = create_trainer(synthetic_dataset, phantom)
    resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    assert list(resumed.run_steps()) == uninterrupted.history[3:]
    assert has_same_weights(resumed.teacher.network, uninterrupted.teacher.network)
    assert not has_same_weights(resumed.teacher.network, load_detector(phantom, CPU).network)


def test_one_stage_model_adapts_only_its_early_layers_with_every_loss(synthetic_dataset):
    model = open_model("fetal-heart")
    # The synthetic hearts get few confident boxes.
    config = AdaptationConfig(schedule=SCHEDULE.model_copy(update={"step_count": 2}), score_threshold=0.05)
    image_paths = sorted((synthetic_dataset / "images").iterdir())
    trainer = create_aats_trainer(load_detector(model, CPU), image_paths, model.manifest, config)

    metrics, _ = trainer.run_steps()

    assert min(metrics[name] for name in ("class", "box", "usr", "gma_nodes", "pseudo_labels")) > 0
    parent_parameters = dict(load_detector(model, CPU).network.named_parameters())
    changed_layers = {
        ".".join(name.split(".")[:3])
        for name, parameter in trainer.teacher.network.named_parameters()
        if not parameter.allclose(parent_parameters[name], atol=1e-6) and ".blocks." in name
    }
    assert changed_layers == {"backbone.blocks.0", "backbone.blocks.1"}


@pytest.mark.parametrize(
    ("model_name", "expected_recipe"), [(None, "small"), ("phantom", "small"), ("fetal-heart", "light-rotated")]
)
def test_default_recipe_suits_the_initial_model(model_name, expected_recipe):
    assert select_default_recipe(model_name and open_model(model_name).manifest) == expected_recipe


def test_seed_determines_losses(synthetic_dataset, phantom):
    def run_first_step(seed):
        return next(create_supervised_trainer(synthetic_dataset, phantom, seed).run_steps())

    assert run_first_step(seed=0) == run_first_step(seed=0) != run_first_step(seed=1)


def test_fine_tuning_keeps_compatible_weights_and_credit(synthetic_dataset, phantom):
    class_names = phantom.manifest.class_names
    original_weights = safetensors.torch.load(phantom.weights)
    dataset = load_detection_dataset(synthetic_dataset)

    def find_reinitialized_layers(dataset_class_names):
        remapped = replace(dataset, annotations=dataset.annotations.remap_classes(dataset_class_names))
        task = SupervisedTask(
            RECIPES["quick"], remapped.with_class_order(class_names), credit="Ours", initial_model=phantom
        )
        model = task.prepare_initial_state(CPU).model
        assert model.manifest.credit == f"Ours. Started from model {phantom.id}. {phantom.manifest.credit}"
        weights = safetensors.torch.load(model.weights)
        changed_keys = [key for key in weights if not torch.equal(weights[key].float(), original_weights[key].float())]
        return model.manifest.class_names, {key.split(".")[1] for key in changed_keys}

    assert find_reinitialized_layers(class_names[::-1]) == (class_names, set())
    assert find_reinitialized_layers(class_names[:2]) == (class_names[:2], {"box_predictor"})


def test_training_record_keeps_released_keys():
    record = json.loads(RECIPES["hardened"].to_record(image_count=9).model_dump_json())
    assert record == {
        "images": 9,
        "pretrained": "timm/resnet18.tv_in1k",
        "schedule": {
            "steps": 6000,
            "batch": 4,
            "optimiser": "adamw",
            "learning_rate": 8e-4,
            "weight_decay": 0.05,
            "average_over": 0.05,
            "seed": 0,
        },
        "canvas_hw": [320, 416],
        "zoom_range": [0.55, 1.35],
        "most_degrees": 20,
        "poor_share": 0.45,
        "omitted_share": 0.5,
    }


@pytest.mark.slow
def test_loader_processes_do_not_change_losses(synthetic_dataset, phantom):
    recipe = RECIPES["quick"].model_copy(update={"degradation_probability": 0.5, "occlusion_probability": 0.5})

    def run_with_loaders(loader_count):
        objective = SupervisedObjective(load_detection_dataset(synthetic_dataset), recipe, CPU, loader_count)
        return list(Trainer(load_detector(phantom, CPU), objective, SCHEDULE).run_steps())

    assert run_with_loaders(0) == run_with_loaders(1)


def test_nan_losses_change_no_weights_and_stop_the_run(synthetic_dataset, phantom, monkeypatch):
    trainer = create_supervised_trainer(synthetic_dataset, phantom)
    compute_losses = trainer.objective.compute_losses

    def compute_nan_losses(trainer):
        return StepLosses({"box": compute_losses(trainer).terms["box"] * torch.nan})

    monkeypatch.setattr(trainer.objective, "compute_losses", compute_nan_losses)
    with pytest.raises(ConfigError, match="not finite for 5 consecutive steps"):
        list(trainer.run_steps())
    original_network = load_detector(phantom, CPU).network
    assert has_same_weights(trainer.student.network, original_network)
    assert has_same_weights(trainer.teacher.network, original_network)


def test_images_without_boxes_are_negative_examples(synthetic_dataset, phantom, tmp_path):
    directory = copy_with_edited_labels(
        synthetic_dataset, tmp_path, lambda coco: coco.update(annotations=coco["annotations"][:1])
    )
    history = list(create_supervised_trainer(directory, phantom).run_steps())
    assert any(metrics["box"] == 0 and metrics["class"] > 0 for metrics in history)
    assert not any("not_finite" in metrics for metrics in history)


@pytest.mark.parametrize(
    ("edit_labels", "message"),
    [
        (lambda coco: coco["images"][1].update(file_name="gone.png"), "gone.png: the image was not found"),
        (lambda coco: coco["images"][1].update(width=100), "scan-0001.png: labeled as 100x420"),
        (lambda coco: coco["annotations"][0].update(bbox=[900, 0, 5, 5]), "scan-0000.png: a box lies outside"),
        (lambda coco: coco.update(annotations=[]), "contains no boxes"),
    ],
)
def test_dataset_errors_name_the_file(edit_labels, message, synthetic_dataset, tmp_path):
    with pytest.raises(DataError, match=message):
        load_detection_dataset(copy_with_edited_labels(synthetic_dataset, tmp_path, edit_labels))


def test_pretrained_backbone_treats_grayscale_as_three_equal_channels(tmp_path):
    original = torchvision.models.resnet18().eval()
    safetensors.torch.save_file(original.state_dict(), tmp_path / "model.safetensors")
    backbone = ResNetFPN("resnet18-slim", 8)
    backbone.load_pretrained(load_pretrained_weights(str(tmp_path)))
    grayscale = torch.rand(1, 1, 32, 32)
    torch.testing.assert_close(backbone.resnet.conv1(grayscale), original.conv1(grayscale.expand(1, 3, 32, 32)))
    assert has_same_weights(backbone.resnet.layer3, original.layer3)
    with pytest.raises(ConfigError, match="do not match"):
        ResNetFPN("resnet34", 8).load_pretrained(original.state_dict())


@pytest.mark.parametrize(
    ("initial_name", "plane", "expected_plane"),
    [("phantom", None, "four-chamber"), ("phantom", "abdomen", "abdomen"), ("fetal-head", None, None)],
)
def test_plane_is_inherited_only_for_the_same_anatomy(initial_name, plane, expected_plane, synthetic_dataset):
    initial_model = open_model(initial_name, "four-chamber" if initial_name == "phantom" else None)
    recipe = RECIPES["quick"].model_copy(update={"architecture": initial_model.manifest.architecture})
    task = SupervisedTask(recipe, load_detection_dataset(synthetic_dataset), initial_model=initial_model, plane=plane)
    assert task.prepare_initial_state(CPU).model.manifest.plane == expected_plane
