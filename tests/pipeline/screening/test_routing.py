"""Routing and the search of clips, with a scripted classifier and detector."""

import numpy as np
import pytest

from pipeline.core.detections import Detections
from pipeline.core.geometry import crop_image
from pipeline.core.planes import PLANE_NAMES
from pipeline.core.records import FrameInfo, FrameResult, PlaneAssessment, ReasonCode
from pipeline.core.settings import ScreenSettings
from pipeline.data.sources import create_input_source
from pipeline.screening.dispatch import screen_frames
from pipeline.screening.flow import screen_files
from pipeline.screening.interfaces import DecodedFrame
from pipeline.screening.local import LocalReaderPool
from pipeline.screening.routing import Router
from tests.support import scans
from tests.support.speckle import generate_speckle

HEAD = "trans-ventricular"
PROFILE = "mid-sagittal"
ROUTER = Router((PROFILE, HEAD))
HEAD_ONLY_ROUTER = Router((HEAD,), grades_every_frame=True)
FRAME_HW = (48, 64)
LEFT_PANE = (0, 0, 64, 48)
RIGHT_PANE = (64, 0, 128, 48)
TEXTURES = [generate_speckle(FRAME_HW, seed=seed) for seed in range(3)]


def draw_pane(plane, quality_percent=50, texture_index=0):
    """Return speckle whose two central pixels tell `ScriptedScreener` the plane and the quality."""
    pane = TEXTURES[texture_index % len(TEXTURES)].copy()
    pane[24, 32:34] = PLANE_NAMES.index(plane), quality_percent
    return pane


def build_probabilities(*probabilities_by_pane):
    return np.array([[pane.get(name, 0) for name in PLANE_NAMES] for pane in probabilities_by_pane])


class ScriptedScreener:
    batch_size = 2
    max_batches_in_flight = 2

    def __init__(self, router):
        self.router = router
        self.graded = []
        self.classified_indices = []

    def classify_frames(self, frames):
        for frame in frames:
            self.classified_indices.append(frame.info.index)
            scripts = [self.read_script(frame, pane) for pane in frame.info.panes]
            yield build_probabilities(*({plane: 0.5 + quality / 2} for plane, quality in scripts))

    def grade_frames(self, frames, plane, view_set, fusion):
        for frame in frames:
            scripts = [self.read_script(frame, pane) for pane in frame.info.panes]
            self.graded += [(plane, shown_plane) for shown_plane, _ in scripts]
            quality = max(quality for _, quality in scripts)
            assessment = PlaneAssessment("standard" if quality > 0.5 else "non-standard", quality, (), (), quality, 1)
            yield FrameResult(frame.info, Detections.empty(), assessment).to_stored_pixels()

    @staticmethod
    def read_script(frame, pane):
        plane_index, quality_percent = crop_image(frame.image, pane)[24, 32:34].tolist()
        return PLANE_NAMES[plane_index], quality_percent / 100


def screen_panes(router, *frames, **frame_fields):
    """Screen frames, each given as one or two panes. Returns their results, and what reached the detectors."""
    screener = ScriptedScreener(router)
    decoded_frames = []
    for index, panes in enumerate(frames):
        image = np.hstack(panes)
        info = FrameInfo(index, image.shape, (LEFT_PANE, RIGHT_PANE)[: len(panes)], **frame_fields)
        decoded_frames.append(DecodedFrame(info, image))
    return list(screen_frames(decoded_frames, screener, "fast", "t3a")), screener.graded


def screen_clip(directory, router, panes, **settings):
    (directory / "clip").write_bytes(scans.encode_dicom(np.stack(panes)))
    listing = create_input_source(directory).list_files()
    screener = ScriptedScreener(router)
    batches = screen_files(listing.files, LocalReaderPool(listing.source), screener, ScreenSettings(**settings))
    [result] = [result for batch in batches for result in batch]
    assert result.status == "ok", result.reason
    assert len(set(screener.classified_indices)) == len(screener.classified_indices), "a frame was classified twice"
    return result, screener.graded


