"""Methods that adapt a model to a scanner: AATS and its ablations, two baselines, and an oracle that has labels."""

import json
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from benchmarks.cross_scanner.results import AATS, ORACLE
from benchmarks.cross_scanner.transfers import Fold
from pipeline.core.detections import Detections
from pipeline.data.decoders.dispatch import read_image
from pipeline.data.reader import FileReader
from pipeline.data.sources import create_input_source
from pipeline.inference.transforms import render_view
from pipeline.inference.views import build_views
from pipeline.models.artifact import Model
from pipeline.models.device import select_device
from pipeline.models.loading import load_detector, serialize_weights
from pipeline.models.provenance import AdaptationConfig, Schedule
from pipeline.training.adaptation.calibration import recalibrate_batch_norm
from pipeline.training.adaptation.config import ADAPTATION_RECIPES
from pipeline.training.adaptation.split import ImageSplit, select_images
from pipeline.training.adaptation.task import AdaptationTask
from pipeline.training.checkpoint_directory import InitialState
from pipeline.training.mixed_precision import encode_with_autocast
from pipeline.training.recipes import RECIPES
from pipeline.training.supervised import SupervisedObjective
from pipeline.training.trainer import Trainer

BATCH_NORM = "batch norm"
_TENT = "TENT"

# Overrides of the default recipe, with the keys that a model's manifest has under `adaptation.settings`.
_SELF_TRAINING_OVERRIDES: dict[str, dict[str, Any]] = {
    "mean teacher": {"usr": False, "gma": False},
    "with USR": {"gma": False},
    "with GMA": {"usr": False},
    AATS: {},
    "GMA node loss only": {"usr": False, "alignment_weight": 0},
    "GMA alignment loss only": {"usr": False, "node_weight": 0},
}
# Candidates that test the gate: one too short to learn anything, and two that are degraded on purpose.
GATE_TEST_OVERRIDES: dict[str, dict[str, Any]] = {
    "two steps": {"calibrate": False, "schedule": {"steps": 2}},
    "high learning rate": {"calibrate": False, "learning": "all", "schedule": {"steps": 30, "learning_rate": 0.02}},
    "high threshold": {"calibrate": False, "learning": "all", "threshold": 0.97, "schedule": {"steps": 30}},
}
ADAPTATION_METHODS = [BATCH_NORM, _TENT, *_SELF_TRAINING_OVERRIDES, ORACLE]

_TENT_BATCH_SIZE = 4
_TENT_LEARNING_RATE = 1e-4
_ORACLE_SCHEDULE = Schedule(step_count=250, batch_size=4, learning_rate=3e-4, ema_fraction=0.12)


class Candidate(NamedTuple):
    """An adapted model. Methods without a gate are always accepted."""

    model: Model
    is_accepted: bool = True


def adapt_model(method: str, parent: Model, fold: Fold, seed: int) -> Candidate:
    """Adapt `parent` to a fold.

    Args:
        method: One of `ADAPTATION_METHODS` or `GATE_TEST_OVERRIDES`, or a JSON object of overrides like theirs.
        parent: The source model.
        fold: The target scanner's images.
        seed: Seeds the order of the images and the augmentation.
    """
    if method == ORACLE:
        return Candidate(_fine_tune_with_labels(parent, fold, seed))
    split = _split_unlabeled_images(fold)
    if method == BATCH_NORM:
        return Candidate(_adapt_batch_norm(parent, split))
    if method == _TENT:
        return Candidate(_adapt_with_tent(parent, split, seed))
    return _self_train(AdaptationTask(parent, split, _build_config(method, seed)), fold, seed)


def _split_unlabeled_images(fold: Fold) -> ImageSplit:
    listing = create_input_source(fold.unlabeled_directory).list_files()
    with FileLock(fold.cache_directory / "lock"), closing(FileReader(listing.source)) as reader:
        return select_images(listing.files, reader.open_file, reader.sample_panes, fold.cache_directory / "selected")


