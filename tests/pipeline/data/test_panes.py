import math

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from benchmarks.common.simulated_scanners import SIMULATED_SCANNERS, simulate_scanner
from pipeline.core.detections import compute_match_mask
from pipeline.core.geometry import get_window_size
from pipeline.data.panes import locate_panes, locate_panes_or_whole_frame
from pipeline.data.synthetic.datasets import SCANNERS, SOURCE_SCANNER, generate_sample
from tests.support import layouts, scans
from tests.support.environment import REAL_DATA
from tests.support.screening import screen_content

IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 0)
SECOND_IMAGE, SECOND_GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 1)


def assert_all_detected(result, ground_truth):
    confident_detections = result.detections[result.detections.scores > 0.5]
    assert compute_match_mask(ground_truth, confident_detections).all()


@pytest.mark.parametrize("scanner_name", SCANNERS)
def test_tissue_that_fills_frame_gives_full_frame_pane(scanner_name):
    image, _ = generate_sample(scanner_name, 7, 0)
    assert locate_panes_or_whole_frame(image) == ((0, 0, *image.shape[::-1]),)


@pytest.mark.parametrize("image", [np.zeros((1, 1)), np.zeros((2, 3000)), np.full((90, 90), 255), np.eye(400) * 255])
def test_frame_without_tissue_gives_full_frame_pane(image):
    assert locate_panes_or_whole_frame(image.astype(np.uint8)) == ((0, 0, *image.shape[::-1]),)


def test_acoustic_shadow_does_not_split_dim_pane():
    image = np.zeros((480, 700), np.uint8)
    image[60:330] = np.random.default_rng(0).rayleigh(25, (270, 700))
    image[:, 330:370] //= 8
    assert locate_panes_or_whole_frame(image) == ((0, 0, 700, 480),)
    image[:, 330:370] = 0
    assert len(locate_panes_or_whole_frame(image)) == 2


@pytest.mark.parametrize(("gamma", "gain"), [(1, 0.1), (1.8, 0.3), (2.6, 0.6)])
@pytest.mark.parametrize("padding_hw", [(0, 0), (420, 560)])
def test_dim_pane_is_not_cropped_to_its_bright_parts(gamma, gain, padding_hw):
    dim_image = (255 * gain * (IMAGE / 255) ** gamma).round().astype(np.uint8)
    (pane,) = locate_panes_or_whole_frame(np.pad(dim_image, ((0, padding_hw[0]), (0, padding_hw[1]))))
    assert (GROUND_TRUTH.xyxy[:, :2] >= pane[:2]).all()
    assert (GROUND_TRUTH.xyxy[:, 2:] <= pane[2:]).all()
    assert 0.75 * 420 < pane[3] - pane[1] < 1.3 * 420


def test_two_by_two_layout_gives_four_panes():
    origins_xy = [(60, 100), (60, 560), (660, 100), (660, 560)]
    panes = locate_panes_or_whole_frame(
        scans.render_screen((1080, 1280), *[(IMAGE, origin_xy) for origin_xy in origins_xy])
    )
    assert len(panes) == 4
    for pane, origin_xy in zip(panes, origins_xy, strict=True):
        boxes_xyxy = GROUND_TRUTH.translate(*origin_xy).xyxy
        assert (boxes_xyxy[:, :2] >= pane[:2]).all()
        assert (boxes_xyxy[:, 2:] <= pane[2:]).all()


@pytest.mark.parametrize("views", ["single", "fast"])
@pytest.mark.parametrize("origin_xy", [(60, 70), (540, 370)])
def test_boxes_of_offset_pane_are_in_frame_coordinates(origin_xy, views, tmp_path):
    screen = scans.render_screen((840, 1120), (IMAGE, origin_xy))
    result = screen_content(scans.encode_image(screen), tmp_path, views)
    assert_all_detected(result, GROUND_TRUTH.translate(*origin_xy))


@pytest.mark.parametrize("has_regions", [False, True])
def test_both_panes_of_split_screen_are_screened(has_regions, tmp_path):
    screen = scans.render_screen((640, 1240), (IMAGE, (50, 100)), (SECOND_IMAGE, (660, 100)))
    regions = [scans.build_region(50, 100, 610, 520, 0.02), scans.build_region(660, 100, 1220, 520, 0.05)]
    content = scans.encode_dicom(screen[None], SequenceOfUltrasoundRegions=regions if has_regions else [])

    result = screen_content(content, tmp_path)

    assert len(result.frame.panes) == 2
    assert_all_detected(result, GROUND_TRUTH.translate(50, 100))
    assert_all_detected(result, SECOND_GROUND_TRUTH.translate(660, 100))
    expected_spacing_mm = np.where(result.detections.centers_xy[:, :1] < 640, [0.2, 0.2], [0.5, 0.5])
    if not has_regions:
        expected_spacing_mm[:] = np.nan
    np.testing.assert_allclose(result.get_box_spacing_mm(), expected_spacing_mm)


@pytest.mark.parametrize("render_layout", layouts.SURROUND_RENDERERS)
@pytest.mark.parametrize("seed", range(6))
def test_scan_is_cut_out_of_its_surround(render_layout, seed):
    rng = np.random.default_rng(seed)
    layout = render_layout(IMAGE, layouts.Annotator(rng), rng)
    (pane,) = locate_panes(layout.image)
    boxes_xyxy = GROUND_TRUTH.translate(*layout.scan_xyxy[:2]).xyxy
    assert (boxes_xyxy[:, :2] >= pane[:2]).all()
    assert (boxes_xyxy[:, 2:] <= pane[2:]).all()
    assert math.prod(get_window_size(pane)) < 2.2 * IMAGE.size


