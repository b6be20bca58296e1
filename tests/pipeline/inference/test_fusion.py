from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pipeline.core.detections import Detections
from pipeline.core.settings import FusionName
from pipeline.inference.fusion.baselines import apply_nms, fuse_wbf
from pipeline.inference.fusion.heatmap import render_heatmap
from pipeline.inference.fusion.methods import fuse_frame, fuse_views
from pipeline.inference.fusion.t3a import PUBLISHED, fuse_t3a
from pipeline.inference.views import View, ViewDetections
from tests.support.detections import make_detections, make_detections_strategy, to_rows

FULL_VIEW = View((0, 0, 400, 400), (400, 400))
FUSION_METHODS = get_args(FusionName)


def build_output(per_view):
    return ViewDetections([FULL_VIEW] * len(per_view), per_view)


def fuse_on_dense_grid(detections, step_px=0.1):
    """A reference implementation of eq. 1 to 5. Returns the fused boxes and the heatmap."""
    y, x = np.mgrid[0:120:step_px, 0:120:step_px]
    kernels = []
    for x0, y0, x1, y1, score, _ in to_rows(detections):
        z_x = (x - (x0 + x1) / 2) / (0.2 * (x1 - x0))
        z_y = (y - (y0 + y1) / 2) / (0.2 * (y1 - y0))
        kernels.append(score * np.exp(-(z_x**2 + z_y**2) / 2))
    kernels = np.array(kernels)
    heatmap = kernels.sum(axis=0)

    fused_xyxy = []
    for row, column in np.argwhere((heatmap == ndimage.maximum_filter(heatmap, 5)) & (heatmap > 0.05)):
        weights = kernels[:, row, column]
        is_contributor = weights > 0.1
        if is_contributor.any():
            fused_xyxy.append(np.average(detections.xyxy[is_contributor], axis=0, weights=weights[is_contributor]))
    return np.array(fused_xyxy), heatmap


@pytest.mark.parametrize("seed", range(12))
def test_t3a_matches_dense_reference(seed):
    rng = np.random.default_rng(seed)
    centers_xy = np.repeat(rng.uniform(25, 95, (3, 2)), 4, axis=0) + rng.normal(0, 2.5, (12, 2))
    sizes_wh = np.repeat(rng.uniform(10, 40, (3, 2)), 4, axis=0) * rng.uniform(0.8, 1.25, (12, 2))
    boxes_xyxy = np.hstack([centers_xy - sizes_wh / 2, centers_xy + sizes_wh / 2])
    detections = Detections.from_arrays(boxes_xyxy, rng.uniform(0.03, 1, 12), [0] * 12)
    expected_xyxy, expected_heatmap = fuse_on_dense_grid(detections)

    fused = fuse_t3a([detections[view_index::4] for view_index in range(4)], settings=PUBLISHED)

    np.testing.assert_allclose(sorted(fused.xyxy.tolist()), sorted(expected_xyxy.tolist()), atol=0.1)
    np.testing.assert_allclose(render_heatmap(detections, (120, 120), 0.2), expected_heatmap[5::10, 5::10], atol=1e-9)


@pytest.mark.parametrize(
    ("per_view", "expected"),
    [
        pytest.param(
            [[(0, 0, 20, 20, 0.8)], [(2, 0, 22, 20, 0.8)]],
            [(1, 0, 21, 20, 0.8 * np.exp(-1 / 32), 0)],
            id="equal scores give the midpoint",
        ),
        # The boxes share a center, so both kernels are 1 at the peak and the weights equal the scores.
        pytest.param([[(10, 10, 30, 30, 0.9)], [(6, 6, 34, 34, 0.3)]], [(9, 9, 31, 31, 0.6, 0)], id="weighted mean"),
        pytest.param([[(10, 10, 30, 30, 0.9)], [(6, 6, 34, 34, 0.09)]], [(10, 10, 30, 30, 0.45, 0)], id="below eta"),
        pytest.param([[(0, 0, 20, 20, 0.07)], []], [], id="peak above tau without contributors"),
        pytest.param([[(0, 0, 20, 20, 0.9)] * 3, []], [(0, 0, 20, 20, 0.45, 0)], id="one vote per view"),
        pytest.param(
            [[(0, 0, 20, 20, 0.8, 0)], [(0, 0, 20, 20, 0.6, 1)]],
            [(0, 0, 20, 20, 0.4, 0), (0, 0, 20, 20, 0.3, 1)],
            id="classes are independent",
        ),
    ],
)
def test_published_t3a_on_worked_examples(per_view, expected):
    fused = fuse_t3a([make_detections(*rows) for rows in per_view], settings=PUBLISHED)
    assert to_rows(fused) == [pytest.approx(row, abs=0.01) for row in expected]


