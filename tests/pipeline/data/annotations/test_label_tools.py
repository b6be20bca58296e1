"""Subsets and box encodings, as Ultralytics, Roboflow, CVAT and Label Studio write them."""

import json

import numpy as np
import pytest

from pipeline.core.errors import DataError
from pipeline.data.annotations.filename_matching import match_file_names
from pipeline.data.annotations.loading import has_validation_subset, read_annotations
from pipeline.training.dataset import load_detection_dataset
from tests.support import scans
from tests.support.detections import to_rows

NAMES = "names: [NT]\n"
BOX_ROW = "0 0.2 0.3 0.2 0.4"
EXPECTED_ROW = pytest.approx((10, 5, 30, 25, 1, 0))
VOC_BOX = "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>25</ymax></bndbox>"
VOC_DOCUMENT = f"<annotation><object><name>NT</name>{VOC_BOX}</object></annotation>"
RLE = {"counts": [0, 5000], "size": [50, 100]}
# An integer is the gray level of an image. Level 1 is the training image, and level 2 the validation image.
YOLO_DIRECTORIES = {
    "images/train/a.png": 1,
    "images/val/a.png": 2,
    "labels/train/a.txt": BOX_ROW,
    "labels/val/a.txt": BOX_ROW,
}
YOLO_FLAT = {"images/a.png": 1, "images/b.png": 2, "labels/a.txt": BOX_ROW, "labels/b.txt": BOX_ROW}
VOC_FLAT = {
    "JPEGImages/a.png": 1,
    "JPEGImages/b.png": 2,
    "SegmentationClass/a.png": 9,
    "Annotations/a.xml": VOC_DOCUMENT,
    "Annotations/b.xml": VOC_DOCUMENT,
}


def build_coco(*annotations, file_name="a.png", categories=({"id": 1, "name": "NT"},), **other_fields):
    defaults = {"image_id": 1, "category_id": 1, "bbox": [10, 5, 20, 20]}
    document = {
        "images": [{"id": 1, "file_name": file_name}],
        "annotations": [defaults | annotation for annotation in annotations or [{}]],
        "categories": categories,
    }
    return json.dumps(document | other_fields)


def add_prefix(prefix, files):
    return {f"{prefix}/{name}": content for name, content in files.items()}


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        path.write_bytes(content.encode() if is_text else scans.encode_image(np.full((50, 100), content, np.uint8)))


