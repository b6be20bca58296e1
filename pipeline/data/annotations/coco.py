"""Read and write box annotations in COCO format."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError, field_validator

from pipeline.core.class_names import normalize_class_name
from pipeline.core.detections import Detections
from pipeline.core.errors import DataError
from pipeline.core.geometry import FloatArray, SizeHW
from pipeline.core.schema import format_validation_error
from pipeline.data.annotations.files import read_annotation_bytes
from pipeline.data.annotations.types import (
    AnnotationSet,
    BoxRow,
    ImageAnnotation,
    InvalidAnnotationsError,
    build_ground_truth,
    clean_class_name,
    enclose_rotated_box,
    is_valid_class_name,
)

COCO_FILE_NAME = "boxes.json"
"""The annotation file of the datasets that sonofleet writes. In a directory, it takes precedence over other files."""

_SCORE_DECIMALS = 3
# Ids may be integers or strings. Zero-padded to this width, the integers sort numerically.
_ID_SORT_WIDTH = 20
# Datumaro, which CVAT exports with, writes this placeholder.
_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]
_BACKGROUND_CATEGORY_NAMES = ("_background_", "__background__")
_POLYGONS = TypeAdapter(list[list[FiniteFloat]])
# Some tools write a box's four corners as its polygon, which says nothing about the object's shape.
_MIN_VERTEX_COUNT = 5


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: int = 0
    height: int = 0
    frame: NonNegativeInt = 0
    """An extension to COCO: the frame index, if the file is a clip."""


class _CvatAttributes(BaseModel):
    occluded: Any = None
    """CVAT writes this attribute on every shape."""
    rotation: FiniteFloat = 0


class _CocoAnnotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False
    ignore: bool = False
    """Converters from Pascal VOC write `difficult` here."""
    segmentation: Any = None
    attributes: _CvatAttributes = _CvatAttributes()

    @field_validator("attributes", mode="before")
    @classmethod
    def ignore_other_attributes(cls, value: Any) -> Any:
        """Other tools write a list under this key."""
        return value if isinstance(value, dict) else {}


class _CocoCategory(BaseModel):
    id: int | str
    name: str
    supercategory: Any = None


class _CocoDocument(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]
    licenses: Any = None


def read_coco(path: Path) -> AnnotationSet:
    """Read a COCO JSON file. Ids are compared as text, so `1` and `"1"` are the same id.

    Raises:
        InvalidAnnotationsError: If an id is duplicated or undefined, or a box has no area.
        DataError: If the file is unreadable, or is not COCO JSON.
    """
    document = _parse_document(path)
    errors = _find_duplicate_keys(document)
    errors += [
        f"category {category.id} has the name {category.name!r}, which is empty or has control characters"
        for category in document.categories
        if not is_valid_class_name(category.name)
    ]
    class_names, label_by_category_id = _index_categories(_list_object_categories(document))
    is_crowd_flags = _find_crowd_annotations(document)
    file_name_by_image_id = {str(image.id): image.file_name for image in document.images}

    object_rows: dict[str, list[BoxRow]] = defaultdict(list)
    crowd_rows: dict[str, list[BoxRow]] = defaultdict(list)
    outlines: dict[str, list[FloatArray | None]] = defaultdict(list)
    for index, annotation in enumerate(document.annotations):
        image_id = str(annotation.image_id)
        if image_id not in file_name_by_image_id:
            errors.append(f"annotations[{index}] has image_id {image_id}, which is not in images")
            continue
        error_prefix = f"{file_name_by_image_id[image_id]}: annotations[{index}]"
        label = label_by_category_id.get(str(annotation.category_id))
        x, y, width, height = annotation.bbox
        if label is None:
            errors.append(f"{error_prefix} has category_id {annotation.category_id}, which is not in categories")
        elif width <= 0 or height <= 0:
            errors.append(f"{error_prefix} has a box with no area; bbox is [x, y, width, height]")
        else:
            # The `bbox` of a mask or polygon already encloses the rotated shape.
            degrees = 0 if _has_segmentation(annotation) else annotation.attributes.rotation
            rows = crowd_rows if is_crowd_flags[index] else object_rows
            rows[image_id].append((*enclose_rotated_box((x, y, x + width, y + height), degrees), label))
            if not is_crowd_flags[index]:
                outlines[image_id].append(_parse_outline(annotation))
    if errors:
        raise InvalidAnnotationsError(path, errors)

    images = tuple(
        ImageAnnotation(
            name=PureWindowsPath(image.file_name).as_posix(),
            size_hw=(image.height, image.width) if image.height and image.width else None,
            boxes=build_ground_truth(object_rows[str(image.id)]),
            crowd_boxes=build_ground_truth(crowd_rows[str(image.id)]),
            frame_index=image.frame,
            outlines=tuple(outlines[str(image.id)]),
        )
        for image in document.images
    )
    return AnnotationSet(path, class_names, images)


def _parse_document(path: Path) -> _CocoDocument:
    try:
        return _CocoDocument.model_validate(json.loads(read_annotation_bytes(path)))
    except ValidationError as error:
        raise DataError(f"{path} is not a COCO label file: {format_validation_error(error)}") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not Unicode text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from error


def _find_duplicate_keys(document: _CocoDocument) -> list[str]:
    """Return an error message for each id or file name that occurs more than once."""

    def describe_duplicates(field_name: str, keys: Iterable[str]) -> list[str]:
        return [f"the {field_name} {key} is listed more than once" for key, count in Counter(keys).items() if count > 1]

    frame_names = [
        f"{image.file_name} (frame {image.frame})" if image.frame else image.file_name for image in document.images
    ]
    return [
        *describe_duplicates("image id", (str(image.id) for image in document.images)),
        *describe_duplicates("file_name", frame_names),
        *describe_duplicates("category id", (str(category.id) for category in document.categories)),
    ]


def _has_segmentation(annotation: _CocoAnnotation) -> bool:
    return bool(annotation.segmentation) and annotation.segmentation != [[]]


def _parse_outline(annotation: _CocoAnnotation) -> FloatArray | None:
    """Return the vertices of all polygons, as fractions of their bounds. A mask or a malformed polygon gives None."""
    try:
        coordinates = [value for polygon in _POLYGONS.validate_python(annotation.segmentation) for value in polygon]
        points_xy = np.reshape(coordinates, (-1, 2))
    except ValueError:
        return None
    if len(points_xy) < _MIN_VERTEX_COUNT or not np.ptp(points_xy, axis=0).all():
        return None
    return np.asarray((points_xy - points_xy.min(axis=0)) / np.ptp(points_xy, axis=0))


def _find_crowd_annotations(document: _CocoDocument) -> list[bool]:
    """Tell true crowds from single objects that were drawn as masks, on which CVAT sets `iscrowd` too."""
    annotations = document.annotations
    is_from_cvat = document.licenses == _DATUMARO_LICENSES or any(
        annotation.attributes.occluded is not None for annotation in annotations
    )
    object_category_ids = {str(annotation.category_id) for annotation in annotations if not annotation.iscrowd}

    def is_crowd(annotation: _CocoAnnotation) -> bool:
        # Scripts that reduce a CVAT file to boxes keep the flag. COCO requires a mask of a crowd, and a class that
        # consisted of crowds alone could be neither trained nor scored.
        is_plausible = _has_segmentation(annotation) or str(annotation.category_id) in object_category_ids
        return annotation.ignore or (annotation.iscrowd and is_plausible and not is_from_cvat)

    return [is_crowd(annotation) for annotation in annotations]


def _list_object_categories(document: _CocoDocument) -> list[_CocoCategory]:
    """Omit the categories without annotations that are no class: Roboflow's root, and labelme's background."""
    used_ids = {str(annotation.category_id) for annotation in document.annotations}
    categories = document.categories
    child_counts = Counter(str(category.supercategory) for category in categories)

    def is_placeholder(category: _CocoCategory) -> bool:
        is_own_parent = category.supercategory == category.name
        return child_counts[category.name] > is_own_parent or category.name in _BACKGROUND_CATEGORY_NAMES

    return [category for category in categories if str(category.id) in used_ids or not is_placeholder(category)]


def _index_categories(categories: Sequence[_CocoCategory]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names, and the label of each category id. Categories with the same name are one class."""
    class_names: list[str] = []
    label_by_key: dict[str, int] = {}
    label_by_category_id = {}
    # detectron2 numbers classes in the order of their ids too.
    for category in sorted(categories, key=lambda category: str(category.id).zfill(_ID_SORT_WIDTH)):
        key = normalize_class_name(category.name)
        if key not in label_by_key:
            label_by_key[key] = len(class_names)
            class_names.append(clean_class_name(category.name))
        label_by_category_id[str(category.id)] = label_by_key[key]
    return tuple(class_names), label_by_category_id


