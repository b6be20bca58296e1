"""Move a plane classifier's early batch norm statistics toward a site's, without gradients.

The statistics of later layers describe the mix of planes. Taken from a site that lacks a class, they would push its
images into that class. Those of early layers describe the scanner's texture and gray levels.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pipeline.data.decoders.dispatch import read_image
from pipeline.inference.plane_classifier import preprocess_pane
from pipeline.models.artifact import ClassifierModel
from pipeline.models.loading import load_classifier, serialize_weights
from pipeline.models.normalization import normalize_pixels
from pipeline.training.adaptation.classifier.scores import compute_logits, compute_plane_confidence

logger = logging.getLogger(__name__)

_STATISTICS_IMAGE_COUNT = 32
_COMPARISON_IMAGE_COUNT = 100
# The stored statistics come from augmented images, and later layers expect some of that variance.
_SITE_STATISTICS_WEIGHT = 0.4


def calibrate_classifier(model: ClassifierModel, image_paths: Sequence[Path], device: torch.device) -> ClassifierModel:
    """Return `model` with blended statistics if they separate the planes better, and otherwise `model` itself."""
    blended_model = blend_batch_norm_statistics(model, image_paths[:_STATISTICS_IMAGE_COUNT], device)

    def measure_plane_confidence(candidate: ClassifierModel) -> float:
        panes = map(read_image, image_paths[:_COMPARISON_IMAGE_COUNT])
        return float(compute_plane_confidence(compute_logits(candidate, panes, device)).mean())

    if measure_plane_confidence(blended_model) <= measure_plane_confidence(model):
        return model
    logger.info("Keeping the classifier's blended batch norm statistics")
    return blended_model


@torch.no_grad()
def blend_batch_norm_statistics(
    model: ClassifierModel, image_paths: Sequence[Path], device: torch.device
) -> ClassifierModel:
    """Return a copy of `model` whose early statistics are a weighted mean of its own and those of `image_paths`."""
    classifier = load_classifier(model, device)
    early_stages = classifier.network.get_early_stages()
    for module in early_stages.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train()
            module.momentum = _SITE_STATISTICS_WEIGHT
    inputs = [preprocess_pane(read_image(path), model.manifest.architecture) for path in image_paths]
    batch = torch.from_numpy(np.stack(inputs))[:, None].to(device).float()
    early_stages(normalize_pixels(batch))
    return replace(model, weights=serialize_weights(classifier))
