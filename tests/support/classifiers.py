"""Small plane classifiers and plane-labeled datasets."""

import numpy as np
import torch
from PIL import Image

from pipeline.models.artifact import Model
from pipeline.models.classifier.manifest import ClassifierArchitecture, ClassifierManifest
from pipeline.models.loading import build_classifier, serialize_weights
from pipeline.models.registry import list_bundled_models
from pipeline.training.classification.dataset import ClassificationDataset
from tests.support.speckle import generate_speckle

BUNDLED_DETECTORS = [name for name in list_bundled_models() if name != "plane-classifier"]
SMALL_ARCHITECTURE = ClassifierArchitecture(input_hw=(64, 64))


def build_random_classifier(**manifest_fields):
    torch.manual_seed(0)
    manifest = ClassifierManifest(architecture=SMALL_ARCHITECTURE, **manifest_fields)
    return Model(manifest, serialize_weights(build_classifier(manifest)))


def generate_plane_dataset(image_count, seed=0):
    """Alternate a bright bar, labeled `femur`, with a dark disk, labeled `abdomen`."""
    y, x = np.mgrid[-48:48, -64:64]
    panes = []
    for index in range(image_count):
        pane = generate_speckle((96, 128), level=90, seed=seed * image_count + index).copy()
        if index % 2:
            pane[np.hypot(x, y) < 26] = 0
        else:
            pane[(abs(x) < 40) & (abs(y) < 6)] = 255
        panes.append(pane)
    return ClassificationDataset(tuple(panes), ("femur", "abdomen") * (image_count // 2))


def write_plane_dataset(directory, image_count, seed=0):
    """Write `images/` and `plane_labels.csv`, and return `directory`."""
    (directory / "images").mkdir(parents=True)
    dataset = generate_plane_dataset(image_count, seed)
    lines = ["file_name,plane"]
    for index, (pane, plane_name) in enumerate(zip(dataset.panes, dataset.plane_names, strict=True)):
        Image.fromarray(pane).save(directory / "images" / f"{index}.png")
        lines.append(f"{index}.png,{plane_name}")
    (directory / "plane_labels.csv").write_text("\n".join(lines))
    return directory
