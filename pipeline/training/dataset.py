"""Labeled datasets on disk. Every image is decoded and validated on loading, before any training starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pipeline.core.class_names import normalize_class_name
from pipeline.core.detections import Detections
from pipeline.core.errors import DataError, ErrorCode, InputError
from pipeline.core.geometry import GrayImage, Window, compute_containment_mask, crop_image, get_window_size
from pipeline.data.annotations.export_sources import compute_pixel_digest
from pipeline.data.annotations.filename_matching import match_file_names
from pipeline.data.annotations.files import is_existing_path, list_visible_files
from pipeline.data.annotations.loading import read_annotations
from pipeline.data.annotations.planes import read_plane_labels
from pipeline.data.annotations.subsets import Purpose
from pipeline.data.annotations.types import AnnotationSet, ImageAnnotation, InvalidAnnotationsError, Outlines
from pipeline.data.decoders.dispatch import read_image, read_square_pixel_frame
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.inference.views import compute_base_scale
from pipeline.models.manifest import Preprocessing, Structure

PLANE_LABELS_FILENAME = "planes.csv"

_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json")
# `SegmentationClass` and `SegmentationObject` hold masks that are named like the images.
_VOC_MASK_DIRECTORY_PREFIX = "Segmentation"


class LabeledImage(NamedTuple):
    """One entry of a `DetectionDataset`."""

    annotation: ImageAnnotation
    path: Path
    panes: tuple[Window, ...]
    pixel_digest: str


@dataclass(frozen=True)
class DetectionDataset:
    """Images with box labels. The fields are parallel, with one entry per image."""

    annotations: AnnotationSet
    """Boxes are in the pixels of the full frame."""
    paths: tuple[Path, ...]
    panes: tuple[tuple[Window, ...], ...]
    pixel_digests: tuple[str, ...] = ()
    """Set by `from_images`."""
    repeat_factors: tuple[int, ...] = ()
    """How often an epoch samples each image. If it is empty, once."""

    @classmethod
    def from_images(cls, annotations: AnnotationSet, images: Sequence[LabeledImage]) -> Self:
        """Combine `images` with the path and the classes of `annotations`."""
        image_annotations, paths, panes, pixel_digests = zip(*images, strict=True)
        return cls(replace(annotations, images=image_annotations), paths, panes, pixel_digests)

    def list_images(self) -> list[LabeledImage]:
        """Invert `from_images`."""
        return list(map(LabeledImage, self.annotations.images, self.paths, self.panes, self.pixel_digests))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[GrayImage, Detections]:
        image = self.load_image(index)
        return image, self.annotations.images[index].boxes.clip_to_image(image.shape)

    def load_image(self, index: int) -> GrayImage:
        """Decode the full frame."""
        return read_image(self.paths[index], self.annotations.images[index].frame_index)

    def load_pane(self, index: int, pane: Window) -> tuple[GrayImage, Detections]:
        """Return one pane of an image, and its boxes in pane pixels."""
        image = np.ascontiguousarray(crop_image(self.load_image(index), pane))
        return image, self.get_pane_boxes(index, pane)

    def get_pane_boxes(self, index: int, pane: Window) -> Detections:
        """Return the boxes whose center lies in `pane`, in pane pixels."""
        boxes = self.annotations.images[index].boxes
        pane_boxes = boxes[compute_containment_mask(boxes.centers_xy, pane)]
        x0, y0, _, _ = pane
        return pane_boxes.translate(-x0, -y0).clip_to_image(get_window_size(pane))

    def get_pane_outlines(self, index: int, pane: Window) -> Outlines:
        """Return the outlines of the result of `get_pane_boxes`."""
        annotation = self.annotations.images[index]
        return tuple(compress(annotation.outlines, compute_containment_mask(annotation.boxes.centers_xy, pane)))

    def get_pane_crowd_boxes(self, index: int, pane: Window) -> Detections:
        """Return the parts of the crowd boxes that lie in `pane`, in pane pixels."""
        x0, y0, _, _ = pane
        return self.annotations.images[index].crowd_boxes.translate(-x0, -y0).clip_to_image(get_window_size(pane))

    def list_labeled_panes(self) -> list[tuple[int, Window]]:
        """List the training samples as (image index, pane), cropped as screening would crop them.

        A pane without boxes is a negative example only if its whole image has none. Otherwise it is unlabeled.
        """
        labeled_panes = []
        for index, panes in enumerate(self.panes):
            is_background_image = len(self.annotations.images[index].boxes) == 0
            for pane in panes:
                if is_background_image or len(self.get_pane_boxes(index, pane)):
                    labeled_panes.append((index, pane))
        return labeled_panes

    def list_epoch_panes(self) -> list[tuple[int, Window]]:
        """Repeat the entries of `list_labeled_panes` by `repeat_factors`."""
        repeat_factors = self.repeat_factors or (1,) * len(self)
        return [(index, pane) for index, pane in self.list_labeled_panes() for _ in range(repeat_factors[index])]

    def with_class_order(self, class_names: tuple[str, ...]) -> Self:
        """Adopt the order and spelling of `class_names` if they name the same classes. Otherwise return `self`."""
        requested_names = sorted(map(normalize_class_name, class_names))
        dataset_names = sorted(map(normalize_class_name, self.annotations.class_names))
        if requested_names != dataset_names:
            return self
        return replace(self, annotations=self.annotations.remap_classes(class_names))

    def compute_structures(self, preprocessing: Preprocessing) -> tuple[Structure, ...]:
        """Compute each class's frequency, and its median size at the scale that `preprocessing` defines."""
        scaled_panes = [
            (
                self.get_pane_boxes(index, pane),
                self.get_pane_crowd_boxes(index, pane),
                compute_base_scale(get_window_size(pane), preprocessing),
            )
            for index, pane in self.list_labeled_panes()
        ]
        structures = []
        for label, name in enumerate(self.annotations.class_names):
            # A pane that has only a crowd of the class says nothing about its frequency.
            sizes_per_pane = [
                boxes.sizes_wh[boxes.labels == label] * scale
                for boxes, crowd_boxes, scale in scaled_panes
                if label in boxes.labels or label not in crowd_boxes.labels
            ] or [np.empty((0, 2))]
            counts = np.array([len(sizes_wh) for sizes_wh in sizes_per_pane])
            median_wh = None
            if counts.any():
                median_wh = np.median(np.concatenate(sizes_per_pane), axis=0).round(1).tolist()
            presence = round(float(np.mean(counts > 0)), 3)
            structures.append(
                Structure(name=name, max_per_image=int(counts.max()), presence=presence, median_wh=median_wh)
            )
        return tuple(structures)


