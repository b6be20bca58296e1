import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from pipeline.core.errors import DataError
from pipeline.data.decoders.dispatch import read_image
from pipeline.models.loading import load_detector
from pipeline.results.export.coco import export_coco
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.labeled_data import load_labeled_data
from pipeline.training.recipes import RECIPES
from pipeline.training.supervised import SupervisedObjective
from pipeline.training.trainer import Trainer
from tests.support import scans
from tests.support.detections import to_rows
from tests.support.screening import screen_locally
from tests.support.speckle import generate_speckle

CORRECTED_BOX_XYWH = [300, 200, 40, 30]


def load_data(*paths, **options):
    data_path, validation_path = (*paths, None)[:2]
    with ExitStack() as stack:
        return load_labeled_data([data_path], validation_path, stack, **options)


def write_yolo_dataset(directory, seeds_by_name, config="train: images/train\nval: images/val"):
    for name, seed in seeds_by_name.items():
        image_path = directory / "images" / name
        label_path = (directory / "labels" / name).with_suffix(".txt")
        for path in (image_path, label_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        image = generate_speckle((64, 64), level=90, seed=seed)
        image_path.write_bytes(scans.encode_dicom(image[None]) if name.endswith(".dcm") else scans.encode_image(image))
        label_path.write_text("0 0.5 0.5 0.2 0.2")
    (directory / "data.yaml").write_text(f"names: [NT]\n{config}")
    return directory / "data.yaml"


@pytest.mark.parametrize("path_count", [1, 2])
def test_validation_subset_is_used_with_and_without_val_flag(path_count, tmp_path):
    config_path = write_yolo_dataset(tmp_path, {"train/a.png": 1, "train/b.png": 2, "val/c.png": 3})
    data = load_data(*[config_path] * path_count)
    assert [path.name for path in data.training.paths] == ["a.png", "b.png"]
    assert [path.name for path in data.validation.paths] == ["c.png"]
    assert data.validation_name == "validation (val subset)"


def test_overlap_is_rejected_by_content_without_naming_files_in_public(tmp_path):
    config_path = write_yolo_dataset(tmp_path, {"train/a.png": 1, "train/b.png": 2, "val/copy.dcm": 2, "val/d.png": 4})
    with pytest.raises(DataError, match="1 of 2 validation images are also training images") as error_info:
        load_data(config_path)
    assert list(error_info.value.details) == [
        "images/val/copy has the same pixels as the training image images/train/b"
    ]
    assert "copy" not in error_info.value.public_message


def test_dataset_without_validation_subset_cannot_validate_itself(tmp_path):
    config_path = write_yolo_dataset(tmp_path, {"train/a.png": 1}, "train: images/train")
    assert load_data(config_path).validation is None
    with pytest.raises(DataError, match="1 of 1 validation images"):
        load_data(config_path, config_path)


def test_dataset_of_one_repeated_image_is_not_called_validation(tmp_path):
    config_path = write_yolo_dataset(tmp_path, {"train/a.png": 1, "val/b.png": 1})
    assert load_data(config_path).validation_name == "copies of the training image"


def test_crowd_boxes_reach_the_loss(phantom, tmp_path):
    (tmp_path / "a.png").write_bytes(scans.encode_image(generate_speckle((64, 64), level=90, seed=0)))
    box = "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>40</xmax><ymax>40</ymax></bndbox>"
    objects = (
        f"<object><name>LV</name><difficult>{flag}</difficult>{box.format(20 + flag / 1e3)}</object>" for flag in (0, 1)
    )
    (tmp_path / "a.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    recipe = RECIPES["quick"]
    device = torch.device("cpu")
    objective = SupervisedObjective(load_detection_dataset(tmp_path), recipe, device)
    trainer = Trainer(load_detector(phantom, device), objective, recipe.schedule)
    calls = []
    trainer.student.compute_losses = lambda features, targets, crowd_boxes: calls.append((targets, crowd_boxes))

    objective.compute_losses(trainer)

    [(targets, crowd_boxes)] = calls
    np.testing.assert_allclose(crowd_boxes[0].clip_to_image(recipe.canvas_hw).xyxy, targets[0].xyxy, atol=0.1)


@pytest.fixture(scope="module")
def exported_results(synthetic_dataset, tmp_path_factory):
    """A directory with `scans/clip.dcm`, whose two frames have a banner, and its COCO export in `export`."""
    directory = tmp_path_factory.mktemp("coco")
    image = read_image(min((synthetic_dataset / "images").iterdir()))
    frames = np.pad(np.stack([image, image[:, ::-1]]), ((0, 0), (80, 40), (90, 90)))
    frames[:, :30] = 200
    (directory / "scans").mkdir()
    (directory / "scans/clip.dcm").write_bytes(scans.encode_dicom(frames))
    export_coco(screen_locally(directory / "scans", directory / "results", views="single"), directory / "export")
    return directory, frames


def write_corrections(export_directory, file_name):
    """Keep one box on the second image, and drop the image keys that CVAT drops."""
    document = json.loads((export_directory / "boxes.json").read_text())
    document["images"] = [{"id": 2, "file_name": document["images"][1]["file_name"]}]
    document["annotations"] = [{"image_id": 2, "category_id": 1, "bbox": CORRECTED_BOX_XYWH}]
    (export_directory / file_name).write_text(json.dumps(document))


@pytest.mark.parametrize("file_name", ["boxes.json", "annotations/instances_default.json", "result.json"])
def test_corrected_export_trains_on_original_frames(file_name, exported_results, tmp_path):
    directory, frames = exported_results
    export_directory = shutil.copytree(directory / "export", tmp_path / "export")
    write_corrections(export_directory, file_name)
    data = load_data(export_directory)
    assert (len(data.training), data.original_frame_count, data.masked_frame_count) == (1, 1, 0)
    image, boxes = data.training[0]
    np.testing.assert_array_equal(image, frames[1])
    assert to_rows(boxes) == [(300, 200, 340, 230, 1, 0)]


def test_export_falls_back_to_masked_images_if_originals_changed(exported_results, tmp_path):
    directory, frames = exported_results
    (tmp_path / "clip.dcm").write_bytes(scans.encode_dicom(frames[::-1]))
    data = load_data(directory / "export", input_location=tmp_path)
    assert (data.original_frame_count, data.masked_frame_count) == (0, 2)
    assert data.training.load_image(0)[:30].max() == 0


def test_export_has_the_layout_and_fields_that_datumaro_requires(exported_results):
    directory, _ = exported_results
    document = json.loads((directory / "export/annotations/instances_default.json").read_text())
    assert {str(annotation["segmentation"]) for annotation in document["annotations"]} == {"[]"}
    assert all((directory / "export/images" / image["file_name"]).is_file() for image in document["images"])


def test_export_with_two_corrected_files_is_rejected(exported_results, tmp_path):
    export_directory = shutil.copytree(exported_results[0] / "export", tmp_path / "export")
    for file_name in ("result.json", "boxes.json"):
        write_corrections(export_directory, file_name)
    with pytest.raises(DataError, match="several sets of labels"):
        load_data(export_directory)
