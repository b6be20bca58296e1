from dataclasses import replace

import numpy as np
import pytest

from pipeline import api
from pipeline.core.detections import Detections, compute_match_mask
from pipeline.core.orientation import Orientation, OrientationCandidate
from pipeline.core.records import FrameInfo
from pipeline.core.settings import ScreenSettings
from pipeline.data.decoders.dispatch import read_frame
from pipeline.data.sources import create_input_source
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.inference.sharding import plan_shards
from pipeline.inference.tta import create_tta_policy
from pipeline.models.registry import open_model
from pipeline.screening.dispatch import screen_frames
from pipeline.screening.flow import screen_files
from pipeline.screening.interfaces import DecodedFrame
from pipeline.screening.local import LocalReaderPool, LocalScreener
from tests.support import scans
from tests.support.environment import REAL_DATA

IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, seed=7, index=0)
SINGLE_VIEW = ScreenSettings("single")


@pytest.fixture(scope="module")
def screener(phantom):
    return LocalScreener.from_model(phantom)


def assert_twin_result(actual, upright, orientation):
    assert actual.assessment == upright.assessment
    assert actual.view_descriptions == tuple(f"{view} {orientation.label}" for view in upright.view_descriptions)
    for name in ("detections", "heatmap_boxes"):
        expected = orientation.to_stored_boxes(getattr(upright, name), actual.frame.size_hw)
        np.testing.assert_allclose(getattr(actual, name).xyxy, expected.xyxy, atol=1e-3)


@pytest.mark.parametrize(
    ("view_set", "orientation"),
    [
        ("fast", Orientation.ROTATED_90),
        ("single", Orientation.ROTATED_270),
        pytest.param("paper", Orientation.ROTATED_90, marks=pytest.mark.slow),
    ],
)
def test_quarter_turn_reproduces_the_upright_result(screener, view_set, orientation):
    settings = ScreenSettings(view_set)
    upright = screener.screen_image(IMAGE, settings=settings)
    assert upright.assessment.verdict == "standard"
    assert_twin_result(screener.screen_image(orientation.to_stored(IMAGE), settings=settings), upright, orientation)


@pytest.mark.parametrize("orientation", [Orientation.ROTATED_180, Orientation.INVERTED, Orientation.TRANSPOSED])
def test_api_returns_boxes_in_stored_pixels(phantom, orientation):
    stored = orientation.to_stored(IMAGE)
    boxes = api.load("phantom")(stored)
    labels = [phantom.manifest.class_names.index(name) for name in boxes.labels]
    actual = Detections.from_arrays(boxes.xyxy, boxes.scores, labels)
    expected = orientation.to_stored_boxes(GROUND_TRUTH, stored.shape)
    assert compute_match_mask(expected, actual[actual.scores > 0.5]).all()


def test_each_pane_has_its_own_orientation(screener):
    height, width = IMAGE.shape
    image = np.hstack([IMAGE, IMAGE[::-1]])
    panes = ((0, 0, width, height), (width, 0, 2 * width, height))
    candidates = {panes[1]: (OrientationCandidate(Orientation.INVERTED, 10),)}
    frame = FrameInfo(0, image.shape, panes, orientation_candidates=candidates)

    [result] = screen_frames([DecodedFrame(frame, image)], screener, "single", "t3a")

    assert result.view_descriptions == ("1.00", "1.00 inverted")
    left_xyxy, right_xyxy = np.split(result.detections.xyxy, 2)
    x0, y0, x1, y1 = left_xyxy.T
    np.testing.assert_allclose(right_xyxy.T, [x0 + width, height - y1, x1 + width, height - y0], atol=1e-3)


