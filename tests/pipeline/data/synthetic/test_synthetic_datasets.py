import numpy as np
import pytest

from pipeline.data.annotations.loading import read_annotations
from pipeline.data.decoders.dispatch import read_image
from pipeline.data.synthetic.anatomy import CLASS_NAMES
from pipeline.data.synthetic.datasets import SCANNERS, SOURCE_SCANNER, generate_sample, write_dataset


def test_written_dataset_matches_generated_samples(tmp_path):
    write_dataset(tmp_path, "deep", image_count=2, seed=3)
    annotations = read_annotations(tmp_path)
    assert annotations.class_names == CLASS_NAMES
    assert len(annotations.images) == 2
    for index, annotation in enumerate(annotations.images):
        image, boxes = generate_sample("deep", 3, index)
        assert annotation.size_hw == image.shape == (480, 640)
        np.testing.assert_array_equal(read_image(tmp_path / "images" / annotation.name), image)
        np.testing.assert_allclose(annotation.boxes.xyxy, boxes.xyxy, atol=0.1)
        np.testing.assert_array_equal(annotation.boxes.labels, boxes.labels)


def test_different_seeds_give_different_images():
    first_image, _ = generate_sample(SOURCE_SCANNER, 0, 0)
    second_image, _ = generate_sample(SOURCE_SCANNER, 1, 0)
    assert not np.array_equal(first_image, second_image)


@pytest.mark.parametrize("scanner_name", SCANNERS)
def test_samples_are_deterministic_and_boxes_match_anatomy(scanner_name):
    image, boxes = generate_sample(scanner_name, 3, 1)
    np.testing.assert_array_equal(image, generate_sample(scanner_name, 3, 1)[0])
    # There are two ribs, and one of every other structure.
    assert sorted(CLASS_NAMES[label] for label in boxes.labels) == sorted([*CLASS_NAMES, "R"])
    center_levels = {
        CLASS_NAMES[label]: image[y - 3 : y + 4, x - 3 : x + 4].mean()
        for label, (x, y) in zip(boxes.labels, boxes.centers_xy.astype(int), strict=True)
    }
    assert max(center_levels["LA"], center_levels["RA"], center_levels["LV"]) < center_levels["CR"]
    assert image[0, 0] == image[-1, -1] == 0
