"""Locate the ultrasound panes on a scanner's screen, among banners, text, depth scales and traces.

A pane is a window of the frame that shows one B-mode image. A split screen has two or four.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.geometry import FloatArray, GrayImage, Window, crop_image, get_window_size
from pipeline.core.records import UltrasoundRegion
from pipeline.data.screens import find_screens, may_have_surround
from pipeline.data.seams import split_at_seams
from pipeline.data.speckle import BlockGrid, compute_block_grid
from pipeline.data.tissue import CellGrid, compute_cell_grid

MIN_SCAN_SIDE_PX = 32
"""A frame with a shorter side is too small to be a scan."""

_X_AXIS = 0
_Y_AXIS = 1

# For instance a desktop, a window and a viewer.
_MAX_SURROUND_DEPTH = 3
_MIN_SPECKLE_COVERAGE = 0.5
_MIN_ENCLOSED_AREA_FRACTION = 0.1
# Of the largest pane. A smaller one is a viewer's thumbnail.
_MIN_PANE_AREA_FRACTION = 0.2

# Of the longer side of the tissue's bounding box.
_MARGIN_FRACTION = 0.06
_MAX_PANE_ASPECT_RATIO = 1.6
# Tissue that fills this fraction of its bounds is extended to them: dark tissue at the edge is easily missed.
_MIN_FILL_FRACTION = 0.7
# Of the shorter side of the search window.
_MIN_PANE_SIDE_FRACTION = 0.18

# Gray levels above the darkest block.
_MIN_BRIGHT_CONTRAST = 12
_MIN_BRIGHT_LINE_FRACTION = 0.2
_GAP_SAMPLE_COUNT = 64

_MIN_GAP_BACKGROUND_FRACTION = 0.93
# The distance from the middle of the tissue to the gap, as a fraction of the tissue's extent.
_MAX_GAP_OFFSET_FRACTION = 0.1
_MIN_HALF_SIZE_RATIO = 0.7
_MAX_HALF_MISALIGNMENT_FRACTION = 0.2
# A half's extent along the split axis, divided by its extent along the other axis.
_MIN_HALF_ASPECT_RATIO_BY_AXIS = {_X_AXIS: 0.75, _Y_AXIS: 0.5}


@dataclass(frozen=True)
class _PaneCandidate:
    """The bounding box of one pane's tissue and the bounds that the pane may extend to, both in cells."""

    tissue_xyxy: np.ndarray
    bounds_xyxy: np.ndarray


def locate_panes_or_whole_frame(image: GrayImage, regions: Sequence[UltrasoundRegion] = ()) -> tuple[Window, ...]:
    """Return the panes of `locate_panes`, or the whole frame if it has no scan. For images that carry labels."""
    height, width = image.shape
    return locate_panes(image, [region.window_xyxy for region in regions]) or ((0, 0, width, height),)


def locate_panes(image: GrayImage, search_windows: Sequence[Window] = ()) -> tuple[Window, ...]:
    """Find the windows of a frame that are screened, each as an image of its own.

    Args:
        image: The whole frame.
        search_windows: Windows to search one by one, such as the DICOM ultrasound regions. Without any, the whole
            frame is searched.

    Returns:
        `xyxy` windows in pixels of the frame, or none if the frame has no scan.
    """
    height, width = image.shape
    panes: list[Window] = []
    for search_window in search_windows or [(0, 0, width, height)]:
        panes += _search_window(image, search_window, _MAX_SURROUND_DEPTH)
    return tuple(panes)


def _search_window(image: GrayImage, window: Window, max_depth: int, split_seams: bool = True) -> list[Window]:
    """Return the panes inside `window`, after removing up to `max_depth` nested surrounds."""
    crop = crop_image(image, window)
    if min(crop.shape) < MIN_SCAN_SIDE_PX:
        return []
    blocks = compute_block_grid(crop)
    panes = _search_screens(crop, blocks, max_depth) if max_depth and may_have_surround(crop, blocks) else []
    if not panes and blocks.has_scan:
        for pane in _find_panes_on_screen(crop, blocks):
            panes += _split_touching_panes(crop, pane) if split_seams else [pane]
    return [_translate_window(pane, window) for pane in panes]


def _search_screens(image: GrayImage, blocks: BlockGrid, max_depth: int) -> list[Window]:
    """Return the panes of the screens that a surround encloses, or none if `image` is itself the screen."""
    height, width = image.shape
    panes = []
    has_enclosed_screen = False
    for screen in find_screens(image):
        screen_panes = _search_window(image, screen, max_depth - 1)
        panes += screen_panes
        x0, y0, x1, y1 = screen
        is_large = (x1 - x0) * (y1 - y0) >= _MIN_ENCLOSED_AREA_FRACTION * image.size
        if screen_panes and is_large and min(x0, y0, width - x1, height - y1) > 0:
            has_enclosed_screen = True
    # Smooth tissue can pass for a surround, and most of the speckle is then outside the panes. That also holds on a
    # grainy desk, but only a real surround encloses a large screen.
    if not has_enclosed_screen and blocks.compute_speckle_coverage(panes) < _MIN_SPECKLE_COVERAGE:
        return []
    areas = [math.prod(get_window_size(pane)) for pane in panes]
    return [pane for pane, area in zip(panes, areas, strict=True) if area >= _MIN_PANE_AREA_FRACTION * max(areas)]