@pytest.mark.parametrize(("tau", "expected_count"), [(0.59, 1), (0.61, 0)])
def test_t3a_drops_peak_below_tau(tau, expected_count):
    per_view = [make_detections((0, 0, 20, 20, 0.3))] * 2
    assert len(fuse_t3a(per_view, settings=replace(PUBLISHED, tau=tau))) == expected_count


def test_view_abstains_on_box_outside_its_crop():
    per_view = [make_detections((0, 0, 20, 20, 0.8)), make_detections()]
    views = [FULL_VIEW, View((100, 100, 400, 400), (300, 300))]
    assert fuse_t3a(per_view, views).scores == pytest.approx([0.8])
    assert fuse_t3a(per_view, views, PUBLISHED).scores == pytest.approx([0.8])
    assert fuse_t3a(per_view, [FULL_VIEW, FULL_VIEW], PUBLISHED).scores == pytest.approx([0.4])


@pytest.mark.parametrize(("score_mode", "expected"), [("vote", 0.4), ("best", 0.9), ("mean", 0.75)])
def test_t3a_score_modes(score_mode, expected):
    per_view = [make_detections((0, 0, 10, 10, 0.9)), make_detections((0, 0, 10, 10, 0.3)), make_detections()]
    assert fuse_t3a(per_view, settings=replace(PUBLISHED, score=score_mode)).scores == pytest.approx([expected])


def test_default_t3a_separates_low_iou_boxes_at_one_peak():
    square = make_detections((0, 0, 40, 40, 0.9))
    flat = make_detections((0, 15, 40, 25, 0.9))
    per_view = [square, square, flat]
    assert to_rows(fuse_t3a(per_view)) == [
        pytest.approx((0, 0, 40, 40, 0.6, 0)),
        pytest.approx((0, 15, 40, 25, 0.3, 0)),
    ]
    assert to_rows(fuse_t3a(per_view, settings=PUBLISHED)) == [pytest.approx((0, 5, 40, 35, 0.9, 0))]


def test_nms_keeps_box_that_overlaps_only_a_suppressed_box():
    chain = make_detections((0, 0, 10, 10, 0.9), (3, 0, 13, 10, 0.8), (6, 0, 16, 10, 0.7), (0, 0, 10, 10, 0.6, 1))
    assert apply_nms(chain).scores.tolist() == [0.9, 0.7, 0.6]


def test_wbf_averages_by_score_and_discounts_unmatched_boxes():
    first = make_detections((0, 0, 20, 20, 0.9), (50, 50, 60, 60, 0.8))
    second = make_detections((4, 0, 24, 20, 0.3))
    assert to_rows(fuse_wbf([first, second])) == [
        pytest.approx((1, 0, 21, 20, 0.6, 0)),
        pytest.approx((50, 50, 60, 60, 0.4, 0)),
    ]


@pytest.mark.parametrize("method", FUSION_METHODS)
@pytest.mark.parametrize("view_count", [1, 3])
def test_invalid_boxes_and_empty_views_fuse_to_empty(method, view_count):
    invalid = make_detections((np.nan, 0, 5, 5), (0, 0, np.inf, 5), (3, 3, 3, 9), (9, 9, 1, 1), (0, 0, 5, 5, np.nan))
    per_view = [invalid, make_detections(), make_detections()][:view_count]
    assert len(fuse_views(build_output(per_view), method)) == 0


@pytest.mark.parametrize("method", FUSION_METHODS)
@given(per_view=st.lists(make_detections_strategy(), min_size=1, max_size=5), copy_count=st.integers(1, 3))
def test_fused_scores_and_boxes_are_bounded_by_inputs(method, per_view, copy_count):
    duplicated = [Detections.concatenate([detections] * copy_count) for detections in per_view]
    pooled = Detections.concatenate(per_view)

    fused = fuse_views(build_output(duplicated), method)

    assert ((fused.scores > 0) & (fused.scores <= 1 + 1e-12)).all()
    assert len(fused) or not (pooled.scores > 0.4).any()
    for box_xyxy, label in zip(fused.xyxy, fused.labels, strict=True):
        input_xyxy = pooled.xyxy[pooled.labels == label]
        assert (input_xyxy.min(axis=0) - 1e-6 <= box_xyxy).all()
        assert (box_xyxy <= input_xyxy.max(axis=0) + 1e-6).all()


def test_fuse_frame_fuses_panes_separately_in_frame_pixels():
    output = build_output([make_detections((0, 0, 20, 20, 0.8))] * 2)
    fused = fuse_frame([(0, 0, 400, 400), (400, 10, 800, 410)], [output, output])
    assert to_rows(fused) == [pytest.approx((0, 0, 20, 20, 0.8, 0)), pytest.approx((400, 10, 420, 30, 0.8, 0))]
