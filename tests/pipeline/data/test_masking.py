import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from pipeline.data.masking import mask_non_tissue, mask_stored_frame
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.data.text_segmentation import compute_text_mask
from tests.support import layouts, scans

IMAGE, GROUND_TRUTH = generate_sample(SOURCE_SCANNER, 7, 0)


@pytest.mark.parametrize("is_lossy", [False, True])
@pytest.mark.parametrize(("size_hw", "origin_xy"), [((500, 640), (60, 36)), ((840, 1120), (300, 200))])
def test_masking_removes_burned_in_name_and_keeps_anatomy(size_hw, origin_xy, is_lossy):
    screen = scans.render_screen(size_hw, (IMAGE, origin_xy))
    text_mask = screen != scans.render_screen(size_hw, (IMAGE, origin_xy), patient_text="")
    if is_lossy:
        screen = np.array(Image.open(io.BytesIO(scans.encode_image(screen, "JPEG", quality=70))))

    masked_screen = mask_non_tissue(screen, locate_panes_or_whole_frame(screen))

    assert text_mask.sum() > 500
    assert not masked_screen[text_mask].any()
    for x0, y0, x1, y1 in GROUND_TRUTH.translate(*origin_xy).xyxy.astype(int):
        assert (masked_screen[y0:y1, x0:x1] == screen[y0:y1, x0:x1]).mean() > 0.9


@pytest.mark.parametrize("render_layout", layouts.SURROUND_RENDERERS)
@pytest.mark.parametrize("seed", range(2))
def test_whole_frame_pane_of_earlier_version_is_masked_outside_scan(render_layout, seed):
    rng = np.random.default_rng(seed)
    layout = render_layout(IMAGE, layouts.Annotator(rng), rng)

    masked_image = mask_non_tissue(layout.image, [(0, 0, *layout.image.shape[::-1])])

    for x0, y0, x1, y1 in GROUND_TRUTH.translate(*layout.scan_xyxy[:2]).xyxy.astype(int):
        assert (masked_image == layout.image)[y0:y1, x0:x1].mean() > 0.9
    # The margin allows for a photo's tilt.
    x0, y0, x1, y1 = (layout.scan_xyxy + np.array([-20, -20, 20, 20])).clip(0)
    masked_image[y0:y1, x0:x1] = 0
    assert not masked_image.any()


@pytest.mark.parametrize("render_frame", layouts.NO_SCAN_RENDERERS)
def test_frame_without_scan_is_masked_entirely(render_frame):
    rng = np.random.default_rng(0)
    image = render_frame(layouts.Annotator(rng), rng)
    assert not mask_non_tissue(image, [(0, 0, *image.shape[::-1])]).any()


def test_frame_with_non_square_pixels_is_masked_in_stored_pixels():
    canvas = Image.fromarray(IMAGE.copy())
    layouts.Annotator(np.random.default_rng(0)).draw_text(canvas, (140, 150), "Marguerite", 20, 255, 0)
    image = np.array(canvas)[::2]
    text_mask = np.abs(image.astype(int) - IMAGE[::2]) > 30

    masked_image = mask_stored_frame(image, [(0, 0, *image.shape[::-1])], pixel_aspect_ratio=2)

    assert np.mean(masked_image[text_mask] > 0) < 0.02
    assert masked_image.sum() > 0.6 * image.sum()


@pytest.mark.parametrize("level", [0, 170, 255])
@pytest.mark.parametrize(("size_px", "degrees"), [(10, 0), (14, 8), (20, 90), (28, 180), (64, 0)])
def test_text_over_tissue_is_masked_and_other_tissue_is_kept(size_px, degrees, level):
    canvas = Image.fromarray(IMAGE.copy())
    annotator = layouts.Annotator(np.random.default_rng(size_px))
    annotator.draw_text(canvas, (140, 150), "Marguerite", size_px, level, degrees)
    image = np.array(canvas)
    text_mask = np.abs(image.astype(int) - IMAGE) > 30
    panes = locate_panes_or_whole_frame(IMAGE)

    masked_image = mask_non_tissue(image, panes)

    assert np.mean(compute_text_mask(image)[text_mask]) > 0.98
    assert np.mean(masked_image[text_mask] > 0) < 0.02
    is_far_from_text = ~ndimage.maximum_filter(text_mask, 41 + size_px)
    assert np.mean((masked_image == mask_non_tissue(IMAGE, panes))[is_far_from_text]) > 0.97