@dataclass(frozen=True)
class PlaneDataset:
    """Images that are labeled as standard or non-standard planes."""

    labels_path: Path
    is_standard: dict[Path, bool]
    """By image path."""


def load_detection_dataset(
    path: Path, classes: tuple[str, ...] | None = None, purpose: Purpose = "training"
) -> DetectionDataset:
    """Read COCO, YOLO or Pascal VOC labels, and validate them against their images.

    Args:
        path: A label file or a dataset directory.
        classes: A model's class names. If given, the labels are remapped to their indices.
        purpose: Selects the subset, as in `read_annotations`.

    Raises:
        DataError: There are no boxes, or a class is not in `classes`.
        InvalidAnnotationsError: Images are missing, unreadable or inconsistent with their labels. All are listed.
    """
    annotations = read_annotations(path, purpose)
    if not any(len(annotation.boxes) for annotation in annotations.images):
        subset_text = f" in its {annotations.subset} subset" if annotations.subset else ""
        raise DataError(f"{annotations.path} contains no boxes{subset_text}")
    if classes is not None:
        unknown_classes = annotations.find_unknown_classes(classes)
        if unknown_classes:
            raise DataError(
                f"{annotations.path}: the classes {', '.join(unknown_classes)} match none of {', '.join(classes)}"
            )
        annotations = annotations.remap_classes(classes)

    return DetectionDataset.from_images(annotations, _validate_images(annotations.path, annotations.images))


def load_plane_dataset(path: Path) -> PlaneDataset:
    """Read plane labels from a CSV file, or from a directory that contains `planes.csv`.

    Raises:
        InvalidAnnotationsError: Images are missing or unreadable. All are listed.
    """
    labels_path = path / PLANE_LABELS_FILENAME if path.is_dir() else path
    is_standard_by_name = read_plane_labels(labels_path)
    annotations = [ImageAnnotation(name, None, Detections.empty()) for name in is_standard_by_name]
    is_standard_by_path = {
        image.path: is_standard_by_name[image.annotation.name] for image in _validate_images(labels_path, annotations)
    }
    return PlaneDataset(labels_path, is_standard_by_path)


