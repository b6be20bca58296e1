import numpy as np
import pytest
from PIL import Image

from pipeline.core.orientation import Orientation
from tests.support.detections import make_detections

PILLOW_METHODS = {
    Orientation.MIRRORED: Image.Transpose.FLIP_LEFT_RIGHT,
    Orientation.INVERTED: Image.Transpose.FLIP_TOP_BOTTOM,
    Orientation.ROTATED_90: Image.Transpose.ROTATE_90,
    Orientation.ROTATED_180: Image.Transpose.ROTATE_180,
    Orientation.ROTATED_270: Image.Transpose.ROTATE_270,
    Orientation.TRANSPOSED: Image.Transpose.TRANSPOSE,
    Orientation.TRANSVERSE: Image.Transpose.TRANSVERSE,
}


@pytest.mark.parametrize(("orientation", "method"), PILLOW_METHODS.items())
def test_pixels_and_boxes_transform_as_in_pillow(orientation, method):
    upright = np.zeros((20, 30), np.uint8)
    upright[2:5, 7:16] = 255
    expected = Image.fromarray(upright).transpose(method)

    stored = orientation.to_stored(upright)

    np.testing.assert_array_equal(stored, expected)
    np.testing.assert_array_equal(orientation.to_upright(stored), upright)
    assert orientation.get_upright_size(stored.shape) == upright.shape
    boxes = orientation.to_stored_boxes(make_detections((7, 2, 16, 5, 1, 0)), stored.shape)
    assert tuple(boxes.xyxy[0]) == expected.getbbox()
