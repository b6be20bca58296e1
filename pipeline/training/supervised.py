"""The supervised objective: detection losses on augmented views of labeled images."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage, Window
from pipeline.inference.adaptive_tta import estimate_training_scale
from pipeline.inference.transforms import render_view
from pipeline.inference.views import compute_base_scale
from pipeline.models.detector import Detector
from pipeline.training.augmentation.degradation import apply_scanner_degradation
from pipeline.training.augmentation.geometric import (
    project_crowd_boxes,
    project_visible_boxes,
    render_rotated_view,
    sample_free_rotation,
    sample_training_view,
)
from pipeline.training.augmentation.occlusion import occlude_structures
from pipeline.training.augmentation.photometric import apply_ultrasound_augmentation
from pipeline.training.dataset import DetectionDataset
from pipeline.training.mixed_precision import encode_with_autocast
from pipeline.training.recipes import Recipe
from pipeline.training.sampler import StepSampler
from pipeline.training.trainer import StepLosses, Trainer

type _Sample = tuple[GrayImage, Detections, Detections]
"""An augmented view, its targets and its crowd boxes."""
type _Batch = list[_Sample]

_MAX_LOADER_COUNT = 8
_NORMALIZED_ZOOM_RANGE = (0.75, 1.2)


class SupervisedObjective:
    """An `Objective` that trains a detector on box labels.

    Args:
        dataset: The labeled images.
        recipe: Supplies the preprocessing and the augmentation settings.
        device: The student's device.
        loader_count: The number of `DataLoader` worker processes that prefetch batches. By default, the idle CPU
            cores when training on CUDA, and none otherwise. It does not affect the results.
    """

    def __init__(
        self, dataset: DetectionDataset, recipe: Recipe, device: torch.device, loader_count: int | None = None
    ) -> None:
        self.auxiliary_modules = nn.Module()
        self._dataset = dataset
        self._recipe = recipe
        self._device = device
        self._loader_count = _get_default_loader_count(device) if loader_count is None else loader_count
        self._batches: Iterator[_Batch] | None = None

    def __len__(self) -> int:
        return len(self._dataset.list_epoch_panes())

    def compute_losses(self, trainer: Trainer[Detector]) -> StepLosses:
        """Compute the student's detection losses on the next batch."""
        # The loader starts lazily, because its first step is known only after a checkpoint has been restored.
        if self._batches is None:
            self._batches = self._start_loader(trainer)
        images, targets, crowd_boxes = zip(*next(self._batches), strict=True)
        views = [torch.from_numpy(image).to(self._device, non_blocking=True).float() for image in images]
        features = encode_with_autocast(trainer.student, views)
        return StepLosses(trainer.student.compute_losses(features, targets, crowd_boxes))

    def _start_loader(self, trainer: Trainer[Detector]) -> Iterator[_Batch]:
        loader = DataLoader(
            _AugmentedBatchDataset(self._dataset, self._recipe, trainer.sampler),
            batch_size=None,
            sampler=range(trainer.step, trainer.schedule.step_count),
            collate_fn=list,
            num_workers=self._loader_count,
            # With any other start method, the loader processes outlive a killed training worker.
            multiprocessing_context="spawn" if self._loader_count else None,
            # The loader draws its base seed from this generator. Drawing it from the global one would shift the
            # random stream of the first step after a resume.
            generator=torch.Generator(),
        )
        return iter(loader)


class _AugmentedBatchDataset(Dataset[_Batch]):
    """Maps a step index to that step's augmented views and their targets."""

    def __init__(self, dataset: DetectionDataset, recipe: Recipe, sampler: StepSampler) -> None:
        self._dataset = dataset
        self._recipe = recipe
        self._sampler = sampler
        self._labeled_panes = dataset.list_epoch_panes()
        needs_structures = recipe.normalized_scale_probability > 0
        self._structures = dataset.compute_structures(recipe.preprocessing) if needs_structures else ()

    def __getitem__(self, step: int) -> _Batch:
        rng = self._sampler.create_rng(step)
        recipe = self._recipe
        if step < recipe.augmentation_warmup_fraction * recipe.schedule.step_count:
            recipe = recipe.model_copy(update={"degradation_probability": 0, "occlusion_probability": 0})
        indices = self._sampler.get_batch_indices(step)
        return [self._load_sample(rng, recipe, *self._labeled_panes[index]) for index in indices]

    def _load_sample(self, rng: np.random.Generator, recipe: Recipe, image_index: int, pane: Window) -> _Sample:
        image, boxes = self._dataset.load_pane(image_index, pane)
        outlines = self._dataset.get_pane_outlines(image_index, pane)
        crowd_boxes = self._dataset.get_pane_crowd_boxes(image_index, pane)
        view = sample_training_view(
            rng,
            image.shape,
            boxes,
            recipe.preprocessing,
            self._select_zoom_range(rng, image, boxes),
            recipe.canvas_hw,
            recipe.max_rotation_degrees,
        )
        # An option that a recipe does not use draws no random number, which keeps that recipe's seeded runs.
        if recipe.free_rotation_probability and rng.random() < recipe.free_rotation_probability:
            view = sample_free_rotation(rng, view, outlines)
            augmented = render_rotated_view(image, view)
            crowd_boxes = project_crowd_boxes(view, crowd_boxes)
        else:
            augmented = render_view(torch.from_numpy(image), view)
            crowd_boxes = view.to_view(crowd_boxes)
        targets = project_visible_boxes(view, boxes, outlines)
        if rng.random() < recipe.occlusion_probability:
            augmented, targets = occlude_structures(rng, augmented, targets, recipe.flat_fill_probability)
        if recipe.canvas_hw is not None:
            if rng.random() < recipe.degradation_probability:
                augmented = apply_scanner_degradation(rng, augmented)
            else:
                augmented = apply_ultrasound_augmentation(rng, augmented)
        return augmented.round().byte().numpy(), targets, crowd_boxes

    def _select_zoom_range(self, rng: np.random.Generator, image: GrayImage, boxes: Detections) -> tuple[float, float]:
        recipe = self._recipe
        if not recipe.normalized_scale_probability:
            return recipe.zoom_range
        training_scale = estimate_training_scale(boxes, self._structures)
        if training_scale is None or rng.random() >= recipe.normalized_scale_probability:
            return recipe.zoom_range
        zoom = training_scale / compute_base_scale(image.shape, recipe.preprocessing)
        min_factor, max_factor = _NORMALIZED_ZOOM_RANGE
        return zoom * min_factor, zoom * max_factor


def _get_default_loader_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return min(torch.get_num_threads() - 1, _MAX_LOADER_COUNT)