def _validate_images(labels_path: Path, annotations: Sequence[ImageAnnotation]) -> list[LabeledImage]:
    """Find and validate each image, or raise with every error."""
    known_paths = [annotation.image_path for annotation in annotations if annotation.image_path]
    unresolved_names = [annotation.name for annotation in annotations if annotation.image_path is None]
    paths_by_name = resolve_image_paths(labels_path, unresolved_names, known_paths)
    validated = []
    errors = []
    for annotation in annotations:
        image_path = annotation.image_path or paths_by_name.get(annotation.name)
        if image_path is None:
            errors.append(f"{annotation.name}: the image was not found in the labels' directory or below it")
            continue
        try:
            validated.append(validate_image(annotation, image_path))
        except InputError as error:
            errors.append(f"{annotation.name}: {error}")
    if errors:
        raise InvalidAnnotationsError(labels_path, errors)
    return validated


def validate_image(annotation: ImageAnnotation, path: Path) -> LabeledImage:
    """Decode an image, find its panes, and convert its boxes from the stored frame to square pixels.

    Raises:
        InputError: The image is unreadable, or inconsistent with `annotation`.
    """
    frame = read_square_pixel_frame(path, annotation.frame_index)
    image = frame.image
    size_mismatch = annotation.describe_size_mismatch(frame.stored_size_hw)
    if size_mismatch:
        raise InputError(size_mismatch, code=ErrorCode.INVALID_DATA)
    annotation = annotation.to_pixel_coordinates(frame.stored_size_hw)
    scale_xyxy = np.tile(np.divide(image.shape, frame.stored_size_hw)[::-1], 2)
    boxes = annotation.boxes.with_boxes(annotation.boxes.xyxy * scale_xyxy)
    crowd_boxes = annotation.crowd_boxes.with_boxes(annotation.crowd_boxes.xyxy * scale_xyxy)
    annotation = replace(annotation, size_hw=image.shape, boxes=boxes, crowd_boxes=crowd_boxes)
    if len(boxes.clip_to_image(image.shape)) < len(boxes):
        raise InputError("a box lies outside the image", code=ErrorCode.INVALID_DATA)

    panes = locate_panes_or_whole_frame(image, frame.regions)
    is_in_any_pane = np.any([compute_containment_mask(boxes.centers_xy, pane) for pane in panes], axis=0)
    if not is_in_any_pane.all():
        # Cropping to the detected panes would lose a box, so the full frame is used.
        height, width = image.shape
        panes = ((0, 0, width, height),)
    return LabeledImage(annotation, path, panes, compute_pixel_digest(image))


def resolve_image_paths(labels_path: Path, names: Sequence[str], claimed_paths: Sequence[Path] = ()) -> dict[str, Path]:
    """Look each name up in the conventional directories, then anywhere in the dataset. Missing names are omitted.

    Args:
        labels_path: The label file, or the dataset's directory.
        names: Image names from the labels.
        claimed_paths: Images that belong to other names.
    """
    root = (labels_path if labels_path.is_dir() else labels_path.parent).absolute()
    if root.name.lower() == "annotations":
        root = root.parent
    directories = [root, root / "images"]
    if not labels_path.is_dir():
        # Subsets may reuse names. The images of `instances_val.json` are in `images/val` or `val`.
        subset_name = labels_path.stem.removeprefix("instances_")
        directories = [root / "images" / subset_name, root / subset_name, *directories]

    paths_by_name = {}
    for name in names:
        candidates = [*(directory / name for directory in directories), root / "JPEGImages" / f"{name}.jpg"]
        for candidate in candidates:
            if is_existing_path(candidate) and candidate.is_file():
                paths_by_name[name] = candidate
                break

    unresolved_names = [name for name in dict.fromkeys(names) if name not in paths_by_name]
    if unresolved_names:
        excluded_paths = {*claimed_paths, *paths_by_name.values()}
        relative_paths = [
            path.relative_to(root).as_posix()
            for path in list_visible_files(root)
            if path.suffix.lower() not in _ANNOTATION_SUFFIXES
            and path not in excluded_paths
            and not path.parent.name.startswith(_VOC_MASK_DIRECTORY_PREFIX)
        ]
        for name, relative_path in match_file_names(unresolved_names, relative_paths).items():
            paths_by_name[name] = root / relative_path
    return paths_by_name
