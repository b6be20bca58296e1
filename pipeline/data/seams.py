"""Split panes that touch, at the straight discontinuity between them."""

import numpy as np

from pipeline.core.geometry import FloatArray, GrayImage, Window

# Width divided by height. One pane is seldom wider than this.
_MAX_SINGLE_ASPECT_RATIO = 2.0
# Two stacked landscape panes have the shape of one rotated pane.
_MAX_STACKED_ASPECT_RATIO = 0.87
_MIN_PANE_SIDE_PX = 96

_SAMPLED_LINE_COUNT = 96
# The distance from the middle of the image to the seam, as a fraction of its side.
_MAX_OFFSET_FRACTION = 0.1
_MAX_CENTERED_OFFSET_FRACTION = 0.02
# A step is a difference between neighboring pixels, compared with those this far to either side.
_CONTEXT_DISTANCE_PX = 3
_MIN_STEP_RATIO = 2
_MIN_STEP_LEVELS = 4
_JPEG_BLOCK_SIZE_PX = 8
# The fraction of lines with a step at the seam, less that fraction nearby.
_MIN_WEAK_SCORE = 0.2
_MIN_STRONG_SCORE = 0.4

_MAX_SHADOW_BRIGHTNESS_RATIO = 0.35
_MAX_STEP_COLUMN_FRACTION = 0.02

_MAX_BACKGROUND_CONTRAST = 3
_MIN_HALF_FILL_FRACTION = 0.5
_MAX_WAIST_RATIO = 0.45


def split_at_seams(image: GrayImage) -> list[Window]:
    """Return the windows of the touching panes in `image`, by column and then by row, or one for the whole image."""
    height, width = image.shape
    aspect_ratio = width / height
    is_wide = aspect_ratio > _MAX_SINGLE_ASPECT_RATIO
    is_tall = aspect_ratio < _MAX_STACKED_ASPECT_RATIO
    x, x_score = _find_seam(image, _MAX_OFFSET_FRACTION if is_wide else _MAX_CENTERED_OFFSET_FRACTION)
    y, y_score = 0, 0.0
    if is_tall or x_score >= _MIN_WEAK_SCORE:
        y, y_score = _find_seam(image.T, _MAX_OFFSET_FRACTION if is_tall else _MAX_CENTERED_OFFSET_FRACTION)

    is_grid = min(x_score, y_score) >= _MIN_WEAK_SCORE
    if is_wide:
        has_columns = x_score >= _MIN_WEAK_SCORE
    else:
        has_columns = is_grid or (x_score >= _MIN_STRONG_SCORE and not _is_shadow_edge(image, x))
    has_rows = is_grid or (is_tall and y_score >= _MIN_WEAK_SCORE)
    columns = [(0, x), (x, width)] if has_columns else [(0, width)]
    rows = [(0, y), (y, height)] if has_rows else [(0, height)]
    return [(x0, y0, x1, y1) for x0, x1 in columns for y0, y1 in rows]


def _find_seam(image: GrayImage, max_offset_fraction: float) -> tuple[int, float]:
    """Return the column near the middle at which the most rows have a step, and its score. A waist is a weak seam."""
    height, width = image.shape
    if width < 2 * _MIN_PANE_SIDE_PX:
        return 0, 0
    radius_px = round(max_offset_fraction * width) + _JPEG_BLOCK_SIZE_PX + _CONTEXT_DISTANCE_PX + 1
    start = width // 2 - radius_px
    rows = image[:: max(1, height // _SAMPLED_LINE_COUNT)]
    scores = _compute_step_fractions(rows[:, start : width // 2 + radius_px])
    best_index = _JPEG_BLOCK_SIZE_PX + int(scores[_JPEG_BLOCK_SIZE_PX:-_JPEG_BLOCK_SIZE_PX].argmax())
    # Noise causes steps in every column, and compression at the edge of every block.
    baseline = scores[[best_index - _JPEG_BLOCK_SIZE_PX, best_index + _JPEG_BLOCK_SIZE_PX]].mean()
    score = float(scores[best_index] - baseline)
    if score >= _MIN_WEAK_SCORE and _has_streaks(rows):
        return 0, 0
    if score < _MIN_WEAK_SCORE and _has_central_waist(rows):
        return width // 2, _MIN_WEAK_SCORE
    return start + _CONTEXT_DISTANCE_PX + 1 + best_index, score


def _compute_step_fractions(rows: GrayImage) -> FloatArray:
    """Return the fraction of `rows` with a step at each column, without `_CONTEXT_DISTANCE_PX` at either end."""
    differences = np.abs(np.diff(rows.astype(np.int16)))
    context = np.maximum(differences[:, : -2 * _CONTEXT_DISTANCE_PX], differences[:, 2 * _CONTEXT_DISTANCE_PX :])
    is_step = differences[:, _CONTEXT_DISTANCE_PX:-_CONTEXT_DISTANCE_PX] > _MIN_STEP_RATIO * context + _MIN_STEP_LEVELS
    return is_step.mean(axis=0)


def _has_streaks(rows: GrayImage) -> bool:
    """Test whether many columns have a step, as with a worn transducer. One of them is then no sign of a seam."""
    return bool(np.mean(_compute_step_fractions(rows) >= _MIN_STRONG_SCORE) > _MAX_STEP_COLUMN_FRACTION)


def _is_shadow_edge(image: GrayImage, x: int) -> bool:
    """Test whether one side of column `x` is far darker than the other, as beside an acoustic shadow."""
    darker_mean, brighter_mean = sorted([image[:, :x].mean(), image[:, x:].mean()])
    return bool(darker_mean < _MAX_SHADOW_BRIGHTNESS_RATIO * brighter_mean)


def _has_central_waist(image: GrayImage) -> bool:
    """Test whether the middle column is mostly background while each half is not, as where two fans touch."""
    quarter_px = image.shape[1] // 4
    columns = image[:, [quarter_px, image.shape[1] // 2, -quarter_px]]
    left_count, middle_count, right_count = (columns > int(columns.min()) + _MAX_BACKGROUND_CONTRAST).sum(axis=0)
    half_count = min(left_count, right_count)
    return bool(half_count > _MIN_HALF_FILL_FRACTION * len(image) and middle_count < _MAX_WAIST_RATIO * half_count)
