import numpy as np
import pytest

from pipeline.core.orientation import Orientation
from pipeline.data.orientation.estimator import estimate_orientations
from pipeline.data.orientation.features import compute_feature_maps, reorient_feature_maps
from pipeline.data.synthetic.datasets import SCANNERS, generate_sample
from tests.support.speckle import generate_speckle

EXPECTED_BY_ORIENTATION = {
    Orientation.ROTATED_90: {Orientation.ROTATED_90},
    Orientation.TRANSPOSED: {Orientation.ROTATED_90},
    Orientation.ROTATED_270: {Orientation.ROTATED_270},
    Orientation.TRANSVERSE: {Orientation.ROTATED_270},
    Orientation.ROTATED_180: {Orientation.ROTATED_180, Orientation.INVERTED},
    Orientation.INVERTED: {Orientation.ROTATED_180, Orientation.INVERTED},
}


@pytest.mark.parametrize("orientation", Orientation)
def test_reoriented_feature_maps_equal_those_of_the_reoriented_image(orientation):
    image = generate_speckle((150, 224))
    actual = reorient_feature_maps(compute_feature_maps(image), orientation)
    np.testing.assert_allclose(actual, compute_feature_maps(orientation.to_upright(image)), atol=1e-4)


@pytest.mark.parametrize("scanner_name", SCANNERS)
def test_estimator_finds_the_side_of_the_probe(scanner_name):
    image, _ = generate_sample(scanner_name, seed=7, index=0)
    assert estimate_orientations(image, image) == ()
    for orientation, expected in EXPECTED_BY_ORIENTATION.items():
        stored = orientation.to_stored(image)
        best_candidate = max(estimate_orientations(stored, stored), key=lambda candidate: candidate.log_odds)
        assert best_candidate.orientation in expected
        assert best_candidate.log_odds > 5


@pytest.mark.parametrize("size_hw", [(1, 1), (1, 5000), (300, 400)])
@pytest.mark.parametrize("level", [0, 255])
def test_flat_image_favors_no_orientation(size_hw, level):
    image = np.full(size_hw, level, np.uint8)
    assert all(abs(candidate.log_odds) < 0.01 for candidate in estimate_orientations(image, image))
