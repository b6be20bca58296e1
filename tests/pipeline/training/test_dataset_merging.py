import json

import numpy as np
import pytest
from PIL import Image

from pipeline.training.dataset import load_detection_dataset
from pipeline.training.dataset_merging import merge_datasets
from pipeline.training.recipes import RECIPES
from tests.support.speckle import generate_speckle

PENTAGON = [20, 30, 40, 20, 60, 30, 50, 60, 30, 60]


def load_coco(directory, class_names, labels_by_image, segmentation=None):
    directory.mkdir()
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(len(labels_by_image))]
    for image in images:
        Image.fromarray(generate_speckle((96, 128))).save(directory / image["file_name"])
    annotations = [
        {"image_id": index, "category_id": label, "bbox": [20, 20, 40, 40], "segmentation": segmentation}
        for index, labels in enumerate(labels_by_image)
        for label in labels
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(class_names)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "boxes.json").write_text(json.dumps(document))
    return load_detection_dataset(directory)


def test_undeclared_class_is_unlabeled_and_declared_class_is_absent(tmp_path):
    complete = load_coco(tmp_path / "complete", ["heart", "LV"], [[0, 1], [0]])
    partial = load_coco(tmp_path / "partial", ["Heart"], [[0]] * 8)
    merged = merge_datasets([complete, partial])

    assert merged.annotations.class_names == ("heart", "LV")
    assert [image.crowd_boxes.labels.tolist() for image in merged.annotations.images] == [[]] * 2 + [[1]] * 8
    assert merged.annotations.images[2].crowd_boxes.xyxy.tolist() == [list(merged.panes[2][0])]
    presences = [structure.presence for structure in merged.compute_structures(RECIPES["light"].preprocessing)]
    assert presences == [1, 0.5]
    assert [index for index, _ in merged.list_epoch_panes()] == [0, 0, 1, 1, *range(2, 10)]


def test_outline_is_relative_to_its_box_and_follows_it_through_remapping(tmp_path):
    dataset = load_coco(tmp_path / "data", ["heart", "LV"], [[0, 1]], [PENTAGON])
    (image,) = dataset.annotations.remap_classes(["LV"]).images
    (outline,) = image.outlines
    np.testing.assert_allclose(outline * 40 + 20, np.reshape(PENTAGON, (-1, 2)))


@pytest.mark.parametrize(
    "segmentation",
    [None, [], [[]], [PENTAGON[:-1]], [[20, 20, 60, 20, 60, 60, 20, 60]], [[5] * 10], {"counts": "a", "size": [9, 9]}],
)
def test_mask_rectangle_or_malformed_polygon_leaves_the_box_without_an_outline(segmentation, tmp_path):
    (image,) = load_coco(tmp_path / "data", ["heart"], [[0]], segmentation).annotations.images
    assert image.outlines == (None,)
    assert image.boxes.xyxy.tolist() == [[20, 20, 60, 60]]
