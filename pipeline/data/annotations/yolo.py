"""Read YOLO annotations: one text file for each image, and one file of class names."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt

from pipeline.core.errors import DataError
from pipeline.data.annotations.files import is_existing_path, read_annotation_text, read_name_list
from pipeline.data.annotations.subsets import SubsetReaders, group_names_by_directory, parse_subset_name
from pipeline.data.annotations.types import (
    AnnotationSet,
    ImageAnnotation,
    InvalidAnnotationsError,
    Subset,
    build_ground_truth,
    clean_class_name,
    is_valid_class_name,
)
from pipeline.data.annotations.yolo_layout import (
    YoloItem,
    is_yolo_label_file,
    iter_path_candidates,
    list_directory_items,
    list_entry_items,
    list_file_items,
)
from pipeline.data.annotations.yolo_rows import ParsedLabelFile, parse_label_file
from pipeline.storage.yaml_loader import load_yaml

YAML_SUFFIXES = (".yaml", ".yml")

_CLASS_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names", "classes.names")

type _ItemListers = dict[Subset | None, Callable[[], list[YoloItem]]]


class _DatasetConfig(BaseModel):
    """An Ultralytics `data.yaml`. The subsets are extra keys, because CVAT spells them as its user did."""

    model_config = ConfigDict(extra="allow")
    names: list[str] | dict[int, str]
    path: str | None = None
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None


def find_yolo_subsets(path: Path) -> SubsetReaders:
    """Find the subsets of a YOLO dataset. Its boxes are normalized, and an image without a label file is background.

    Args:
        path: The dataset's YAML file or directory, `labels` or `images`, or the directory of one subset.

    Raises:
        DataError: If the class names are missing or invalid.
        ConfigError: If the YAML file is invalid.
    """
    # `..` would hide the directory names that relate images to labels.
    path = Path(os.path.abspath(path))  # noqa: PTH100
    directory = path if path.is_dir() else path.parent
    config_path = _find_class_names_file(directory) if path.is_dir() else path
    config = _read_config(config_path)
    class_names = _validate_class_names(config, config_path)

    listers = _find_configured_subsets(config, config_path) if config_path.parent == directory else {}
    listers = listers or _find_listed_subsets(directory) or _find_directory_subsets(directory)
    keypoint_value_count = math.prod(config.kpt_shape) if config.kpt_shape else 0
    return {
        subset: partial(_read_items, list_items, directory, class_names, keypoint_value_count)
        for subset, list_items in listers.items()
    }


def _find_configured_subsets(config: _DatasetConfig, config_path: Path) -> _ItemListers:
    base_directories = [config_path.parent]
    if config.path:
        root_candidates = filter(is_existing_path, iter_path_candidates(config.path, base_directories))
        base_directories.insert(0, next(root_candidates, config_path.parent))

    entries_by_subset: dict[Subset | None, list[str]] = {}
    for key, value in (config.model_extra or {}).items():
        subset = parse_subset_name(key)
        if subset is None or not value:
            continue
        entries = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) for entry in entries):
            raise DataError(f"{config_path}: {key} must be a path or a list of paths")
        entries_by_subset.setdefault(subset, []).extend(entries)

    def list_items(entries: list[str]) -> list[YoloItem]:
        return [item for entry in entries for item in list_entry_items(entry, base_directories)]

    return {subset: partial(list_items, entries) for subset, entries in entries_by_subset.items()}


def _find_listed_subsets(directory: Path) -> _ItemListers:
    """Find Darknet's lists, such as `train.txt` and `valid.txt`. A single list divides nothing, and is not used."""
    listers: _ItemListers = {}
    for path in sorted(directory.glob("*.txt")):
        subset = parse_subset_name(path.stem)
        if subset and not is_yolo_label_file(path) and read_name_list(path):
            listers[subset] = partial(list_file_items, path, [directory])
    return listers if len(listers) > 1 else {}


def _find_directory_subsets(directory: Path) -> _ItemListers:
    items = list_directory_items(directory)
    items_by_name: dict[str, list[YoloItem]] = {}
    for name, item in zip(_get_image_names(items, directory), items, strict=True):
        items_by_name.setdefault(name, []).append(item)

    def list_items(names: list[str]) -> list[YoloItem]:
        return [item for name in names for item in items_by_name[name]]

    return {subset: partial(list_items, names) for subset, names in group_names_by_directory(items_by_name).items()}


def _read_items(
    list_items: Callable[[], list[YoloItem]], directory: Path, class_names: tuple[str, ...], keypoint_value_count: int
) -> AnnotationSet:
    items = list_items()
    items_by_name: dict[str, YoloItem] = {}
    errors = []
    for name, item in zip(_get_image_names(items, directory), items, strict=True):
        first_path = items_by_name.setdefault(name, item).image_path
        if first_path and item.image_path and not first_path.samefile(item.image_path):
            errors.append(f"{name}: {first_path.name} and {item.image_path.name} would share one label file")

    images = []
    clipped_box_count = 0
    for name, item in sorted(items_by_name.items()):
        parsed = ParsedLabelFile()
        if item.label_path:
            parsed = parse_label_file(item.label_path, len(class_names), keypoint_value_count)
            errors += [f"{os.path.relpath(item.label_path, directory)}, {error}" for error in parsed.errors]
        clipped_box_count += parsed.clipped_box_count
        boxes = build_ground_truth(parsed.rows)
        images.append(ImageAnnotation(name, None, boxes, is_normalized=True, image_path=item.image_path))
    if errors:
        raise InvalidAnnotationsError(directory, errors)
    return AnnotationSet(directory, class_names, tuple(images), clipped_box_count)


def _get_image_names(items: Sequence[YoloItem], directory: Path) -> list[str]:
    """Return paths relative to `directory`, or to the common parent if any image lies outside it."""
    paths = [Path(os.path.normpath(item.stem_path)) for item in items]
    root = os.path.commonpath([directory, *(path.parent for path in paths)])
    return [path.relative_to(root).as_posix() for path in paths]


def _find_class_names_file(directory: Path) -> Path:
    label_directory = Path(*("labels" if part == "images" else part for part in directory.parts))
    for parent in (directory, directory / "labels", label_directory, label_directory.parent, *directory.parents[:2]):
        for file_name in _CLASS_NAME_FILES:
            if (parent / file_name).is_file():
                return parent / file_name
    raise DataError(f"the YOLO labels in {directory} have no class names; put data.yaml or classes.txt beside them")


def _read_config(path: Path) -> _DatasetConfig:
    if path.suffix.lower() in YAML_SUFFIXES:
        return load_yaml(path, _DatasetConfig)
    return _DatasetConfig(names=read_annotation_text(path).strip().splitlines())


def _validate_class_names(config: _DatasetConfig, path: Path) -> tuple[str, ...]:
    names = config.names
    if isinstance(names, dict):
        names = [names.get(label, "") for label in range(len(names))]
    names = [clean_class_name(name) for name in names]
    has_invalid_name = not all(map(is_valid_class_name, names))
    has_duplicate = len(set(names)) < len(names)
    if not names or has_invalid_name or has_duplicate:
        raise DataError(f"{path} must name each class once, in order from 0, with no gap")
    return tuple(names)