def _build_config(method: str, seed: int) -> AdaptationConfig:
    named_overrides = _SELF_TRAINING_OVERRIDES | GATE_TEST_OVERRIDES
    overrides = named_overrides[method] if method in named_overrides else json.loads(method)
    defaults = ADAPTATION_RECIPES["default"].model_dump()
    schedule = defaults["schedule"] | overrides.get("schedule", {}) | {"seed": seed}
    return AdaptationConfig.model_validate(defaults | overrides | {"schedule": schedule})


def _self_train(task: AdaptationTask, fold: Fold, seed: int) -> Candidate:
    device = select_device()
    # The initial state depends only on `calibrate`, so seeds and methods share it.
    state_directory = fold.cache_directory / f"initial-state-{task.config.calibrate}"
    with FileLock(f"{state_directory}.lock"):
        if not InitialState.is_saved(state_directory):
            task.prepare_initial_state(device).save(state_directory)

    torch.manual_seed(seed)
    initial_state = InitialState.from_directory(state_directory)
    trainer = task.create_trainer(initial_state, device)
    list(trainer.run_steps())
    model = task.finalize_model(initial_state, trainer)
    record = model.manifest.adaptation
    return Candidate(model, is_accepted=record is not None and record.gate.accepted)


def _adapt_batch_norm(parent: Model, split: ImageSplit) -> Model:
    no_detections = [Detections.empty()] * len(split.training_paths)
    detector = load_detector(parent, select_device())
    detector = recalibrate_batch_norm(detector, parent.manifest, split.training_paths, no_detections)
    return Model(parent.manifest, serialize_weights(detector))


def _adapt_with_tent(parent: Model, split: ImageSplit, seed: int) -> Model:
    """TENT (Wang et al., 2021): one epoch that minimizes the RoI class entropy over the batch-norm parameters."""
    device = select_device()
    detector = load_detector(parent, device)
    network = detector.network.requires_grad_(False)
    norm_layers = nn.ModuleList(module for module in network.modules() if isinstance(module, nn.BatchNorm2d))
    norm_layers.train().requires_grad_(True)
    optimizer = torch.optim.Adam(norm_layers.parameters(), _TENT_LEARNING_RATE)

    class_logits: list[Tensor] = []
    classifier = network.get_submodule("roi_heads.box_predictor.cls_score")
    classifier.register_forward_hook(lambda module, inputs, output: class_logits.append(output))

    image_order = np.random.default_rng(seed).permutation(len(split.training_paths))
    for batch_indices in np.array_split(image_order, len(image_order) // _TENT_BATCH_SIZE):
        batch = []
        for index in batch_indices:
            image = read_image(split.training_paths[index])
            (view,) = build_views("single", image.shape, parent.manifest.preprocessing)
            batch.append(render_view(torch.tensor(image, device=device), view))
        detector.detect(encode_with_autocast(detector, batch))
        entropy = torch.distributions.Categorical(logits=class_logits.pop()).entropy().mean()
        optimizer.zero_grad()
        entropy.backward()
        optimizer.step()
    return Model(parent.manifest, serialize_weights(detector))


def _fine_tune_with_labels(parent: Model, fold: Fold, seed: int) -> Model:
    """Use the parent's training geometry, without occlusion augmentation, since only AP50 matters for the oracle."""
    training_record = parent.manifest.training
    overrides: dict[str, Any] = {"preprocessing": parent.manifest.preprocessing, "occlusion_probability": 0}
    for field in {"canvas_hw", "zoom_range"} & training_record.model_fields_set:
        overrides[field] = getattr(training_record, field)
    recipe = RECIPES["small"].model_copy(update=overrides)

    device = select_device()
    student = load_detector(parent, device)
    objective = SupervisedObjective(fold.load_oracle_dataset(), recipe, device, loader_count=0)
    trainer = Trainer(student, objective, _ORACLE_SCHEDULE.model_copy(update={"seed": seed}))
    list(trainer.run_steps())
    return Model(parent.manifest, serialize_weights(trainer.teacher))
