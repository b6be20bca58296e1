"""Merge datasets that label different classes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pipeline.core.class_names import normalize_class_name
from pipeline.core.detections import Detections
from pipeline.data.annotations.types import build_ground_truth
from pipeline.training.dataset import DetectionDataset, LabeledImage

_MAX_REPEAT_FACTOR = 4


def merge_datasets(datasets: Sequence[DetectionDataset]) -> DetectionDataset:
    """Concatenate `datasets`, with the union of their classes in order of first appearance.

    A class that a dataset does not declare is unlabeled there, not absent. The images of a small dataset are repeated
    with the square root of its size ratio, so that a large one does not outweigh it entirely.
    """
    names_by_key: dict[str, str] = {}
    for dataset in datasets:
        for name in dataset.annotations.class_names:
            names_by_key.setdefault(normalize_class_name(name), name)
    class_names = tuple(names_by_key.values())

    images: list[LabeledImage] = []
    repeat_factors: list[int] = []
    largest_size = max(map(len, datasets))
    for dataset in datasets:
        declared_keys = set(map(normalize_class_name, dataset.annotations.class_names))
        unlabeled_classes = [label for label, key in enumerate(names_by_key) if key not in declared_keys]
        remapped = replace(dataset, annotations=dataset.annotations.remap_classes(class_names))
        images += [_mark_unlabeled(image, unlabeled_classes) for image in remapped.list_images()]
        repeat_factors += [min(round(math.sqrt(largest_size / len(dataset))), _MAX_REPEAT_FACTOR)] * len(dataset)

    clipped_box_count = sum(dataset.annotations.clipped_box_count for dataset in datasets)
    annotations = replace(datasets[0].annotations, class_names=class_names, clipped_box_count=clipped_box_count)
    return replace(DetectionDataset.from_images(annotations, images), repeat_factors=tuple(repeat_factors))


def _mark_unlabeled(image: LabeledImage, labels: Sequence[int]) -> LabeledImage:
    """Add a crowd box over each pane for each of `labels`, so that no detection of that class is penalized."""
    regions = build_ground_truth([(*pane, label) for pane in image.panes for label in labels])
    crowd_boxes = Detections.concatenate([image.annotation.crowd_boxes, regions])
    return image._replace(annotation=replace(image.annotation, crowd_boxes=crowd_boxes))