class CocoWriter:
    """Builds a COCO document one image at a time. Image, annotation and category ids count from 1.

    Args:
        class_names: The names that the boxes' labels index.
        description: The value of `info.description`.
        decimals: The precision of `bbox` and `area`.
        include_scores: Whether each annotation gets a `score`, as predictions do.
    """

    def __init__(
        self, class_names: Sequence[str], description: str, *, decimals: int = 2, include_scores: bool = False
    ) -> None:
        self._class_names = class_names
        self._description = description
        self._decimals = decimals
        self._include_scores = include_scores
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    @property
    def image_count(self) -> int:
        """The number of images added so far."""
        return len(self._images)

    def add_image(
        self, file_name: str, size_hw: SizeHW, boxes: Detections, extra_fields: Mapping[str, Any] | None = None
    ) -> None:
        """Add an image with its boxes in pixels. `extra_fields` are added to the image's record."""
        image_id = len(self._images) + 1
        height, width = size_hw
        image = {"id": image_id, "file_name": file_name, "height": height, "width": width}
        self._images.append({**image, **(extra_fields or {})})

        boxes_xywh = np.hstack([boxes.xyxy[:, :2], boxes.sizes_wh]).round(self._decimals).tolist()
        scores = boxes.scores.round(_SCORE_DECIMALS).tolist()
        for box_xywh, score, label in zip(boxes_xywh, scores, boxes.labels.tolist(), strict=True):
            _, _, box_width, box_height = box_xywh
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": label + 1,
                "bbox": box_xywh,
                "area": round(box_width * box_height, self._decimals),
                "iscrowd": 0,
                "segmentation": [],
            }
            if self._include_scores:
                annotation["score"] = score
            self._annotations.append(annotation)

    def to_json(self) -> str:
        """Serialize the document. The caller writes this text and the image files."""
        document = {
            "info": {"description": self._description},
            "images": self._images,
            "annotations": self._annotations,
            "categories": [{"id": label + 1, "name": name} for label, name in enumerate(self._class_names)],
        }
        return json.dumps(document)
