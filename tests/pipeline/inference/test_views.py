import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.inference.transforms import render_view
from pipeline.inference.views import View, build_views, compute_visibility_mask, group_views_by_shape
from pipeline.models.manifest import Preprocessing
from tests.support.detections import make_detections, make_detections_strategy

PREPROCESSING = Preprocessing(short_side_px=800, max_long_side_px=2666)
MIN_COORDINATES = st.integers(-20, 40)
MAX_COORDINATES = st.integers(260, 340)
VIEW_SIDES = st.integers(250, 400)
VIEWS = st.builds(
    View,
    window_xyxy=st.tuples(MIN_COORDINATES, MIN_COORDINATES, MAX_COORDINATES, MAX_COORDINATES),
    size_hw=st.tuples(VIEW_SIDES, VIEW_SIDES),
    flip=st.booleans(),
    degrees=st.floats(-8, 8),
)


@given(VIEWS, make_detections_strategy())
def test_to_frame_inverts_to_view(view, detections):
    np.testing.assert_allclose(view.to_frame(view.to_view(detections)).xyxy, detections.xyxy, atol=1e-6)


@given(VIEWS)
def test_transformed_box_matches_rendered_thin_ellipse(view):
    y, x = np.mgrid[:300, :300] + 0.5
    image = 255 * (((x - 140) / 70) ** 2 + ((y - 170) / 9) ** 2 <= 1)
    foreground_xy = np.argwhere(render_view(torch.tensor(image).byte(), view).numpy() > 127)[:, ::-1]
    expected_xyxy = [[*foreground_xy.min(axis=0), *foreground_xy.max(axis=0) + 1]]
    np.testing.assert_allclose(view.to_view(make_detections((70, 161, 210, 179))).xyxy, expected_xyxy, atol=2)


def test_to_view_crops_resizes_and_flips():
    view = View((10, 20, 110, 70), (100, 200), flip=True)
    assert view.to_view(make_detections((20, 30, 40, 40))).xyxy.tolist() == [[140, 20, 180, 40]]


def test_inverse_rotation_restores_height_of_thin_box():
    view = View((0, 0, 600, 400), (400, 600), degrees=5)
    rotated = view.to_view(make_detections((100, 200, 363, 234)))
    corner_hull_wh = rotated.sizes_wh @ np.abs(view.rotation_matrix)
    assert corner_hull_wh[0, 1] == pytest.approx(63.6, abs=0.1)
    assert view.to_frame(rotated).sizes_wh[0] == pytest.approx([263, 34])


def test_inverse_rotation_keeps_positive_area():
    view = View((0, 0, 600, 400), (400, 600), degrees=20)
    assert view.to_frame(make_detections((0, 0, 500, 5))).sizes_wh[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_xyxy": (5, 0, 5, 10), "size_hw": (10, 10)}, r"window_xyxy=\(5, 0, 5, 10\)"),
        ({"window_xyxy": (0, 0, 10, 10), "size_hw": (0, 10)}, r"size_hw=\(0, 10\)"),
        ({"window_xyxy": (0, 0, 10, 10), "size_hw": (10, 10), "degrees": -31}, "degrees=-31"),
        ({"window_xyxy": (0, 0, 10, 10), "size_hw": (10, 10), "degrees": 135}, "degrees=135"),
    ],
)
def test_non_invertible_view_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        View(**arguments).to_frame(make_detections((1, 1, 5, 5)))


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_quarter_turn_is_inverted_exactly(degrees):
    view = View((10, 20, 110, 120), (50, 50), flip=True, degrees=degrees)
    boxes = make_detections((30, 40, 90, 50))
    np.testing.assert_allclose(view.to_frame(view.to_view(boxes)).xyxy, boxes.xyxy)


def test_visibility_mask_excludes_points_cropped_or_rotated_out():
    views = [View((50, 0, 100, 100), (100, 50)), View((0, 0, 100, 100), (100, 100), degrees=20)]
    points_xy = np.array([[20.0, 50], [70, 50], [99, 1]])
    assert compute_visibility_mask(views, points_xy).tolist() == [[False, True, True], [True, True, False]]


def test_visibility_mask_includes_window_border():
    points_xy = np.array([[3.0, 0], [52, 49], [52.01, 49]])
    assert compute_visibility_mask([View((3, 0, 52, 49), (101, 101))], points_xy).tolist() == [[True, True, False]]


def test_noise_is_deterministic_with_requested_std():
    image = torch.full((100, 100), 128).byte()
    view = View((0, 0, 100, 100), (100, 100), noise=5)
    assert torch.equal(render_view(image, view), render_view(image, view))
    assert render_view(image, view).std().item() == pytest.approx(5, abs=0.2)


def test_paper_view_set_has_eight_scales_unchanged_and_augmented():
    views = build_views("paper", (600, 900), PREPROCESSING)
    full_window = (0, 0, 900, 600)
    assert views[::2] == [View(full_window, (height, height * 3 // 2)) for height in range(500, 1300, 100)]
    transforms = [
        (view.flip, bool(view.degrees), bool(view.noise), view.window_xyxy != full_window) for view in views[1::2]
    ]
    assert np.sum(transforms, axis=0).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("image_hw", [(1, 1), (1, 50_000), (7000, 3)])
def test_view_size_is_bounded_for_extreme_aspect_ratios(image_hw):
    views = build_views("paper", image_hw, PREPROCESSING)
    assert all(1 <= side_px <= 4000 for view in views for side_px in view.size_hw)


def test_only_small_views_of_one_norm_mode_are_grouped():
    small = View((0, 0, 100, 100), (400, 400))
    large = View((0, 0, 100, 100), (800, 800))
    small_adapted = View((0, 0, 100, 100), (400, 400), test_time_norm=True)
    assert group_views_by_shape([small, large, small, large, small_adapted]) == [[0, 2], [1], [3], [4]]
