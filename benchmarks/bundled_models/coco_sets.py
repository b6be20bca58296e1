"""Select, extend and write the COCO files that the training stages read. Images are referenced, not copied."""

import csv
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.geometry import FloatArray


@dataclass(frozen=True)
class LabeledObject:
    """One annotation. `outline` has shape (N, 2), in image pixels."""

    class_name: str
    xyxy: Sequence[float]
    outline: FloatArray | None = None
    is_crowd: bool = False

    @classmethod
    def from_outline(cls, class_name: str, outline: FloatArray) -> "LabeledObject":
        return cls(class_name, [*outline.min(axis=0), *outline.max(axis=0)], outline)


@dataclass(frozen=True)
class LabeledFile:
    """One image with its annotations."""

    path: Path
    objects: list[LabeledObject] = field(default_factory=list)

    @property
    def patient(self) -> str:
        return get_patient_name(self.path)


def get_patient_name(path: Path) -> str:
    """Return the first part of a name such as Patient00001_Plane3_1_of_2.jpg."""
    return path.name.partition("_")[0]


def list_patients(*split_directories: Path) -> set[str]:
    """Return the patients that have an image in any of the splits."""
    return {get_patient_name(path) for directory in split_directories for path in (directory / "images").iterdir()}


def exclude_patients(files: Iterable[LabeledFile], patients: Collection[str]) -> list[LabeledFile]:
    return [file for file in files if file.patient not in patients]


def read_split(directory: Path) -> list[LabeledFile]:
    """Read the `boxes.json` of a split."""
    document = json.loads((directory / "boxes.json").read_bytes())
    class_names = {category["id"]: category["name"] for category in document["categories"]}
    files = {image["id"]: LabeledFile(directory / "images" / image["file_name"]) for image in document["images"]}
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        polygons = annotation.get("segmentation")
        outline = np.reshape(polygons[0], (-1, 2)) if polygons else None
        labeled_object = LabeledObject(class_names[annotation["category_id"]], (x, y, x + width, y + height), outline)
        files[annotation["image_id"]].objects.append(labeled_object)
    return list(files.values())


def list_plane_images(directory: Path, planes: Collection[str], scanner: str | None = None) -> list[LabeledFile]:
    """Return the images of `planes` in a split's `plane_labels.csv`, without annotations."""
    with (directory / "plane_labels.csv").open(encoding="utf-8", newline="") as labels_file:
        rows = [row for row in csv.DictReader(labels_file) if row["plane"] in planes]
    return [LabeledFile(directory / "images" / row["file_name"]) for row in rows if scanner in (None, row["scanner"])]


def sample_evenly(files: Sequence[LabeledFile], count: int) -> list[LabeledFile]:
    return [files[index] for index in np.linspace(0, len(files) - 1, min(count, len(files))).astype(int)]


def write_coco(path: Path, files: Sequence[LabeledFile], class_names: Sequence[str]) -> Path:
    """Write `files` as a COCO file with absolute image paths, and return `path`."""
    annotations = [
        {"image_id": image_id, **_encode_object(labeled_object, class_names)}
        for image_id, file in enumerate(files)
        for labeled_object in file.objects
    ]
    document = {
        "images": [{"id": index, "file_name": str(file.path.absolute())} for index, file in enumerate(files)],
        "annotations": annotations,
        "categories": [{"id": label, "name": name} for label, name in enumerate(class_names)],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


def _encode_object(labeled_object: LabeledObject, class_names: Sequence[str]) -> dict[str, Any]:
    x0, y0, x1, y1 = map(float, labeled_object.xyxy)
    outline = labeled_object.outline
    return {
        "category_id": class_names.index(labeled_object.class_name),
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "segmentation": [] if outline is None else [outline.ravel().tolist()],
        "ignore": labeled_object.is_crowd,
    }