def _split_touching_panes(image: GrayImage, pane: Window) -> list[Window]:
    """Return the panes that touch within `pane`, or `pane` itself if it has no seam."""
    panes = []
    tiles = split_at_seams(crop_image(image, pane))
    if len(tiles) > 1:
        for tile in tiles:
            panes += _search_window(image, _translate_window(tile, pane), max_depth=0, split_seams=False)
    return panes or [pane]


def _translate_window(window: Window, parent: Window) -> Window:
    """Convert `window` from the pixels of the crop `parent` to those of the image that `parent` is in."""
    x0, y0, x1, y1 = window
    left, top, _, _ = parent
    return left + x0, top + y0, left + x1, top + y1


def _find_panes_on_screen(image: GrayImage, blocks: BlockGrid) -> list[Window]:
    """Return the panes that gaps separate, or the whole image if it has no plausible pane."""
    height, width = image.shape
    if _is_filled_by_one_pane(image, blocks):
        return [(0, 0, width, height)]
    grid = compute_cell_grid(image, blocks)
    if not grid.tissue_mask.any():
        return [(0, 0, width, height)]

    grid_wh = grid.tissue_mask.shape[::-1]
    pixels_per_cell = np.tile(np.array([width, height]) / grid_wh, 2)
    min_side_px = _MIN_PANE_SIDE_FRACTION * min(height, width)

    panes = []
    for candidate in _split_screen(grid, np.array([0, 0, *grid_wh])):
        tissue_xyxy = candidate.tissue_xyxy * pixels_per_cell
        bounds_xyxy = candidate.bounds_xyxy * pixels_per_cell
        pane_xyxy = _fit_pane(tissue_xyxy, bounds_xyxy, min_side_px)
        if pane_xyxy is None:
            return [(0, 0, width, height)]
        left, top, right, bottom = np.rint(pane_xyxy).astype(int).tolist()
        panes.append((left, top, right, bottom))
    return panes


