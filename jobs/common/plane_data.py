"""The DATA arguments of `sonofleet train` that label planes.

Function-level imports keep `--help` fast.
"""

import argparse
import glob
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.common.arguments import parse_local_path, parse_location_argument
from pipeline.core.errors import DataError
from pipeline.core.planes import match_plane_name
from pipeline.storage.paths import Location, translate_io_errors

if TYPE_CHECKING:
    from pipeline.training.classification.dataset import ClassificationDataset


@dataclass(frozen=True)
class SinglePlaneImages:
    """The argument `PLANE=IMAGES`: local images that all show one plane."""

    plane_name: str
    pattern: Path
    """A directory, a file or a glob pattern."""

    def __str__(self) -> str:
        return f"{self.plane_name}={self.pattern}"


type DataArgument = Location | SinglePlaneImages


def parse_data_argument(text: str) -> DataArgument:
    """Argument type for `PLANE=IMAGES`, a local path or an `s3://` URL."""
    prefix, separator, pattern = text.partition("=")
    plane_name = match_plane_name(prefix) if separator else None
    if plane_name is None:
        return parse_location_argument(text)
    return SinglePlaneImages(plane_name, parse_local_path(pattern))


def has_only_plane_classes(data: DataArgument) -> bool:
    """Return whether `data` labels planes and not boxes."""
    from pipeline.data.annotations.files import list_visible_files
    from pipeline.data.annotations.loading import open_local_annotations
    from pipeline.data.annotations.yolo_layout import is_yolo_label_file

    if isinstance(data, SinglePlaneImages):
        return True
    labels_location = _get_labels_location(data)
    with translate_io_errors(data, "read"):
        if not labels_location.is_file():
            return False
    if labels_location == data:
        return True
    with open_local_annotations(data, with_images=False) as directory:
        paths = list_visible_files(directory)
        return not any(path.suffix.lower() in (".json", ".xml") or is_yolo_label_file(path) for path in paths)


def load_plane_data(arguments: list[DataArgument]) -> "ClassificationDataset":
    """Decode the images of all `arguments`, in order.

    Raises:
        DataError: An argument has no plane labels or no images, or its labels or images are invalid.
    """
    from pipeline.training.classification.dataset import ClassificationDataset

    return ClassificationDataset.from_datasets([_load_argument(argument) for argument in arguments])


def require_box_locations(arguments: list[DataArgument]) -> list[Location]:
    """Return the datasets of a run that trains a detector."""
    locations = [argument for argument in arguments if not isinstance(argument, SinglePlaneImages)]
    if len(locations) < len(arguments):
        raise argparse.ArgumentTypeError("a detector is trained on DATA with box labels, not on PLANE=IMAGES")
    return locations


def _load_argument(data: DataArgument) -> "ClassificationDataset":
    from pipeline.data.annotations.loading import open_local_annotations
    from pipeline.training.classification.dataset import list_labeled_images, load_classification_dataset

    if isinstance(data, SinglePlaneImages):
        return load_classification_dataset(data.pattern, dict.fromkeys(list_images(data.pattern), data.plane_name))
    with open_local_annotations(_get_labels_location(data), with_images=True) as labels_path:
        if not labels_path.is_file():
            raise DataError(f"{data} has no plane labels; give a plane_labels.csv, its directory, or PLANE=IMAGES")
        return load_classification_dataset(labels_path, list_labeled_images(labels_path))


def _get_labels_location(data: Location) -> Location:
    from pipeline.data.annotations.plane_classes import PLANE_CLASSES_FILENAME

    return data if data.suffix.lower() == ".csv" else data / PLANE_CLASSES_FILENAME


def list_images(pattern: Path) -> list[Path]:
    """List the files that `pattern` matches, and those below the directories that it matches, but no label files."""
    from pipeline.data.annotations.files import list_visible_files
    from pipeline.data.annotations.loading import ANNOTATION_SUFFIXES

    matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207
    paths = [path for match in matches for path in (list_visible_files(match) if match.is_dir() else [match])]
    image_paths = [path for path in paths if path.suffix.lower() not in ANNOTATION_SUFFIXES]
    if not image_paths:
        raise DataError(f"{pattern} matches no images")
    return image_paths
