"""Find the images and label files of a YOLO dataset, as Ultralytics, Darknet, Roboflow and CVAT arrange them."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from pipeline.core.errors import DataError
from pipeline.data.annotations.files import is_existing_path, list_visible_files, read_annotation_bytes, read_name_list
from pipeline.data.annotations.subsets import parse_subset_name
from pipeline.data.decoders.file_types import get_file_type_by_suffix

_NON_LABEL_STEMS = ("classes", "readme", "license", "notes", "trainval")
_LABEL_ROW_PATTERN = re.compile(rb"\s*\d+(?:[ \t]+[-+.\deE]+){4}")


class YoloItem(NamedTuple):
    """One image and its label file.

    Attributes:
        stem_path: The absolute path of the image, without its suffix.
        image_path: None if the image is absent, as it may be in an evaluation.
        label_path: None for a background image.
    """

    stem_path: Path
    image_path: Path | None
    label_path: Path | None


def is_yolo_label_file(path: Path) -> bool:
    """Test whether `path` is a text file other than a class list, a subset list or a readme."""
    if path.suffix.lower() != ".txt":
        return False
    stem = path.stem.lower()
    # Roboflow writes README.dataset.txt and README.roboflow.txt.
    if stem not in _NON_LABEL_STEMS and not stem.startswith("readme.") and parse_subset_name(stem) is None:
        return True
    # An image may have such a name too.
    return _LABEL_ROW_PATTERN.match(read_annotation_bytes(path).removeprefix(BOM_UTF8)) is not None


def list_directory_items(directory: Path) -> list[YoloItem]:
    """List the images below `directory`, and the label files that have no image. It may be either side's directory."""
    if (directory / "labels").is_dir():
        image_directory = directory / "images"
        label_directory = directory / "labels"
    else:
        image_directory = _find_parallel_directory(directory, "labels", "images")
        label_directory = _find_parallel_directory(directory, "images", "labels")

    images = [path for path in list_visible_files(image_directory) if get_file_type_by_suffix(path.suffix) is not None]
    items = [_build_item(path) for path in images]
    claimed_paths = {item.label_path for item in items}
    for label_path in list_visible_files(label_directory):
        if label_path not in claimed_paths and is_yolo_label_file(label_path):
            relative_path = label_path.relative_to(label_directory).with_suffix("")
            stem_path = image_directory / _replace_directory(relative_path, "labels", "images")
            # DICOM files often have no suffix.
            items.append(YoloItem(stem_path, stem_path if stem_path.is_file() else None, label_path))
    return items


def list_entry_items(entry: str, base_directories: Sequence[Path]) -> list[YoloItem]:
    """List the items of a subset's entry in `data.yaml`: a directory, a text file of image paths, or one image.

    Raises:
        DataError: If the entry does not exist.
    """
    for path in iter_path_candidates(entry, base_directories):
        if path.suffix.lower() == ".txt" and is_existing_path(path):
            return list_file_items(path, base_directories)
        if is_existing_path(path) and path.is_file():
            return [_build_item(path)]
        if is_existing_path(path) or is_existing_path(_replace_directory(path, "images", "labels")):
            return list_directory_items(path)
    raise DataError(f"the dataset's YAML file names {entry}, which was not found in {base_directories[0]}")


def list_file_items(list_path: Path, base_directories: Sequence[Path]) -> list[YoloItem]:
    """List the images that a text file names, one on each line.

    Raises:
        DataError: If no line has an image or a label file.
    """
    directories = [list_path.parent, *base_directories]
    items = []
    missing_lines = []
    for line in read_name_list(list_path):
        candidates = map(_build_item, iter_path_candidates(line, directories))
        item = next((item for item in candidates if item.image_path or item.label_path), None)
        if item is None:
            missing_lines.append(line)
            item = _build_item(list_path.parent / PureWindowsPath(line).as_posix())
        items.append(item)
    if missing_lines and len(missing_lines) == len(items):
        raise DataError(f"{list_path}: no listed image or its label file was found; the first is {missing_lines[0]}")
    return items


def iter_path_candidates(text: str, base_directories: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths that `text` may mean, the most literal first.

    Datasets keep the paths of the machine that wrote them, and CVAT prefixes `data/`, so leading directories are
    dropped one at a time. One that names a subset is never dropped: that could select another subset's images.
    """
    text = PureWindowsPath(text).as_posix()
    directories = list(dict.fromkeys(base_directories))
    # Roboflow writes `../train/images` for a directory beside the YAML file.
    for spelling in dict.fromkeys((text.removeprefix("../"), text)):
        yield from (directory / spelling for directory in directories)
    parts = text.split("/")
    subset_indices = [index for index, part in enumerate(parts) if parse_subset_name(part)]
    last_start = subset_indices[-1] if subset_indices else len(parts) - 1
    for start in range(1, last_start + 1):
        yield from (directory.joinpath(*parts[start:]) for directory in directories)


def _build_item(image_path: Path) -> YoloItem:
    has_image_suffix = get_file_type_by_suffix(image_path.suffix) is not None
    stem_path = image_path.with_suffix("") if has_image_suffix else image_path
    label_candidates = (
        Path(f"{base_path}{suffix}")
        for path in (stem_path, image_path)
        for base_path in (_replace_directory(path, "images", "labels"), path)
        for suffix in (".txt", ".TXT")
    )
    label_path = next(filter(is_existing_path, label_candidates), None)
    return YoloItem(stem_path, image_path if is_existing_path(image_path) else None, label_path)


def _replace_directory(path: Path, old_name: str, new_name: str) -> Path:
    """Apply YOLO's rule that `images/val` corresponds to `labels/val`, to the last `old_name` in `path`."""
    parts = list(path.parts)
    for index in reversed(range(len(parts))):
        if parts[index] == old_name:
            parts[index] = new_name
            break
    return Path(*parts)


def _find_parallel_directory(directory: Path, old_name: str, new_name: str) -> Path:
    parallel_directory = _replace_directory(directory, old_name, new_name)
    return parallel_directory if parallel_directory.is_dir() else directory
