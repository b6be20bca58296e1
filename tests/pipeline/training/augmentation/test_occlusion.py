import numpy as np
import pytest
import torch

from pipeline.training.augmentation.occlusion import occlude_structures
from tests.support.detections import make_detections


def sample_occlusions(*rows):
    """Return a black image with a dot pattern in each box, and its (image, boxes) occlusions for many seeds."""
    image = torch.zeros(300, 400)
    for x0, y0, x1, y1, *_ in rows:
        image[y0:y1:2, x0:x1:2] = 255
    return image, [occlude_structures(np.random.default_rng(seed), image, make_detections(*rows)) for seed in range(60)]


def test_score_is_zero_exactly_when_box_is_occluded():
    original, outputs = sample_occlusions((60, 60, 100, 80, 1, 0), (260, 210, 290, 240, 1, 1))
    assert {tuple(boxes.scores) for _, boxes in outputs} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    for image, boxes in outputs:
        for score, (x0, y0, x1, y1) in zip(boxes.scores, boxes.xyxy.astype(int), strict=True):
            crop = image[y0:y1, x0:x1]
            if score:
                assert torch.equal(crop, original[y0:y1, x0:x1])
            else:
                assert crop.max() < 200


def test_occlusion_marks_contained_box_but_not_overlapping_neighbor():
    _, outputs = sample_occlusions((100, 100, 180, 160, 1, 0), (120, 110, 140, 130, 1, 1), (170, 100, 250, 160, 1, 2))
    scores_with_first_occluded = {tuple(boxes.scores) for _, boxes in outputs if not boxes.scores[0]}
    assert scores_with_first_occluded == {(0, 0, 0), (0, 0, 1)}


@pytest.mark.parametrize("rows", [[], [(10, 10, 390, 290, 1, 0)]])
def test_image_without_small_boxes_is_unchanged(rows):
    original, outputs = sample_occlusions(*rows)
    assert all(torch.equal(image, original) and boxes.scores.all() for image, boxes in outputs)


def test_flat_fill_occurs_only_on_request():
    image = 255 * torch.rand(120, 120, generator=torch.Generator().manual_seed(0))
    boxes = make_detections((40, 40, 70, 70))

    def count_flat_fills(probability):
        outputs = [occlude_structures(np.random.default_rng(seed), image, boxes, probability) for seed in range(60)]
        return sum(occluded[45:65, 45:65].std() < 1e-3 for occluded, _ in outputs)

    assert count_flat_fills(0) == 0
    assert count_flat_fills(0.4) > 2
