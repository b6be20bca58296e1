"""Random graphics: the overlays that scanners burn into frames, and images that are not scans."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from pipeline.core.geometry import GrayImage, SizeHW

_CHARACTERS = list(string.ascii_letters + string.digits * 3 + " ./%:" * 3)
_FONT_SIZE_RANGE_PX = (6, 14)
_MAX_TEXT_BLOCK_COUNT = 5
_MAX_LINE_COUNT = 8
_LINE_LENGTH_RANGE = (3, 18)
_MIN_OVERLAY_LEVEL = 130
_CALIPER_RADIUS_PX = 3
_CALIPER_DOT_COUNT = 24
_MAX_CALIPER_COUNT = 2
_MAX_SHAPE_COUNT = 24
_TEXTURE_OCTAVE_COUNT = 3
_MAX_TEXTURE_SIGMA_PX = 12
_MAX_TEXTURE_CONTRAST = 70
_MAX_LEVEL = 255


def generate_overlay(rng: np.random.Generator, size_hw: SizeHW) -> GrayImage:
    """Draw blocks of text, calipers and a depth scale on black."""
    height, width = size_hw
    canvas = Image.new("L", (width, height))
    draw = ImageDraw.Draw(canvas)
    level = int(rng.integers(_MIN_OVERLAY_LEVEL, _MAX_LEVEL, endpoint=True))
    for _ in range(rng.integers(_MAX_TEXT_BLOCK_COUNT, endpoint=True)):
        # The arcsine distribution concentrates text near the borders.
        x, y = rng.beta(0.5, 0.5, 2) * (width, height)
        _draw_text_block(draw, rng, (x, y), level)
    for _ in range(rng.integers(_MAX_CALIPER_COUNT, endpoint=True)):
        start_xy, end_xy = rng.beta(2, 2, (2, 2)) * (width, height)
        draw.point(np.linspace(start_xy, end_xy, _CALIPER_DOT_COUNT).ravel().tolist(), level)
        for x, y in (start_xy, end_xy):
            draw.line((x - _CALIPER_RADIUS_PX, y, x + _CALIPER_RADIUS_PX, y), level)
            draw.line((x, y - _CALIPER_RADIUS_PX, x, y + _CALIPER_RADIUS_PX), level)
    scale_x = rng.beta(0.1, 0.1) * width
    for y in np.linspace(0, height, rng.integers(_CALIPER_DOT_COUNT)):
        draw.line((scale_x - _CALIPER_RADIUS_PX, y, scale_x + _CALIPER_RADIUS_PX, y), level)
    return np.asarray(canvas)


def generate_non_scan(rng: np.random.Generator, size_hw: SizeHW) -> GrayImage:
    """Generate a flat or textured background with, at random, shapes, a plotted trace and text."""
    height, width = size_hw
    has_texture, has_shapes, has_trace, has_text = rng.random(4) < 0.5
    background = np.full(size_hw, rng.beta(0.4, 0.6) * _MAX_LEVEL)
    if has_texture:
        background += _generate_texture(rng, size_hw)
    canvas = Image.fromarray(background.clip(0, _MAX_LEVEL).astype(np.uint8))
    draw = ImageDraw.Draw(canvas)
    if has_shapes:
        for _ in range(rng.integers(1, _MAX_SHAPE_COUNT)):
            box_xyxy = np.sort(rng.random((2, 2)), axis=0) * (width, height)
            draw_shape = (draw.rectangle, draw.ellipse)[rng.integers(2)]
            fill = _sample_level(rng) if rng.random() < 0.5 else None
            draw_shape(box_xyxy.ravel().tolist(), fill, _sample_level(rng), width=int(rng.integers(1, 6)))
    if has_trace:
        trace_y = rng.uniform(0, height) + rng.normal(0, rng.uniform(1, 8), width).cumsum()
        draw.line(list(enumerate(trace_y.tolist())), _sample_level(rng), width=int(rng.integers(1, 4)))
    if has_text:
        for _ in range(rng.integers(1, _MAX_SHAPE_COUNT)):
            _draw_text_block(draw, rng, (rng.uniform(0, width), rng.uniform(0, height)), _sample_level(rng))
    return np.asarray(canvas)


def _sample_level(rng: np.random.Generator) -> int:
    return int(rng.integers(_MAX_LEVEL, endpoint=True))


def _generate_texture(rng: np.random.Generator, size_hw: SizeHW) -> np.ndarray:
    """Sum zero-mean noise of several anisotropic correlation lengths."""
    texture = np.zeros(size_hw)
    for _ in range(_TEXTURE_OCTAVE_COUNT):
        sigmas_yx_px = _MAX_TEXTURE_SIGMA_PX * rng.random() ** 2 * rng.uniform(0.3, 1, 2)
        noise = ndimage.gaussian_filter(rng.standard_normal(size_hw), sigmas_yx_px)
        texture += _MAX_TEXTURE_CONTRAST * rng.random() ** 2 * noise / noise.std()
    return texture


def _draw_text_block(
    draw: ImageDraw.ImageDraw, rng: np.random.Generator, center_xy: tuple[float, float], level: int
) -> None:
    line_lengths = rng.integers(*_LINE_LENGTH_RANGE, rng.integers(1, _MAX_LINE_COUNT))
    text = "\n".join("".join(rng.choice(_CHARACTERS, length)) for length in line_lengths)
    font = ImageFont.load_default(int(rng.integers(*_FONT_SIZE_RANGE_PX)))
    draw.multiline_text(center_xy, text, level, font, anchor="mm", spacing=1)