@pytest.mark.parametrize(
    ("router", "probabilities", "expected_plane", "expected_grader"),
    [
        pytest.param(ROUTER, {HEAD: 0.9, "other": 0.1}, HEAD, HEAD, id="graded plane"),
        pytest.param(ROUTER, {"femur": 0.9, HEAD: 0.1}, "femur", None, id="recognized plane"),
        pytest.param(ROUTER, {"other": 0.6, PROFILE: 0.4}, PROFILE, PROFILE, id="poor attempt"),
        pytest.param(ROUTER, {"brain-other": 0.6, HEAD: 0.4}, HEAD, HEAD, id="poor attempt at the head"),
        pytest.param(ROUTER, {"other": 0.95, PROFILE: 0.05}, "other", None, id="no attempt"),
        pytest.param(ROUTER, {"other": 0.6, "femur": 0.4}, "other", None, id="near miss of a recognized plane"),
        pytest.param(ROUTER, {"trans-thalamic": 0.55, HEAD: 0.45}, "trans-thalamic", None, id="another standard plane"),
        pytest.param(HEAD_ONLY_ROUTER, {"trans-thalamic": 0.55, HEAD: 0.45}, HEAD, HEAD, id="uncertain, one model"),
        pytest.param(HEAD_ONLY_ROUTER, {"femur": 0.95, HEAD: 0.05}, "femur", HEAD, id="certain, one model"),
    ],
)
def test_router_selects_plane_and_grader(router, probabilities, expected_plane, expected_grader):
    route = router.route_frame(FrameInfo(0, FRAME_HW, (LEFT_PANE,)), build_probabilities(probabilities))
    assert (route.recognition.plane, route.grader_plane) == (expected_plane, expected_grader)
    assert route.recognition.score == probabilities[expected_plane]


def test_each_frame_reaches_only_the_detector_of_its_plane_and_keeps_its_position():
    planes = [PLANE_NAMES[index] for index in np.random.default_rng(0).integers(len(PLANE_NAMES), size=41)]
    results, graded = screen_panes(ROUTER, *([draw_pane(plane)] for plane in planes))
    assert [(result.frame.index, result.plane) for result in results] == list(enumerate(planes))
    assert sorted(graded) == sorted((plane, plane) for plane in planes if plane in (HEAD, PROFILE))
    assert [result.assessment is not None for result in results] == [plane in (HEAD, PROFILE) for plane in planes]


@pytest.mark.parametrize("plane", sorted(set(PLANE_NAMES) - {HEAD}))
def test_one_model_never_passes_another_plane(plane):
    [result], _ = screen_panes(HEAD_ONLY_ROUTER, [draw_pane(plane, quality_percent=99)])
    [reason] = result.assessment.reasons
    assert (result.assessment.verdict, result.assessment.quality) == ("non-standard", 0)
    assert (reason.code, reason.text) == (ReasonCode.OTHER_PLANE, f"shows another plane: {plane}")


@pytest.mark.parametrize("router", [ROUTER, HEAD_ONLY_ROUTER])
def test_split_screen_is_graded_on_the_pane_of_the_graded_plane(router):
    panes = [draw_pane("trans-thalamic", quality_percent=99), draw_pane(HEAD, quality_percent=20)]
    [result], graded = screen_panes(router, panes)
    assert graded == [(HEAD, HEAD)]
    assert (result.plane, result.assessment.verdict) == (HEAD, "non-standard")
    assert result.frame.panes == (LEFT_PANE, RIGHT_PANE)
    assert [recognition.plane for recognition in result.pane_recognitions] == ["trans-thalamic", HEAD]


@pytest.mark.parametrize("plane", [HEAD, "femur"])
def test_panes_are_in_stored_pixels_whether_graded_or_not(plane):
    [result], _ = screen_panes(ROUTER, [draw_pane(plane)], stored_size_hw=(24, 64))
    assert (result.frame.size_hw, result.frame.panes) == ((24, 64), ((0, 0, 64, 24),))


