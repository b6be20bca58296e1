import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from pipeline.data.annotations.loading import read_annotations
from pipeline.data.annotations.types import InvalidAnnotationsError
from pipeline.training.dataset import load_detection_dataset
from tests.support import scans
from tests.support.detections import to_rows

IMAGE = np.zeros((50, 100), np.uint8)
VOC_DOCUMENT = "<annotation><size><width>100</width><height>50</height></size>{}</annotation>"
VOC_OBJECT = (
    "<object><name>{}</name><difficult>{}</difficult>"
    "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>25</ymax></bndbox></object>"
)
COCO_DOCUMENT = {
    "images": [{"id": 1, "file_name": "a.1.png"}, {"id": 2, "file_name": "b.dcm"}],
    "annotations": [{"image_id": 1, "category_id": 2, "bbox": [10, 5, 20, 20]}],
    "categories": [{"id": 1, "name": "NT"}, {"id": 2, "name": "nasal bone"}],
}
YOLO_LINE = "1 0.2 0.3 0.2 0.4"
# Each value is the path to load, the image directory, and the text of each annotation file.
LAYOUTS = {
    "coco": (".", "images", {"boxes.json": json.dumps(COCO_DOCUMENT)}),
    "coco in annotations directory": (
        "annotations/train.json",
        "train",
        {"annotations/train.json": json.dumps(COCO_DOCUMENT)},
    ),
    "yolo": (".", "images", {"labels/a.1.txt": YOLO_LINE, "data.yaml": "names: [NT, nasal bone]"}),
    "yolo by yaml": (
        "data.yaml",
        "images/train",
        {"labels/train/a.1.txt": YOLO_LINE, "data.yaml": "train: images/train\nnames:\n  0: NT\n  1: nasal bone"},
    ),
    "yolo split": (
        "images/val",
        "images/val",
        {"labels/val/a.1.txt": YOLO_LINE, "labels/val/b.txt": "", "data.yaml": "names: [NT, nasal bone]"},
    ),
    "yolo with BOM and CRLF": (
        ".",
        ".",
        {"a.1.txt": f"\ufeff{YOLO_LINE}\t\r\n\r\n", "classes.txt": "\ufeffNT\r\nNasal_Bone\r\n"},
    ),
    "yolo polygon": (".", ".", {"a.1.txt": "1 0.1 0.1 0.3 0.1 0.2 0.5", "classes.txt": "NT\nnasal bone"}),
    "voc": (
        ".",
        "JPEGImages",
        {
            "Annotations/a.1.xml": VOC_DOCUMENT.format(VOC_OBJECT.format("nasal bone", 0) + VOC_OBJECT.format("NT", 1)),
            "Annotations/b.xml": VOC_DOCUMENT.format(""),
        },
    ),
}


def write_dataset_files(root, image_directory, annotation_files):
    (root / image_directory).mkdir(parents=True, exist_ok=True)
    (root / image_directory / "a.1.png").write_bytes(scans.encode_image(IMAGE))
    (root / image_directory / "b.dcm").write_bytes(scans.encode_dicom(IMAGE[None]))
    for name, text in annotation_files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_formats_give_same_boxes_and_keep_background_images(layout, tmp_path):
    dataset_path, image_directory, annotation_files = LAYOUTS[layout]
    write_dataset_files(tmp_path, image_directory, annotation_files)
    dataset = load_detection_dataset(tmp_path / dataset_path, ("NT", "nasal bone"))
    assert [path.name for path in dataset.paths] == ["a.1.png", "b.dcm"]
    assert [to_rows(dataset[index][1]) for index in (0, 1)] == [[pytest.approx((10, 5, 30, 25, 1, 1))], []]


def test_yolo_box_slightly_past_edge_is_clipped_and_counted(tmp_path):
    write_dataset_files(tmp_path, ".", {"a.1.txt": "0 0.5 0.5 1.002 0.2", "classes.txt": "NT"})
    annotations = read_annotations(tmp_path)
    assert annotations.clipped_box_count == 1
    assert to_rows(annotations.images[0].boxes) == [pytest.approx((0, 0.4, 1, 0.6, 1, 0))]


@pytest.mark.parametrize(
    ("annotation_files", "expected_prefixes"),
    [
        (
            {
                "a.1.txt": "0 .5 .5 .1 .1\n0 20 15 20 20",
                "b.txt": "3 .5 .5 .1 .1\n0 0,5 0,5 0,1 0,1",
                "classes.txt": "NT",
            },
            [
                "a.1.txt, line 2: the values look like pixels",
                "b.txt, line 1: the class is 3",
                "b.txt, line 2: expected numbers",
            ],
        ),
        (
            {
                "a.1.xml": VOC_DOCUMENT.format(VOC_OBJECT.format("NT", 0)).replace("100", "200"),
                "c.xml": VOC_DOCUMENT.format(""),
            },
            ["a.1: labeled as 200x50, but the image is 100x50", "c: the image was not found"],
        ),
        (
            {"a.1.xml": "<annotation>", "b.xml": VOC_DOCUMENT.format(VOC_OBJECT.format("", 0))},
            ["a.1.xml: no element", "b.xml: object 1 has no name"],
        ),
    ],
)
def test_validation_lists_every_error_with_its_file(annotation_files, expected_prefixes, tmp_path):
    write_dataset_files(tmp_path, ".", annotation_files)
    with pytest.raises(InvalidAnnotationsError, match=f"{len(expected_prefixes)} errors") as error_info:
        load_detection_dataset(tmp_path)
    for detail, expected_prefix in zip(error_info.value.details, expected_prefixes, strict=True):
        assert detail.startswith(expected_prefix)


def test_invalid_annotations_error_truncates_details_and_survives_pickling():
    original = InvalidAnnotationsError(Path("secret"), [f"error {index}" for index in range(25)])
    error = pickle.loads(pickle.dumps(original))
    assert str(error) == str(original)
    assert error.public_message == "25 errors in the labels"
    assert error.details[-2:] == ["error 19", "and 5 more"]
