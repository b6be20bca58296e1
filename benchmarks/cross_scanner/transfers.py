"""Transfers: a model, with adaptation and test images from a scanner that it was not trained on.

Derived images are cached on disk under file locks, since concurrent runs share them.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from benchmarks.common.simulated_scanners import SIMULATED_SCANNERS, simulate_scanner
from pipeline.data.decoders.dispatch import read_image
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.data.synthetic.datasets import SCANNERS, SOURCE_SCANNER, write_dataset
from pipeline.models.artifact import Model
from pipeline.models.registry import open_model
from pipeline.training.dataset import DetectionDataset, load_detection_dataset

# The bundled model, and the dataset's path in the data directory.
_REAL_TRANSFERS = {"philips": ("first-trimester", "first-trimester/philips"), "aloka": ("fetal-head", "head/aloka")}
_PHANTOM_TRANSFERS = {f"phantom-{name}": name for name in SCANNERS if name != SOURCE_SCANNER}
DEFAULT_TRANSFERS = [*_REAL_TRANSFERS, "old", "very-hazy", "echoing", "streaky", *_PHANTOM_TRANSFERS]

_ADAPTATION_IMAGE_COUNT = 160
_ORACLE_IMAGE_COUNT = 300
_PHANTOM_TEST_IMAGE_COUNT = 60
_PHANTOM_ADAPTATION_SEED = 2
_PHANTOM_TEST_SEED = 3
_UNLABELED_SUBDIRECTORY = "unlabeled"


@dataclass(frozen=True)
class Fold:
    """One split into adaptation and test images.

    Attributes:
        cache_directory: For files that runs on this fold share.
        load_oracle_dataset: Returns labeled target-domain images. Only the oracle may call it.
        test_dataset: The images on which every method is evaluated.
    """

    cache_directory: Path
    load_oracle_dataset: Callable[[], DetectionDataset]
    test_dataset: DetectionDataset

    @property
    def unlabeled_directory(self) -> Path:
        """The images to adapt on."""
        return self.cache_directory / _UNLABELED_SUBDIRECTORY


@dataclass(frozen=True)
class Transfer:
    """A source model and its folds. For a simulated scanner, `source_dataset` has the uncorrupted test images."""

    model: Model
    folds: list[Fold]
    source_dataset: DetectionDataset | None = None


def load_transfer(name: str, data_directory: Path, cache_directory: Path, split: str) -> Transfer:
    """Load a transfer, and write its derived images if they are not cached.

    Args:
        name: One of `DEFAULT_TRANSFERS` or `SIMULATED_SCANNERS`, or MODEL:DATASET.
        data_directory: The root of the public datasets.
        cache_directory: The root for derived images.
        split: The first-trimester split that a simulated scanner is tested on.
    """
    if name in SIMULATED_SCANNERS:
        model = open_model("first-trimester")
        fold_directory = cache_directory / model.id / f"{name}-{split}"
        return _load_simulated_transfer(name, model, data_directory / "first-trimester", fold_directory, split)
    if name in _PHANTOM_TRANSFERS:
        model = open_model("phantom")
        scanner_name = _PHANTOM_TRANSFERS[name]
        return _load_phantom_transfer(scanner_name, model, cache_directory / model.id / scanner_name)

    if name in _REAL_TRANSFERS:
        model_name, relative_path = _REAL_TRANSFERS[name]
        dataset_path = data_directory / relative_path
    else:
        model_name, dataset_name = name.split(":")
        dataset_path = Path(dataset_name)
    model = open_model(model_name)
    return _load_two_fold_transfer(model, dataset_path, cache_directory / model.id / dataset_path.name)


def _load_two_fold_transfer(model: Model, dataset_path: Path, cache_directory: Path) -> Transfer:
    """Two-fold cross-validation. The halves are contiguous in name order, to keep a patient's images together."""
    dataset = load_detection_dataset(dataset_path, model.manifest.class_names)
    name_order = np.argsort([image.name for image in dataset.annotations.images]).tolist()
    first_half = _select_images(dataset, name_order[: len(dataset) // 2])
    second_half = _select_images(dataset, name_order[len(dataset) // 2 :])

    def create_fold(index: int, adaptation_dataset: DetectionDataset, test_dataset: DetectionDataset) -> Fold:
        fold = Fold(cache_directory / str(index), lambda: adaptation_dataset, test_dataset)
        _write_images(adaptation_dataset.paths, None, fold.unlabeled_directory)
        return fold

    return Transfer(model, [create_fold(0, first_half, second_half), create_fold(1, second_half, first_half)])


def _load_simulated_transfer(
    scanner_name: str, model: Model, data_directory: Path, fold_directory: Path, split: str
) -> Transfer:
    class_names = model.manifest.class_names
    # Sorting by hash is a shuffle that is stable across machines.
    candidates = (data_directory / "ge-planes" / "images").iterdir()
    shuffled_paths = sorted(candidates, key=lambda path: hashlib.sha256(path.name.encode()).digest())
    _write_images(shuffled_paths[:_ADAPTATION_IMAGE_COUNT], scanner_name, fold_directory / _UNLABELED_SUBDIRECTORY)

    source_dataset = load_detection_dataset(data_directory / split, class_names)
    test_paths = _write_images(source_dataset.paths, scanner_name, fold_directory / "test")
    test_panes = tuple(locate_panes_or_whole_frame(read_image(path)) for path in test_paths)
    test_dataset = DetectionDataset(source_dataset.annotations, test_paths, test_panes)

    def load_oracle_dataset() -> DetectionDataset:
        training_dataset = load_detection_dataset(data_directory / "ge-train", class_names)
        subset = _select_images(training_dataset, range(_ORACLE_IMAGE_COUNT))
        return replace(subset, paths=_write_images(subset.paths, scanner_name, fold_directory / "oracle"))

    return Transfer(model, [Fold(fold_directory, load_oracle_dataset, test_dataset)], source_dataset)


def _load_phantom_transfer(scanner_name: str, model: Model, fold_directory: Path) -> Transfer:
    adaptation_directory = fold_directory / _UNLABELED_SUBDIRECTORY
    test_directory = fold_directory / "test"
    fold_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(fold_directory / "lock"):
        if not (adaptation_directory / "boxes.json").exists():
            write_dataset(adaptation_directory, scanner_name, _ADAPTATION_IMAGE_COUNT, _PHANTOM_ADAPTATION_SEED)
        if not (test_directory / "boxes.json").exists():
            write_dataset(test_directory, scanner_name, _PHANTOM_TEST_IMAGE_COUNT, _PHANTOM_TEST_SEED)
    test_dataset = load_detection_dataset(test_directory)
    return Transfer(model, [Fold(fold_directory, lambda: load_detection_dataset(adaptation_directory), test_dataset)])


def _select_images(dataset: DetectionDataset, indices: Sequence[int]) -> DetectionDataset:
    return DetectionDataset(
        replace(dataset.annotations, images=tuple(dataset.annotations.images[index] for index in indices)),
        tuple(dataset.paths[index] for index in indices),
        tuple(dataset.panes[index] for index in indices),
    )


def _write_images(paths: Sequence[Path], scanner_name: str | None, output_directory: Path) -> tuple[Path, ...]:
    """Write each image as a PNG named by its index, through the simulated scanner if there is one."""
    output_paths = tuple(output_directory / f"{index}.png" for index in range(len(paths)))
    output_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output_directory}.lock"):
        for index, (path, output_path) in enumerate(zip(paths, output_paths, strict=True)):
            if output_path.exists():
                continue
            image = read_image(path)
            if scanner_name:
                image = simulate_scanner(scanner_name, image, np.random.default_rng([len(paths), index]))
            Image.fromarray(image).save(output_path, compress_level=1)
    return output_paths
