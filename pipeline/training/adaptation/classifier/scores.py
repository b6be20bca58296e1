"""A plane classifier's outputs on a site's images, and the label-free statistics that adaptation reads from them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from pipeline.core.geometry import FloatArray, GrayImage
from pipeline.core.planes import OTHER_PLANE, PLANE_NAMES
from pipeline.data.decoders.dispatch import read_image
from pipeline.inference.plane_classifier import PlaneClassifier
from pipeline.models.artifact import ClassifierModel

OTHER_LABEL = PLANE_NAMES.index(OTHER_PLANE)

_TILES_PER_SIDE = 6


def compute_logits(model: ClassifierModel, panes: Iterable[GrayImage], device: torch.device) -> FloatArray:
    """Return (panes, classes) logits, divided by the temperature."""
    # Quantization would add noise to the small differences that the gate measures.
    classifier = PlaneClassifier.from_model(model, "float32", device)
    return np.concatenate([classifier.compute_logits([pane]) for pane in panes]) / model.manifest.temperature


def compute_other_log_odds(logits: FloatArray) -> FloatArray:
    """Return each image's log-odds of `other` against all remaining classes."""
    return logits[:, OTHER_LABEL] - logsumexp(np.delete(logits, OTHER_LABEL, axis=1), axis=1)


def compute_confidence(logits: FloatArray) -> FloatArray:
    """Return each image's highest class probability."""
    return softmax(logits, axis=1).max(axis=1)


def compute_plane_confidence(logits: FloatArray) -> FloatArray:
    """Return each image's highest class probability, given that it is not `other`.

    A classifier that cannot read a scanner's images is confident of `other`, which this does not reward.
    """
    return compute_confidence(np.delete(logits, OTHER_LABEL, axis=1))


def read_mirrored_image(path: Path) -> GrayImage:
    """Read an image, and flip it horizontally."""
    return np.fliplr(read_image(path))


def shuffle_tiles(pane: GrayImage) -> GrayImage:
    """Destroy the anatomy, and keep the scanner's texture, gray levels and overlays. The result's class is `other`."""
    if min(pane.shape) < _TILES_PER_SIDE:
        return pane
    height, width = np.array(pane.shape) // _TILES_PER_SIDE * _TILES_PER_SIDE
    rows = np.vsplit(pane[:height, :width], _TILES_PER_SIDE)
    tiles = np.random.default_rng(0).permutation([tile for row in rows for tile in np.hsplit(row, _TILES_PER_SIDE)])
    return np.vstack([np.hstack(list(row_tiles)) for row_tiles in np.split(tiles, _TILES_PER_SIDE)])