def _is_filled_by_one_pane(image: GrayImage, blocks: BlockGrid) -> bool:
    """Test for the usual case, in which the search would return the whole image: wide, bright tissue without a gap."""
    min_level = blocks.mean_levels.min() + _MIN_BRIGHT_CONTRAST
    bright_mask = blocks.speckle_mask & (blocks.mean_levels > min_level)
    for oriented_mask, oriented_image in ((bright_mask, image), (bright_mask.T, image.T)):
        if np.count_nonzero(oriented_mask.any(axis=0)) < _MIN_FILL_FRACTION * oriented_mask.shape[1]:
            return False
        height, width = oriented_image.shape
        row_stride = max(1, height // _GAP_SAMPLE_COUNT)
        center = oriented_image[height // 4 : -height // 4 : row_stride, width // 3 : -width // 3]
        if np.count_nonzero(center > min_level, axis=0).min() < _MIN_BRIGHT_LINE_FRACTION * len(center):
            return False
    return True


def _fit_pane(tissue_xyxy: FloatArray, bounds_xyxy: FloatArray, min_side_px: float) -> FloatArray | None:
    """Pad a tissue box to a pane within `bounds_xyxy`. Return None if the pane is smaller than `min_side_px`."""
    margin_px = _MARGIN_FRACTION * _get_size_wh(tissue_xyxy).max()
    pane_xyxy = _pad_box(tissue_xyxy, margin_px, bounds_xyxy)
    pane_wh = _get_size_wh(pane_xyxy)
    bounds_wh = _get_size_wh(bounds_xyxy)

    # Anechoic fluid can reduce the detected height or width, but seldom both.
    short_side_px = max(pane_wh.min(), pane_wh.max() / _MAX_PANE_ASPECT_RATIO)
    if short_side_px < min_side_px:
        return None
    fill_fractions = pane_wh / bounds_wh
    if fill_fractions.min() >= _MIN_FILL_FRACTION or short_side_px >= _MIN_FILL_FRACTION * bounds_wh.min():
        return bounds_xyxy
    padding_xy = np.maximum(short_side_px - pane_wh, 0) / 2
    return _pad_box(pane_xyxy, padding_xy, bounds_xyxy)


def _split_screen(
    grid: CellGrid, bounds_xyxy: np.ndarray, axes: tuple[int, ...] = (_X_AXIS, _Y_AXIS)
) -> list[_PaneCandidate]:
    """Split the tissue within `bounds_xyxy` into panes, recursively and at most once along each of `axes`."""
    tissue_xyxy = _compute_tissue_box(grid, bounds_xyxy)
    for axis in axes:
        gap_position = _find_central_gap(grid, tissue_xyxy, axis)
        if gap_position is None:
            continue
        first_bounds = bounds_xyxy.copy()
        first_bounds[axis + 2] = gap_position
        second_bounds = bounds_xyxy.copy()
        second_bounds[axis] = gap_position
        first_box = _compute_tissue_box(grid, first_bounds)
        second_box = _compute_tissue_box(grid, second_bounds)
        if _is_pane_pair(grid, first_box, second_box, axis):
            remaining_axes = tuple(other_axis for other_axis in axes if other_axis != axis)
            first_panes = _split_screen(grid, first_bounds, remaining_axes)
            second_panes = _split_screen(grid, second_bounds, remaining_axes)
            return first_panes + second_panes
    return [_PaneCandidate(tissue_xyxy, bounds_xyxy)]


def _find_central_gap(grid: CellGrid, tissue_xyxy: np.ndarray, axis: int) -> int | None:
    """Return the coordinate on `axis` of an empty column or row near the middle of the tissue box, if any."""
    x0, y0, x1, y1 = tissue_xyxy
    # A gap between two panes is pure background. An acoustic shadow across one dim pane still has echoes and noise.
    # Reducing array axis 0 (rows) leaves one value per x, so `axis` is also the array axis to reduce.
    has_tissue = grid.tissue_mask[y0:y1, x0:x1].any(axis=axis)
    is_background = grid.background_fractions[y0:y1, x0:x1].mean(axis=axis) > _MIN_GAP_BACKGROUND_FRACTION

    start = tissue_xyxy[axis]
    end = tissue_xyxy[axis + 2]
    gap_positions = start + np.flatnonzero(~has_tissue & is_background)
    offsets_from_middle = np.abs(gap_positions + 0.5 - (start + end) / 2)
    central_positions = gap_positions[offsets_from_middle <= _MAX_GAP_OFFSET_FRACTION * (end - start)]
    if not len(central_positions):
        return None
    return int(central_positions[len(central_positions) // 2])


def _is_pane_pair(grid: CellGrid, first_xyxy: np.ndarray, second_xyxy: np.ndarray, axis: int) -> bool:
    """Test whether two tissue boxes, separated along `axis`, are the similar and aligned halves of a split screen."""
    cross_axis = 1 - axis
    sizes_wh = np.stack([_get_size_wh(first_xyxy), _get_size_wh(second_xyxy)])
    if (sizes_wh.min(axis=0) < _MIN_HALF_SIZE_RATIO * sizes_wh.max(axis=0)).any():
        return False
    misalignment = abs(first_xyxy[cross_axis] - second_xyxy[cross_axis])
    if misalignment > _MAX_HALF_MISALIGNMENT_FRACTION * sizes_wh[:, cross_axis].max():
        return False
    # Half of one pane, cut off by a shadow or by fluid, is narrower than a whole pane.
    if (sizes_wh[:, axis] >= _MIN_HALF_ASPECT_RATIO_BY_AXIS[axis] * sizes_wh[:, cross_axis]).all():
        return True
    # The columns of a 2x2 layout are narrow too, but each splits into two rows.
    return axis == _X_AXIS and _has_two_rows(grid, first_xyxy) and _has_two_rows(grid, second_xyxy)


def _has_two_rows(grid: CellGrid, box_xyxy: np.ndarray) -> bool:
    return len(_split_screen(grid, box_xyxy, (_Y_AXIS,))) == 2


def _compute_tissue_box(grid: CellGrid, bounds_xyxy: np.ndarray) -> np.ndarray:
    """Return the `xyxy` bounding box of the tissue cells within `bounds_xyxy`, which must contain some."""
    x0, y0, x1, y1 = bounds_xyxy
    tissue_mask = grid.tissue_mask[y0:y1, x0:x1]
    (rows,) = tissue_mask.any(axis=1).nonzero()
    (columns,) = tissue_mask.any(axis=0).nonzero()
    return np.array([x0 + columns[0], y0 + rows[0], x0 + columns[-1] + 1, y0 + rows[-1] + 1])


def _pad_box(box_xyxy: FloatArray, padding_xy: float | FloatArray, bounds_xyxy: FloatArray) -> FloatArray:
    top_left = np.maximum(box_xyxy[:2] - padding_xy, bounds_xyxy[:2])
    bottom_right = np.minimum(box_xyxy[2:] + padding_xy, bounds_xyxy[2:])
    return np.concatenate([top_left, bottom_right])


def _get_size_wh(box_xyxy: np.ndarray) -> np.ndarray:
    return box_xyxy[2:] - box_xyxy[:2]
