"""TTA policies, driven by a simulated detector whose scores depend on the view's scale."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.detections import Detections
from pipeline.core.geometry import get_window_size
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.inference.adaptive_tta import AdaptiveTTAPolicy, estimate_training_scale
from pipeline.inference.tta import PREVIEW_VIEW_SET, count_parallel_views, create_tta_policy
from pipeline.inference.views import compute_visibility_mask
from pipeline.training.recipes import RECIPES

IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 0)
VIEW_SETS = ["fast", "paper", "single", PREVIEW_VIEW_SET]


@pytest.fixture
def manifest(phantom):
    return phantom.manifest


def scale_scores(detections, factor):
    return replace(detections, scores=detections.scores * factor)


def get_view_scale(view):
    return view.size_hw[0] / get_window_size(view.window_xyxy)[0]


def select_views(manifest, detect_view):
    policy = AdaptiveTTAPolicy(IMAGE.shape, manifest)
    while views := policy.get_next_views():
        policy.update([detect_view(view) for view in views])
    return policy.get_result().views


def simulate_adaptive_tta(manifest, ground_truth, jitter_px=0):
    """Return the selected views, given scores that fall off as a view departs from the training scale."""
    rng = np.random.default_rng(0)
    training_scale = estimate_training_scale(ground_truth, manifest.structures)

    def detect_view(view):
        score = 0.95 * np.exp(-(np.log(get_view_scale(view) / training_scale) ** 4) / 0.1)
        return scale_scores(ground_truth.translate(*rng.normal(0, jitter_px, 2)), score)

    return select_views(manifest, detect_view)


def test_adaptive_tta_uses_more_views_on_harder_images(manifest):
    assert len(simulate_adaptive_tta(manifest, GROUND_TRUTH)) == 2
    assert len(simulate_adaptive_tta(manifest, GROUND_TRUTH, jitter_px=25)) == 5
    assert len(simulate_adaptive_tta(manifest, scale_scores(GROUND_TRUTH, 0.68))) == 6


@pytest.mark.parametrize("anatomy_scale", [0.45, 0.7, 1.5])
def test_crop_contains_anatomy_at_training_scale(anatomy_scale, manifest):
    center = np.tile(GROUND_TRUTH.centers_xy.mean(axis=0), 2)
    scaled_xyxy = (GROUND_TRUTH.xyxy - center) * anatomy_scale + center
    ground_truth = GROUND_TRUTH.with_boxes(scaled_xyxy).clip_to_image(IMAGE.shape)
    training_scale = estimate_training_scale(ground_truth, manifest.structures)

    views = simulate_adaptive_tta(manifest, ground_truth)

    nearest_view = min(views, key=lambda view: abs(np.log(get_view_scale(view) / training_scale)))
    assert get_view_scale(nearest_view) / training_scale == pytest.approx(1, abs=0.1)
    assert compute_visibility_mask([nearest_view], ground_truth.centers_xy).all()


def test_crops_are_turned_only_for_a_freely_rotated_model_and_still_contain_the_anatomy(manifest):
    training = manifest.training.model_copy(update={"free_rotation_probability": 0.5})
    rotated_manifest = manifest.model_copy(update={"training": training})
    wide_anatomy = GROUND_TRUTH.with_boxes(GROUND_TRUTH.xyxy * [1, 0.4, 1, 0.4])

    views = simulate_adaptive_tta(rotated_manifest, wide_anatomy, jitter_px=25)

    assert {90, 180, 270} <= {view.degrees for view in views}
    assert not any(view.degrees for view in simulate_adaptive_tta(manifest, wide_anatomy, jitter_px=25))
    turned_view = next(view for view in simulate_adaptive_tta(rotated_manifest, wide_anatomy) if view.degrees)
    assert turned_view.degrees == 90
    assert compute_visibility_mask([turned_view], wide_anatomy.xyxy.reshape(-1, 2)).all()


def test_adaptive_tta_skips_largest_scale_without_detections(manifest):
    views = select_views(manifest, lambda view: Detections.empty())
    assert [view.size_hw[0] for view in views] == [205, 333, 128]


def test_crop_margin_is_wider_while_a_structure_is_missing(manifest):
    complete = GROUND_TRUTH.with_boxes(GROUND_TRUTH.xyxy / 2 + 100)
    # The crux is central, so the other structures span the same region without it.
    without_crux = complete[complete.labels != manifest.class_names.index("CR")]
    _, complete_width = get_window_size(simulate_adaptive_tta(manifest, complete)[-2].window_xyxy)
    _, partial_width = get_window_size(simulate_adaptive_tta(manifest, without_crux)[-2].window_xyxy)
    assert partial_width > complete_width


@pytest.mark.parametrize(
    ("source_score", "adapted_score", "expected_modes"),
    [
        pytest.param(0.95, 0.99, [False, False], id="not needed"),
        pytest.param(0.2, 0.95, [False, True, True, True], id="adopted"),
        pytest.param(0.68, 0.3, [False, True, False, False, False, False], id="abandoned"),
        pytest.param(0.2, 0.6, [False], id="discarded"),
    ],
)
def test_test_time_norm_dominates_only_with_high_coverage(source_score, adapted_score, expected_modes, manifest):
    def detect_view(view):
        return scale_scores(GROUND_TRUTH, adapted_score if view.test_time_norm else source_score)

    assert [view.test_time_norm for view in select_views(manifest, detect_view)] == expected_modes


def test_detectron2_model_gets_no_test_time_norm(manifest):
    detectron2_manifest = manifest.model_copy(update={"architecture": RECIPES["resnet18-fpn"].architecture})
    views = simulate_adaptive_tta(detectron2_manifest, scale_scores(GROUND_TRUTH, 0.68))
    assert [view.test_time_norm for view in views] == [False] * 5


@pytest.mark.parametrize("view_set", VIEW_SETS)
def test_policy_is_unaffected_by_pickling_and_repeated_queries(view_set, manifest):
    detections = scale_scores(GROUND_TRUTH, 0.68)
    policy = create_tta_policy(view_set, IMAGE.shape, manifest)
    restored = create_tta_policy(view_set, IMAGE.shape, manifest)
    while views := policy.get_next_views():
        restored = pickle.loads(pickle.dumps(restored))
        assert restored.get_next_views() == restored.get_next_views() == views
        assert len(views) == count_parallel_views(view_set)
        policy.update([detections] * len(views))
        restored.update([detections] * len(views))
    assert restored.get_next_views() == []
    assert restored.get_result().views == policy.get_result().views
    assert policy.is_adaptive == (view_set == "fast")


@pytest.mark.parametrize("view_set", VIEW_SETS)
def test_policy_rejects_calls_out_of_sequence(view_set, manifest):
    policy = create_tta_policy(view_set, IMAGE.shape, manifest)
    with pytest.raises(RuntimeError, match="before the TTA policy finished"):
        policy.get_result()
    with pytest.raises(ValueError, match="got 2"):
        policy.update([GROUND_TRUTH] * 2)
