"""Detect the format of box annotations, and read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.core.errors import DataError
from pipeline.data.annotations.coco import COCO_FILE_NAME, read_coco
from pipeline.data.annotations.export_sources import EXPORT_SOURCES_FILE_NAME, read_export_sources
from pipeline.data.annotations.files import list_visible_files
from pipeline.data.annotations.subsets import (
    Purpose,
    SubsetReaders,
    choose_subset,
    parse_subset_in_path,
    parse_subset_in_stem,
    parse_subset_name,
)
from pipeline.data.annotations.types import AnnotationSet, Subset
from pipeline.data.annotations.voc import find_voc_subsets
from pipeline.data.annotations.yolo import YAML_SUFFIXES, find_yolo_subsets
from pipeline.data.annotations.yolo_layout import is_yolo_label_file
from pipeline.storage.paths import Location, is_local, open_local_copy

ANNOTATION_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".names", ".xml", ".csv")

_OTHER_COCO_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


def read_annotations(path: Path, purpose: Purpose = "training", subset: Subset | None = None) -> AnnotationSet:
    """Read COCO, YOLO or Pascal VOC annotations. No image is opened.

    Args:
        path: A COCO file, a YOLO dataset's YAML file, or a directory with annotations of one format.
        purpose: Selects the subset, if there are several: `train`, or for evaluation `val` and otherwise `test`.
        subset: Overrides that selection.

    Raises:
        DataError: If the format cannot be determined, the subset is absent, or the annotations are invalid.
        ConfigError: If a YOLO dataset's YAML file is invalid.
    """
    readers = _find_subsets(path)
    selected_subset = subset or choose_subset(readers, purpose)
    if selected_subset not in readers:
        available_names = ", ".join(filter(None, readers)) or "none"
        raise DataError(f"{path} has no {subset or purpose} subset; its subsets are: {available_names}")
    return replace(readers[selected_subset](), subset=selected_subset)


def has_validation_subset(path: Path) -> bool:
    """Test whether the labels have a validation subset besides their training subset."""
    return {"train", "val"} <= _find_subsets(path).keys()


def _find_subsets(path: Path) -> SubsetReaders:
    if path.is_dir():
        return _find_directory_subsets(path)
    suffix = path.suffix.lower()
    if suffix in (".txt", ".xml"):
        raise DataError(f"{path} labels at most one image; pass the directory that contains all label files")
    if suffix in YAML_SUFFIXES:
        return find_yolo_subsets(path)
    return {None: partial(read_coco, path)}


def _find_directory_subsets(directory: Path) -> SubsetReaders:
    export_sources = read_export_sources(directory)
    if export_sources is None and (directory / COCO_FILE_NAME).is_file():
        return _find_coco_subsets(directory, [directory / COCO_FILE_NAME])

    paths = list_visible_files(directory)
    json_paths = [path for path in paths if path.suffix.lower() == ".json"]
    if export_sources is not None:
        # An export has two copies of the model's boxes. A file with corrections takes precedence over both.
        coco_paths = [path for path in json_paths if path.name != EXPORT_SOURCES_FILE_NAME]
        edited_paths = [path for path in coco_paths if not export_sources.is_unedited(path)]
        if coco_paths:
            return _find_coco_subsets(directory, edited_paths or coco_paths[-1:])

    has_voc = any(path.suffix.lower() == ".xml" for path in paths)
    is_image_directory = "images" in directory.absolute().parts[-2:]
    has_yolo = is_image_directory or any(is_yolo_label_file(path) for path in paths)
    coco_paths = [path for path in json_paths if path.parent in (directory, directory / "annotations")]
    if not coco_paths and not has_voc:
        # Roboflow writes a COCO file into the directory of each subset.
        coco_paths = [
            path for path in json_paths if path.parent.parent == directory and parse_subset_name(path.parent.name)
        ]

    if has_voc and not coco_paths:
        return find_voc_subsets(directory)
    # Label Studio writes notes.json beside its YOLO `labels` directory.
    has_yolo_layout = (directory / "labels").is_dir() or (directory / "data.yaml").is_file()
    if has_yolo and not has_voc and (not coco_paths or has_yolo_layout):
        return find_yolo_subsets(directory)
    if has_voc:
        raise _create_ambiguity_error(directory)
    if coco_paths:
        return _find_coco_subsets(directory, coco_paths)
    if has_yolo_layout:
        return find_yolo_subsets(directory)
    raise DataError(f"{directory} contains no COCO, YOLO or Pascal VOC labels")


def _find_coco_subsets(directory: Path, paths: list[Path]) -> SubsetReaders:
    # COCO and CVAT put captions and keypoints beside the boxes.
    paths = [path for path in paths if not path.name.startswith(_OTHER_COCO_TASK_PREFIXES)] or paths
    if len(paths) == 1:
        return {None: partial(read_coco, paths[0])}
    readers = {
        parse_subset_in_path(path.relative_to(directory)) or parse_subset_in_stem(path.stem): partial(read_coco, path)
        for path in paths
    }
    if None in readers or len(readers) < len(paths):
        raise _create_ambiguity_error(directory)
    return readers


def _create_ambiguity_error(directory: Path) -> DataError:
    return DataError(f"{directory} contains several sets of labels; pass the COCO file, or the directory of one set")


@contextmanager
def open_local_annotations(location: Location, *, with_images: bool) -> Iterator[Path]:
    """Provide an annotation file or directory as a local path. A file on S3 is downloaded with its directory.

    Args:
        location: The annotation file or directory.
        with_images: Whether to download the images too.

    Raises:
        StorageError: If the download fails.
    """
    if is_local(location):
        yield location
        return

    def should_download(key: str) -> bool:
        return with_images or key.lower().endswith(ANNOTATION_SUFFIXES)

    is_file = location.name.lower().endswith(ANNOTATION_SUFFIXES)
    remote_directory = location.parent if is_file else location
    with open_local_copy(remote_directory, should_download) as local_directory:
        yield local_directory / location.name if is_file else local_directory