def test_rejected_candidate_leaves_the_upright_result_unchanged(screener):
    expected = screener.screen_image(IMAGE)
    candidates = {expected.frame.panes[0]: (OrientationCandidate(Orientation.INVERTED, 0),)}
    frame = DecodedFrame(replace(expected.frame, orientation_candidates=candidates), IMAGE)

    [actual] = screen_frames([frame], screener, "fast", "t3a")

    assert (actual.assessment, actual.view_descriptions) == (expected.assessment, expected.view_descriptions)
    np.testing.assert_array_equal(actual.detections.xyxy, expected.detections.xyxy)


@pytest.mark.parametrize(
    ("log_odds", "stored_score", "candidate_score", "expected"),
    [
        pytest.param(10, 0.9, 0.85, Orientation.INVERTED, id="symmetric plane follows the texture"),
        pytest.param(10, 0.7, 0.2, Orientation.UPRIGHT, id="detector overrules the texture"),
        pytest.param(10, 0.15, 0.05, Orientation.UPRIGHT, id="texture alone does not turn a poor image"),
        pytest.param(0, 0.8, 0.9, Orientation.UPRIGHT, id="small gain is ignored"),
        pytest.param(0, 0.2, 0.9, Orientation.INVERTED, id="large gain decides"),
    ],
)
def test_search_weighs_texture_and_coverage(phantom, log_odds, stored_score, candidate_score, expected):
    candidates = [OrientationCandidate(Orientation.INVERTED, log_odds)]
    policy = create_tta_policy("preview", IMAGE.shape, phantom.manifest, candidates)
    scores = (stored_score, candidate_score)
    policy.update([replace(GROUND_TRUTH, scores=np.full(len(GROUND_TRUTH), score)) for score in scores])
    # The winning preview is reused.
    assert policy.get_next_views() == []
    assert policy.get_result().orientation is expected


def test_fixed_views_of_a_pane_with_uncertain_orientation_stay_on_one_detector(phantom):
    pane = (0, 0, 640, 480)
    candidates = (OrientationCandidate(Orientation.INVERTED, 10),)
    frame = FrameInfo(0, (480, 640), (pane,), orientation_candidates={pane: candidates})
    shards_per_detector = plan_shards([frame, frame], "paper", phantom.manifest, [0, 0])
    actual = [[(shard.views, shard.orientation_candidates) for shard in shards] for shards in shards_per_detector]
    assert actual == [[(None, candidates)]] * 2


@pytest.mark.slow
def test_keyframes_of_a_turned_clip_are_those_of_its_twin(screener, tmp_path):
    occluded = IMAGE.copy()
    occluded[:, IMAGE.shape[1] // 2 :] //= 8
    frames = np.stack([occluded] * 9 + [IMAGE] + [occluded] * 2)
    (tmp_path / "upright").write_bytes(scans.encode_dicom(frames))
    (tmp_path / "turned").write_bytes(scans.encode_dicom(Orientation.ROTATED_90.to_stored(frames).copy()))
    listing = create_input_source(tmp_path).list_files()

    batches = screen_files(listing.files, LocalReaderPool(listing.source), screener, SINGLE_VIEW)

    best_frames = {result.source: result.best_frame for batch in batches for result in batch}
    assert best_frames["turned"].frame.index == best_frames["upright"].frame.index == 9
    assert_twin_result(best_frames["turned"], best_frames["upright"], Orientation.ROTATED_90)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("model_name", "pattern"), [("first-trimester", "cases/reference.jpg"), ("fetal-head", "data/head/voluson-val/*/*")]
)
def test_real_scan_reproduces_the_upright_result(model_name, pattern):
    real_screener = LocalScreener.from_model(open_model(model_name))
    image, _ = read_frame(min(REAL_DATA.parent.glob(pattern)))
    upright = real_screener.screen_image(image)
    assert upright.assessment.verdict == "standard"
    for orientation in (Orientation.ROTATED_90, Orientation.ROTATED_180, Orientation.ROTATED_270, Orientation.INVERTED):
        assert_twin_result(real_screener.screen_image(orientation.to_stored(image)), upright, orientation)