@pytest.mark.parametrize("surround_level", [30, 128, 240, 255])
@pytest.mark.parametrize("padding", [((280, 380), (600, 760)), ((40, 40), (40, 40)), ((0, 500), (0, 300))])
def test_pasted_scan_gets_exact_boxes_of_clean_twin(surround_level, padding, tmp_path):
    (top, _), (left, _) = padding
    expected = screen_content(scans.encode_image(IMAGE), tmp_path, "single")
    page = np.pad(IMAGE, padding, constant_values=surround_level)
    actual = screen_content(scans.encode_image(page), tmp_path, "single")
    assert actual.frame.panes == ((left, top, left + 560, top + 420),)
    assert actual.assessment.verdict == expected.assessment.verdict
    np.testing.assert_allclose(actual.detections.xyxy, expected.detections.translate(left, top).xyxy, atol=0.01)


@pytest.mark.parametrize(("column_count", "row_count"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("jpeg_quality", [100, 70])
def test_touching_panes_are_split_at_their_seams(column_count, row_count, jpeg_quality):
    # These crops have tissue up to their edges, so no gap separates them.
    crops = [image[130:370, 120:440] for image in (IMAGE, SECOND_IMAGE, SECOND_IMAGE[::-1], IMAGE[:, ::-1])]
    frame = layouts.tile_scans(crops[: column_count * row_count], column_count)
    expected = [(320 * x, 240 * y, 320 * (x + 1), 240 * (y + 1)) for x in range(column_count) for y in range(row_count)]
    assert sorted(locate_panes(layouts.compress_jpeg(frame, jpeg_quality))) == expected


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("jpeg_quality", [15, 90])
def test_compression_blocks_and_rotation_do_not_split_pane(quarter_turns, jpeg_quality):
    image = layouts.compress_jpeg(np.rot90(IMAGE[130:370, 120:440], quarter_turns), jpeg_quality)
    assert locate_panes(image) == ((0, 0, *image.shape[::-1]),)


@pytest.mark.parametrize("render_frame", layouts.NO_SCAN_RENDERERS)
@pytest.mark.parametrize("seed", range(5))
def test_text_and_graphics_have_no_pane(render_frame, seed):
    rng = np.random.default_rng(seed)
    image = render_frame(layouts.Annotator(rng), rng)
    assert locate_panes(image) == ()
    assert locate_panes(layouts.compress_jpeg(image, 75)) == ()
    assert locate_panes(layouts.add_noise(image, 6, rng)) == ()


DEGRADATIONS = {
    "dark": lambda image: image * 0.06,
    "hazy": lambda image: image * 0.2 + 140,
    "blurred": lambda image: ndimage.gaussian_filter(image, 8),
    "noisy": lambda image: layouts.add_noise(image, 40, np.random.default_rng(0)),
    "dark and noisy": lambda image: layouts.add_noise(image * 0.3, 8, np.random.default_rng(0)),
    "saturated": lambda image: np.minimum(image * 3.0, 255),
    "small on a large screen": lambda image: np.pad(image[::2, ::2], ((400, 470), (800, 840))),
}


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_very_poor_scan_has_one_pane(degradation):
    assert len(locate_panes(DEGRADATIONS[degradation](IMAGE).round().astype(np.uint8))) == 1


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "expected_pane"),
    [
        ("white-screenshot.png", (600, 280, 1270, 770)),
        ("printout.jpg", (260, 300, 930, 790)),
        ("dual-no-gap.png", (670, 0, 1340, 490)),
    ],
)
def test_real_scan_is_cut_out_exactly(name, expected_pane):
    image = np.array(Image.open(REAL_DATA.parent / "cases" / "layout" / name))
    assert locate_panes(image)[-1] == expected_pane


@pytest.mark.parametrize(("column_count", "row_count"), [(2, 1), (1, 2), (2, 2)])
def test_fans_that_touch_at_their_tips_are_split(column_count, row_count):
    panes = locate_panes(layouts.tile_scans([IMAGE] * (column_count * row_count), column_count))
    expected = [(560 * x, 420 * y, 560 * (x + 1), 420 * (y + 1)) for x in range(column_count) for y in range(row_count)]
    np.testing.assert_allclose(sorted(panes), expected, atol=25)


def test_scan_is_cut_out_of_grainy_desk():
    grain = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((700, 1000)), (2, 12))
    desk = (150 + 90 * grain).astype(np.uint8)
    desk[100:520, 200:760] = IMAGE
    assert locate_panes(desk) == ((200, 100, 760, 520),)


def test_sharp_shadow_over_half_of_a_pane_is_not_a_seam():
    image = IMAGE.copy()
    image[:, 280:] //= 16
    assert locate_panes(image) == ((0, 0, 560, 420),)


@pytest.mark.parametrize("scanner_name", SIMULATED_SCANNERS)
@pytest.mark.parametrize("seed", range(4))
def test_degraded_scan_is_neither_skipped_nor_split(scanner_name, seed):
    image = simulate_scanner(scanner_name, IMAGE, np.random.default_rng(seed))
    assert len(locate_panes(image)) == 1
