"""Read Pascal VOC annotations: one XML file for each image."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from pipeline.core.class_names import normalize_class_name
from pipeline.core.geometry import SizeHW
from pipeline.data.annotations.files import list_visible_files, read_annotation_bytes, read_name_list
from pipeline.data.annotations.subsets import SubsetReaders, group_names_by_directory, parse_subset_name
from pipeline.data.annotations.types import (
    AnnotationSet,
    BoxRow,
    BoxXYXY,
    ImageAnnotation,
    InvalidAnnotationsError,
    Subset,
    build_ground_truth,
    clean_class_name,
    enclose_rotated_box,
)
from pipeline.data.decoders.file_types import get_file_type_by_suffix

_ANNOTATION_DIRECTORY_NAMES = ("annotations", "labels")
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
_SUBSET_LIST_DIRECTORY = "ImageSets/Main"


@dataclass(frozen=True)
class _VocObject:
    class_name: str
    box_xyxy: BoxXYXY
    is_difficult: bool


@dataclass(frozen=True)
class _VocDocument:
    size_hw: SizeHW | None
    objects: list[_VocObject]


def find_voc_subsets(directory: Path) -> SubsetReaders:
    """Read every XML file below `directory`, and divide them by the lists in `ImageSets/Main` or by directory.

    A file's own name identifies its image.

    Coordinates are used as written, as labeling tools intend, without the original VOC's one-based offset.

    Raises:
        InvalidAnnotationsError: If any file is not a valid VOC annotation.
    """
    # The original archives unpack to `VOCdevkit/VOC2012`.
    nested_list_directories = list(directory.glob(f"*/{_SUBSET_LIST_DIRECTORY}"))
    if len(nested_list_directories) == 1 and not parse_subset_name(nested_list_directories[0].parts[-3]):
        directory = nested_list_directories[0].parents[1]
    documents: dict[str, _VocDocument] = {}
    errors = []
    for path in list_visible_files(directory):
        if path.suffix.lower() != ".xml":
            continue
        relative_path = path.relative_to(directory)
        try:
            documents[_get_image_name(relative_path)] = _parse_document(path)
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            errors.append(f"{relative_path}: {error}")
    if errors:
        raise InvalidAnnotationsError(directory, errors)

    # Spellings with the same key are one class, which takes the first spelling in sorted order.
    spellings = {voc_object.class_name for document in documents.values() for voc_object in document.objects}
    name_by_key: dict[str, str] = {}
    for spelling in sorted(spellings):
        name_by_key.setdefault(normalize_class_name(spelling), spelling)
    class_keys = sorted(name_by_key)
    class_names = tuple(name_by_key[key] for key in class_keys)

    dataset_root = directory.parent if directory.name.lower() in _ANNOTATION_DIRECTORY_NAMES else directory

    def build_subset(names: list[str]) -> AnnotationSet:
        # CVAT lists an image without objects, but may write no XML file for it.
        background = _VocDocument(None, [])
        images = tuple(_build_annotation(name, documents.get(name, background), class_keys) for name in names)
        return AnnotationSet(dataset_root, class_names, images)

    names_by_subset = _read_subset_lists(dataset_root / _SUBSET_LIST_DIRECTORY) or group_names_by_directory(documents)
    return {subset: partial(build_subset, names) for subset, names in names_by_subset.items()}


def _read_subset_lists(directory: Path) -> dict[Subset | None, list[str]]:
    """Return the image names of each subset. `trainval.txt` supplies the training images if `train.txt` is absent."""
    names_by_subset: dict[Subset | None, list[str]] = {}
    trainval_names = []
    for path in sorted(directory.glob("*.txt")):
        subset = parse_subset_name(path.stem)
        if subset:
            names_by_subset.setdefault(subset, []).extend(_read_image_names(path))
        elif path.stem.lower() == "trainval":
            trainval_names = _read_image_names(path)
    if not names_by_subset.get("train"):
        validation_names = set(names_by_subset.get("val", ()))
        names_by_subset["train"] = [name for name in trainval_names if name not in validation_names]
    return {subset: sorted(set(names)) for subset, names in names_by_subset.items() if names}


def _read_image_names(list_path: Path) -> list[str]:
    paths = map(PureWindowsPath, read_name_list(list_path))
    return [(path.with_suffix("") if get_file_type_by_suffix(path.suffix) else path).as_posix() for path in paths]


def _get_image_name(relative_path: Path) -> str:
    """Strip the suffix, and a leading directory such as `Annotations`."""
    parts = relative_path.with_suffix("").parts
    if len(parts) > 1 and parts[0].lower() in _ANNOTATION_DIRECTORY_NAMES:
        parts = parts[1:]
    return "/".join(parts)


def _build_annotation(image_name: str, document: _VocDocument, class_keys: list[str]) -> ImageAnnotation:
    object_rows: list[BoxRow] = []
    difficult_rows: list[BoxRow] = []
    for voc_object in document.objects:
        label = class_keys.index(normalize_class_name(voc_object.class_name))
        rows = difficult_rows if voc_object.is_difficult else object_rows
        rows.append((*voc_object.box_xyxy, label))
    return ImageAnnotation(
        name=image_name,
        size_hw=document.size_hw,
        boxes=build_ground_truth(object_rows),
        crowd_boxes=build_ground_truth(difficult_rows),
    )


def _parse_document(path: Path) -> _VocDocument:
    root = ElementTree.fromstring(read_annotation_bytes(path))
    if root.tag != "annotation":
        raise ValueError("the file is XML, but not a Pascal VOC annotation")
    objects = [_parse_object(element, position) for position, element in enumerate(root.findall("object"), start=1)]
    height = round(_parse_float(root, "size/height", default="0"))
    width = round(_parse_float(root, "size/width", default="0"))
    return _VocDocument((height, width) if height and width else None, objects)


def _parse_object(element: ElementTree.Element, position: int) -> _VocObject:
    (x0, y0, x1, y1), degrees = _parse_rotated_box(element)
    class_name = clean_class_name(element.findtext("name", ""))
    if not class_name:
        raise ValueError(f"object {position} has no name")
    if x1 <= x0 or y1 <= y0:
        raise ValueError(f"object {position} has a box with no area")
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return _VocObject(class_name, enclose_rotated_box((x0, y0, x1, y1), degrees), is_difficult)


def _parse_rotated_box(element: ElementTree.Element) -> tuple[BoxXYXY, float]:
    """Return the box before its rotation, and the angle in degrees, as CVAT or roLabelImg writes them."""
    if element.find("bndbox") is None and element.find("robndbox") is not None:
        x, y, width, height, radians = (_parse_float(element, f"robndbox/{tag}") for tag in _ROTATED_BOX_TAGS)
        return (x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(radians)
    x0, y0, x1, y1 = (_parse_float(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    return (x0, y0, x1, y1), _parse_float(element, "attributes/attribute[name='rotation']/value", default="0")


def _parse_float(element: ElementTree.Element, child_path: str, default: str = "") -> float:
    try:
        value = float(element.findtext(child_path) or default)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{child_path} is missing or is not a number")
    return value