SUBSET_LAYOUTS = {
    "yolo directories": YOLO_DIRECTORIES | {"data.yaml": NAMES + "train: images/train\nval: images/val\ntest:"},
    "yolo without yaml": YOLO_DIRECTORIES | {"classes.txt": "NT"},
    "yolo path": add_prefix("set", YOLO_DIRECTORIES)
    | {"data.yaml": NAMES + "path: set\ntrain: [images/train, images/train]\nvalidation: [images/val]"},
    "yolo path of another machine": YOLO_DIRECTORIES
    | {"data.yaml": NAMES + "path: ../datasets/nt\ntrain: /content/nt/images/train\nval: C:\\nt\\images\\val"},
    "yolo lists": YOLO_FLAT
    | {
        "data.yaml": NAMES + "path: .\ntrain: first.txt\nval: [second.txt]",
        "first.txt": "./images/a.png\r\n\r\n",
        "second.txt": "/content/nt/images/b.png",
    },
    "yolo from cvat": YOLO_FLAT
    | {
        "data.yaml": NAMES + "Train: Train.txt\nValidation: Validation.txt",
        "Train.txt": "data/images/a.png",
        "Validation.txt": "data/images/b.png",
    },
    "darknet from cvat": add_prefix("obj_train_data", {"a.png": 1, "a.txt": BOX_ROW})
    | add_prefix("obj_valid_data", {"a.png": 2, "a.txt": BOX_ROW})
    | {"obj.names": "NT", "train.txt": "data/obj_train_data/a.png", "valid.txt": "data/obj_valid_data/a.png"},
    "yolo from roboflow": add_prefix("train", {"images/a.rf.1.png": 1, "labels/a.rf.1.txt": BOX_ROW})
    | add_prefix("valid", {"images/a.rf.2.png": 2, "labels/a.rf.2.txt": BOX_ROW})
    | {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"},
    "coco from cvat": {
        "images/Train/a.png": 1,
        "images/Validation/a.png": 2,
        "annotations/instances_Train.json": build_coco(),
        "annotations/instances_Validation.json": build_coco(),
        "annotations/captions_Train.json": "{}",
    },
    "coco from roboflow": add_prefix("train", {"a.png": 1, "_annotations.coco.json": build_coco()})
    | add_prefix("valid", {"a.png": 2, "_annotations.coco.json": build_coco()})
    | {"README.roboflow.txt": "Exported"},
    "voc lists": VOC_FLAT | add_prefix("ImageSets/Main", {"train.txt": "a", "val.txt": "b", "NT_val.txt": "a 1"}),
    "voc trainval": add_prefix(
        "VOC2012", VOC_FLAT | add_prefix("ImageSets/Main", {"trainval.txt": "a\nb", "val.txt": "b"})
    ),
    "voc from roboflow": add_prefix("train", {"a.png": 1, "a.xml": VOC_DOCUMENT})
    | add_prefix("valid", {"a.png": 2, "a.xml": VOC_DOCUMENT}),
}


@pytest.mark.parametrize("layout", SUBSET_LAYOUTS)
def test_training_and_evaluation_read_their_own_subsets(layout, tmp_path):
    write_files(tmp_path, SUBSET_LAYOUTS[layout])
    assert has_validation_subset(tmp_path)
    for purpose, expected_level in (("training", 1), ("evaluation", 2)):
        dataset = load_detection_dataset(tmp_path, purpose=purpose)
        assert len(dataset) == 1
        image, boxes = dataset[0]
        assert image.max() == expected_level
        assert to_rows(boxes) == [EXPECTED_ROW]


def test_evaluation_needs_no_images_and_matches_only_its_subset(tmp_path):
    write_files(tmp_path, {"labels/val/a.txt": BOX_ROW, "data.yaml": NAMES + "train: images/train\nval: images/val"})
    (image,) = read_annotations(tmp_path / "data.yaml", "evaluation").images
    assert match_file_names([image.name], ["train/a.png", "val/a.png"]) == {image.name: "val/a.png"}
    assert match_file_names([image.name], ["train/a.png"]) == {}


def test_label_files_named_like_subsets_are_read_without_their_images(tmp_path):
    write_files(tmp_path, {"test_2001.txt": BOX_ROW, "train.txt": BOX_ROW, "val.txt": "a.png", "classes.txt": "NT"})
    assert [image.name for image in read_annotations(tmp_path).images] == ["test_2001", "train"]


def test_missing_subset_is_never_replaced_by_other_images(tmp_path):
    write_files(tmp_path, YOLO_FLAT | {"data.yaml": NAMES + "train: images\nval: ../valid/images"})
    with pytest.raises(DataError, match=r"names \.\./valid/images, which was not found"):
        read_annotations(tmp_path, "evaluation")
    with pytest.raises(DataError, match="no test subset; its subsets are: train, val"):
        read_annotations(tmp_path, subset="test")


@pytest.mark.parametrize(
    ("image_name", "label_name"),
    [("test.001.png", "test.001.txt"), ("val.png", "val.txt"), ("1.2.840", "1.2.840.txt"), ("a.png", "a.png.txt")],
)
@pytest.mark.parametrize("directories", [("images", "labels"), (".", ".")])
def test_yolo_label_file_is_found_for_any_image_name(image_name, label_name, directories, tmp_path):
    image_directory, label_directory = directories
    files = {f"{image_directory}/{image_name}": 1, f"{label_directory}/{label_name}": BOX_ROW, "classes.txt": "NT"}
    write_files(tmp_path, files)
    dataset = load_detection_dataset(tmp_path)
    assert [to_rows(image.boxes) for image in dataset.annotations.images] == [[EXPECTED_ROW]]


@pytest.mark.parametrize(
    ("row", "config"),
    [
        (f"{BOX_ROW} 0.15 0.2 0.25 0.4", "kpt_shape: [2, 2]"),
        (f"{BOX_ROW} 0.15 0.2 0.9 0.25 0.4 0.8", "kpt_shape: [2, 3]"),
        (f"{BOX_ROW} 0.15 0.2 2 0 0 0", ""),
        (f"{BOX_ROW} 0.15 0.2 1", ""),
        ("0 0.2 0.1 0.3 0.3 0.2 0.5 0.1 0.3", ""),
        ("0 0.2 0.1 0.3 0.3 0.2 0.5 0.1 0.3 0.93", ""),
        ("0 0.2 0.1 0.3 0.3 0.2 0.5 0.1 0.3 0.15 0.2", ""),
    ],
)
def test_yolo_pose_oriented_box_and_polygon_rows_give_their_box(row, config, tmp_path):
    write_files(tmp_path, {"a.png": 1, "a.txt": row, "data.yaml": NAMES + config})
    assert to_rows(load_detection_dataset(tmp_path)[0][1]) == [EXPECTED_ROW]


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [(f"{BOX_ROW} 40", "four corners"), (f"{BOX_ROW} 0.15 0.2 0.9", "set kpt_shape")],
)
def test_ambiguous_yolo_row_is_rejected(row, expected_message, tmp_path):
    write_files(tmp_path, {"a.txt": row, "data.yaml": NAMES})
    with pytest.raises(DataError, match=expected_message):
        read_annotations(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": build_coco({"bbox": [10, 20, 40, 10], "segmentation": [], "attributes": {"rotation": 330}})},
        {
            "a.xml": "<annotation><object><name>NT</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax>"
            "<ymax>30</ymax></bndbox><attributes><attribute><name>rotation</name><value>30</value></attribute>"
            "</attributes></object></annotation>"
        },
        {
            "a.xml": "<annotation><object><name>NT</name><robndbox><cx>30</cx><cy>25</cy><w>40</w><h>10</h>"
            "<angle>0.5236</angle></robndbox></object></annotation>"
        },
    ],
)
def test_rotated_box_becomes_its_enclosing_box(files, tmp_path):
    write_files(tmp_path, files)
    (image,) = read_annotations(tmp_path).images
    np.testing.assert_allclose(image.boxes.xyxy, [[10.18, 10.67, 49.82, 39.33]], atol=0.01)