def test_long_clip_yields_the_best_frame_of_each_plane_however_brief(tmp_path):
    # A static section, then a sweep in which every frame differs from the previous one.
    panes = [draw_pane("other")] * 1500 + [draw_pane("other", texture_index=index) for index in range(300)]
    panes[701] = draw_pane("femur", texture_index=1)
    panes[1203] = draw_pane(PROFILE, quality_percent=10, texture_index=2)
    for index, quality_percent in enumerate([20, 40, 90, 60], start=1600):
        panes[index] = draw_pane(HEAD, quality_percent, index)
        panes[index + 50] = draw_pane("abdomen", quality_percent, index + 50)

    result, graded = screen_clip(tmp_path, ROUTER, panes)

    actual = [(frame.frame.index, frame.plane) for frame in result.frames]
    assert actual == [(701, "femur"), (1203, PROFILE), (1602, HEAD), (1652, "abdomen")]
    assert result.best_frame.frame.index == 1602
    assert set(graded) == {(HEAD, HEAD), (PROFILE, PROFILE)}


def test_clip_without_standard_plane_keeps_one_frame(tmp_path):
    panes = [draw_pane("other", 90 if index == 5 else 10, index) for index in range(12)]
    result, graded = screen_clip(tmp_path, ROUTER, panes)
    assert [(frame.frame.index, frame.plane, frame.assessment) for frame in result.frames] == [(5, "other", None)]
    assert graded == []


def test_one_model_searches_a_clip_among_frames_of_its_plane(tmp_path):
    panes = [draw_pane("trans-thalamic", 99, index) for index in range(40)]
    panes[17] = draw_pane(HEAD, 60, 17)
    result, _ = screen_clip(tmp_path, HEAD_ONLY_ROUTER, panes)
    assert (result.best_frame.frame.index, result.best_frame.assessment.verdict) == (17, "standard")


def test_all_frames_of_a_clip_are_routed_on_request(tmp_path):
    planes = ["other", HEAD, "femur"] * 4
    result, _ = screen_clip(tmp_path, ROUTER, [draw_pane(plane) for plane in planes], frames="all")
    assert [frame.plane for frame in result.frames] == planes


@pytest.mark.parametrize(("frame_count", "selection"), [(8, "best"), (20, "best"), (20, "all")])
@pytest.mark.parametrize(
    ("femur_indices", "quality_percent", "is_static", "expected_planes"),
    [
        pytest.param([3], 78, False, {"femur"}, id="one frame below the threshold"),
        pytest.param([3], 82, False, set(), id="one frame above the threshold"),
        pytest.param([3, 4], 50, False, {"femur"}, id="two consecutive frames"),
        pytest.param([1, 3, 4, 6], 50, False, {"femur"}, id="scattered frames"),
        pytest.param([3, 4, 5], 50, False, set(), id="three consecutive frames"),
        pytest.param([3, 4], 50, True, {"femur"}, id="two duplicates"),
        pytest.param([-3, -2, -1], 50, True, set(), id="three duplicates at the end"),
    ],
)
def test_clip_confirms_a_plane_by_score_or_by_consecutive_frames(
    femur_indices, quality_percent, is_static, expected_planes, frame_count, selection, tmp_path
):
    panes = [draw_pane("other", texture_index=index) for index in range(frame_count)]
    for index in femur_indices:
        panes[index] = draw_pane("femur", quality_percent, femur_indices[0] if is_static else index)
    panes[0] = draw_pane(HEAD, quality_percent=10)

    result, _ = screen_clip(tmp_path, ROUTER, panes, frames=selection)

    assert {HEAD, "femur"} <= result.best_frames_by_plane.keys()
    assert {plane for frame in result.frames for plane in frame.unconfirmed_planes} == expected_planes


@pytest.mark.parametrize("frame_count", [1, 2])
def test_plane_of_every_frame_is_confirmed_whatever_its_score(frame_count, tmp_path):
    result, _ = screen_clip(tmp_path, ROUTER, [draw_pane("femur", 10, index) for index in range(frame_count)])
    assert [(frame.plane, frame.unconfirmed_planes) for frame in result.frames] == [("femur", ())] * frame_count
