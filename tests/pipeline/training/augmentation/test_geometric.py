import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from pipeline.core.detections import Detections
from pipeline.inference.views import View
from pipeline.training.augmentation.geometric import (
    project_crowd_boxes,
    project_visible_boxes,
    render_rotated_view,
    sample_free_rotation,
)
from tests.support.detections import make_detections

# A thin diagonal shape, whose box is a poor description of it.
OUTLINE = np.array([[0, 0], [0.2, 0], [1, 0.8], [1, 1], [0.8, 1], [0, 0.2]])
BOX = make_detections((70, 60, 130, 130))


@given(degrees=st.floats(-180, 180), flip=st.booleans())
def test_outlined_box_encloses_the_rendered_shape_tightly_at_any_angle(degrees, flip):
    image = Image.new("L", (220, 200))
    # Pillow addresses pixel centers, and fills the pixels on the outline too.
    ImageDraw.Draw(image).polygon((OUTLINE * [59, 69] + [70, 60]).ravel().tolist(), fill=255)
    view = View((25, 20, 185, 170), (120, 128), flip, degrees)

    rows, columns = np.nonzero(render_rotated_view(np.asarray(image).copy(), view).numpy() > 64)
    rendered_xyxy = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(project_visible_boxes(view, BOX, (OUTLINE,)).xyxy[0], rendered_xyxy, atol=1.5)


def test_rotated_view_has_no_black_corners_inside_the_image():
    view = View((100, 100, 200, 200), (64, 64), degrees=45)
    assert render_rotated_view(np.full((300, 300), 90, np.uint8), view).min() == 90


def test_boxes_without_outlines_are_turned_by_quarter_turns_only():
    view = View((0, 0, 64, 64), (64, 64), degrees=7)
    rng = np.random.default_rng(0)
    assert {sample_free_rotation(rng, view, (None,)).degrees for _ in range(40)} == {7, 97, 187, 277}
    assert len({sample_free_rotation(rng, view, (None, OUTLINE)).degrees // 45 for _ in range(80)}) == 8


def test_crowd_box_covers_its_rotated_corners():
    view = View((0, 0, 100, 100), (100, 100), degrees=45)
    projected = project_crowd_boxes(view, make_detections((40, 40, 60, 60)))
    assert projected.sizes_wh[0] == pytest.approx([20 * 2**0.5] * 2)
    assert len(project_crowd_boxes(view, Detections.empty())) == 0