@pytest.mark.parametrize(
    ("document", "expected_counts"),
    [
        (build_coco({"iscrowd": 1, "segmentation": RLE, "attributes": {"occluded": False}}, {}), (2, 0)),
        (build_coco({"iscrowd": 1, "segmentation": RLE}, licenses=[{"name": "", "id": 0, "url": ""}]), (1, 0)),
        (build_coco({"iscrowd": 1}), (1, 0)),
        (build_coco({"iscrowd": 1, "segmentation": RLE}), (0, 1)),
        (build_coco({"iscrowd": 1}, {}), (1, 1)),
        (build_coco({"ignore": 1}, {}), (1, 1)),
    ],
)
def test_cvat_masks_are_objects_and_true_crowds_are_not(document, expected_counts, tmp_path):
    write_files(tmp_path, {"a.json": document})
    (image,) = read_annotations(tmp_path).images
    assert (len(image.boxes), len(image.crowd_boxes)) == expected_counts


def test_roboflow_root_category_is_not_a_class(tmp_path):
    categories = [
        {"id": 0, "name": "fetus", "supercategory": "none"},
        {"id": 1, "name": "NT", "supercategory": "fetus"},
        {"id": 2, "name": "palate", "supercategory": "palate"},
    ]
    write_files(tmp_path, {"a.json": build_coco(categories=categories)})
    annotations = read_annotations(tmp_path)
    assert annotations.class_names == ("NT", "palate")
    assert to_rows(annotations.images[0].boxes) == [EXPECTED_ROW]


@pytest.mark.parametrize(
    "file_name",
    ["images/1/a b.png", "../../media/upload/1/942a5a02-a b.png", "/data/local-files/?d=scans%2Fa%20b.png"],
)
def test_label_studio_path_is_found_by_its_unique_base_name(file_name, tmp_path):
    write_files(tmp_path, {"result.json": build_coco(file_name=file_name), "images/a b.png": 1})
    assert load_detection_dataset(tmp_path).paths == (tmp_path / "images/a b.png",)
    write_files(tmp_path, {"other/a b.png": 2})
    with pytest.raises(DataError, match="could be"):
        load_detection_dataset(tmp_path)


def test_base_name_is_not_matched_across_directories_that_the_labels_share():
    assert match_file_names(["1/a.png", "2/b.png"], ["1/a.png", "3/b.png"]) == {"1/a.png": "1/a.png"}


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": build_coco(file_name="a\xa0b.png", categories=[{"id": 1, "name": "nasal\xa0bone"}])},
        {"a b.txt": BOX_ROW, "data.yaml": "names: [nasal\xa0bone]"},
        {"a b.xml": VOC_DOCUMENT.replace("NT", "nasal\xa0bone")},
    ],
)
def test_no_break_space_is_read_as_a_space(files, tmp_path):
    write_files(tmp_path, files | {"a b.png": 1})
    assert load_detection_dataset(tmp_path).annotations.class_names == ("nasal bone",)


@pytest.mark.parametrize("name", ["", "NT\0"])
def test_unusable_coco_class_name_is_rejected(name, tmp_path):
    write_files(tmp_path, {"a.json": build_coco(categories=[{"id": 1, "name": name}])})
    with pytest.raises(DataError, match="category 1 has the name"):
        read_annotations(tmp_path)
