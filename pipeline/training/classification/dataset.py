"""Images with plane classes. Every image is decoded and validated on loading, before any training starts."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.core.geometry import GrayImage, crop_image
from pipeline.core.planes import PLANE_NAMES
from pipeline.data.annotations.plane_classes import read_plane_classes
from pipeline.data.annotations.types import InvalidAnnotationsError
from pipeline.data.decoders.dispatch import read_frame
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.training.dataset import resolve_image_paths

MAX_STORED_SIDE_PX = 320
"""Panes are held in memory at no more than this size, a quarter more than the default network's input."""


@dataclass(frozen=True)
class ClassificationDataset:
    """The largest pane of each image, with its plane. The two fields are parallel."""

    panes: tuple[GrayImage, ...]
    plane_names: tuple[str, ...]

    @classmethod
    def from_datasets(cls, datasets: Sequence[Self]) -> Self:
        """Concatenate `datasets`."""
        panes = tuple(pane for dataset in datasets for pane in dataset.panes)
        return cls(panes, tuple(name for dataset in datasets for name in dataset.plane_names))

    def __len__(self) -> int:
        return len(self.panes)

    @property
    def labels(self) -> np.ndarray:
        """Each image's index in `PLANE_NAMES`."""
        return np.array([PLANE_NAMES.index(name) for name in self.plane_names])

    def count_images(self) -> dict[str, int]:
        """Return the number of images of each of `PLANE_NAMES`."""
        counts = Counter(self.plane_names)
        return {name: counts[name] for name in PLANE_NAMES}


def list_labeled_images(labels_path: Path, allowed_planes: Collection[str] = PLANE_NAMES) -> dict[Path, str]:
    """Read a `plane_labels.csv`, and return the plane of each image by path.

    Raises:
        DataError: The file is unreadable, or has no header or no rows.
        InvalidAnnotationsError: Rows are invalid, or images are missing. All are listed.
    """
    planes_by_name = read_plane_classes(labels_path, allowed_planes)
    paths_by_name = resolve_image_paths(labels_path, list(planes_by_name))
    missing_names = [name for name in planes_by_name if name not in paths_by_name]
    if missing_names:
        errors = [f"{name}: the image was not found in the labels' directory or below it" for name in missing_names]
        raise InvalidAnnotationsError(labels_path, errors)
    return {paths_by_name[name]: plane for name, plane in planes_by_name.items()}


def load_classification_dataset(source: Path, planes_by_path: Mapping[Path, str]) -> ClassificationDataset:
    """Decode labeled images, and reduce their panes to `MAX_STORED_SIDE_PX`.

    Args:
        source: The label file or the directory, for the error message.
        planes_by_path: The plane of each image.

    Raises:
        InvalidAnnotationsError: Images are unreadable. All are listed.
    """
    panes = tuple(reduce_pane(pane) for pane in iter_largest_panes(source, planes_by_path))
    return ClassificationDataset(panes, tuple(planes_by_path.values()))


def iter_largest_panes(source: Path, paths: Collection[Path]) -> Iterator[GrayImage]:
    """Yield the largest pane of each file's first frame, at full size. Unreadable files raise at the end."""
    errors = []
    for path in paths:
        try:
            image, regions = read_frame(path)
        except InputError as error:
            errors.append(f"{path.name}: {error}")
        else:
            yield max((crop_image(image, pane) for pane in locate_panes_or_whole_frame(image, regions)), key=np.size)
    if errors:
        raise InvalidAnnotationsError(source, errors)


def reduce_pane(pane: GrayImage) -> GrayImage:
    """Return a copy of `pane` whose longer side is at most `MAX_STORED_SIDE_PX`."""
    image = Image.fromarray(pane)
    image.thumbnail((MAX_STORED_SIDE_PX, MAX_STORED_SIDE_PX), Image.Resampling.BICUBIC, reducing_gap=None)
    return np.asarray(image)
