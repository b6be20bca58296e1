"""The weakly augmented training view, which self-training and batch norm recalibration share."""

import numpy as np

from pipeline.core.detections import Detections
from pipeline.core.geometry import SizeHW
from pipeline.inference.views import View
from pipeline.models.detector import get_padded_size
from pipeline.models.manifest import Manifest
from pipeline.training.augmentation.geometric import sample_training_view

_ZOOM_RANGE = (0.7, 1.2)


def sample_weak_view(rng: np.random.Generator, image_hw: SizeHW, boxes: Detections, manifest: Manifest) -> View:
    """Sample a random crop, zoom, rotation and flip. Most crops contain `boxes`."""
    return sample_training_view(rng, image_hw, boxes, manifest.preprocessing, _ZOOM_RANGE, _get_canvas_size(manifest))


def _get_canvas_size(manifest: Manifest) -> SizeHW:
    """Return the size of the model's own training views if it is recorded, and otherwise a 4:3 canvas."""
    if manifest.training.canvas_hw is not None:
        return manifest.training.canvas_hw
    height = manifest.preprocessing.short_side_px
    return get_padded_size((height, height * 4 // 3))
