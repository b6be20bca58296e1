import json

import numpy as np
from pycocotools.coco import COCO

from pipeline.core.detections import Detections
from pipeline.data.annotations.coco import CocoWriter, read_coco

BOXES = Detections.from_arrays([[1, 2, 11.126, 22], [5, 5, 8, 9]], [0.98765, 0.5], [1, 0])


def test_written_file_round_trips_and_loads_in_pycocotools(tmp_path):
    writer = CocoWriter(("NT", "nasal bone"), "test")
    writer.add_image("background.png", (50, 100), Detections.empty())
    writer.add_image("a.png", (60, 80), BOXES)
    (tmp_path / "boxes.json").write_text(writer.to_json())

    annotations = read_coco(tmp_path / "boxes.json")

    assert writer.image_count == 2
    assert annotations.class_names == ("NT", "nasal bone")
    assert [(image.name, image.size_hw, len(image.boxes)) for image in annotations.images] == [
        ("background.png", (50, 100), 0),
        ("a.png", (60, 80), 2),
    ]
    np.testing.assert_allclose(annotations.images[1].boxes.xyxy, BOXES.xyxy, atol=0.005)
    np.testing.assert_array_equal(annotations.images[1].boxes.labels, BOXES.labels)
    assert COCO(tmp_path / "boxes.json").getAnnIds(imgIds=2, catIds=2) == [1]
    assert "score" not in writer.to_json()


def test_scores_and_extra_fields_are_written_on_request():
    writer = CocoWriter(("NT", "nasal bone"), "test", decimals=1, include_scores=True)
    writer.add_image("a.png", (60, 80), BOXES, extra_fields={"source": "clip.dcm"})
    document = json.loads(writer.to_json())
    assert document["images"] == [{"id": 1, "file_name": "a.png", "height": 60, "width": 80, "source": "clip.dcm"}]
    assert document["annotations"][0] == {
        "id": 1,
        "image_id": 1,
        "category_id": 2,
        "bbox": [1, 2, 10.1, 20],
        "area": 202,
        "iscrowd": 0,
        "segmentation": [],
        "score": 0.988,
    }
