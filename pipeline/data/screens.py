"""Cut a scanner's screen out of what surrounds it: a page, a viewer, window chrome, a border or a wall.

The surround is smooth and lighter than the screen's black. What remains of the frame without it is a set of islands,
and an island with a solid shape and a sharp outline is a screen.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from pipeline.core.geometry import BoolArray, GrayImage, Window
from pipeline.data.speckle import BlockGrid

# Gray levels above the screen's black. A dim area can be the background of the screen itself, so it is a surround
# only at the frame's edge.
_MIN_DIM_CONTRAST = 6
_MIN_LIGHT_CONTRAST = 35
_MIN_LIGHT_AREA_FRACTION = 0.03
_MIN_EDGE_AREA_FRACTION = 0.004
_MAX_SMOOTH_STD_FRACTION = 0.02
_MIN_LIT_EDGE_FRACTION = 0.9

_MIN_SCREEN_SIDE_PX = 144
_TARGET_SIDE_PX = 400
# The range of gray levels in a 3x3 neighborhood.
_MIN_SMOOTH_RANGE = 4
_NOISE_RANGE_PERCENTILE = 20
_NOISE_RANGE_FACTOR = 2.2
_BLACK_PERCENTILE = 1
# In downsampled pixels. The opening removes lines of text and rules.
_OPENING_SIZE_PX = 9
_OUTLINE_WIDTH_PX = 3
# Of the fullest row or column of the island.
_MIN_LINE_FILL_FRACTION = 0.4
_MIN_BOX_FILL_FRACTION = 0.75
_MIN_DARKER_OUTLINE_FRACTION = 0.35
_MIN_SHARP_OUTLINE_FRACTION = 0.7


def may_have_surround(image: GrayImage, grid: BlockGrid) -> bool:
    """Test cheaply whether `find_screens` could find anything. It is false for most frames from a scanner."""
    black_level = grid.mean_levels.min()
    contrasts = grid.mean_levels - black_level
    is_smooth = ~grid.speckle_mask & (grid.texture_stds < _MAX_SMOOTH_STD_FRACTION * contrasts)
    if np.mean(is_smooth & (contrasts > _MIN_LIGHT_CONTRAST)) >= _MIN_LIGHT_AREA_FRACTION:
        return True
    # A border can be thinner than a block, and a viewer can be dim. Either covers two opposite edges, or two adjacent
    # edges in one gray level.
    edges = (image[0], image[:, -1], image[-1], image[:, 0])
    min_level = int(black_level) + _MIN_DIM_CONTRAST
    lit_edges = [np.count_nonzero(edge > min_level) > _MIN_LIT_EDGE_FRACTION * len(edge) for edge in edges]
    if all(lit_edges[::2]) or all(lit_edges[1::2]):
        return True
    flat_edges = [is_lit and np.ptp(edge) <= _MIN_SMOOTH_RANGE for edge, is_lit in zip(edges, lit_edges, strict=True)]
    return bool(sum(flat_edges) >= 2)


def find_screens(image: GrayImage) -> list[Window]:
    """Return the windows of the islands in the surround. They can hold anything, and have a surround of their own."""
    factor = max(1, round(max(image.shape) / _TARGET_SIDE_PX))
    downsampled = np.asarray(Image.fromarray(image).reduce(factor))
    surround_mask, max_smooth_range = _segment_surround(downsampled)
    if not surround_mask.any():
        return []
    eroded_mask = ndimage.minimum_filter(~surround_mask, _OPENING_SIZE_PX, mode="constant")
    island_ids, _ = ndimage.label(ndimage.maximum_filter(eroded_mask, _OPENING_SIZE_PX))

    min_step = max(_MIN_DIM_CONTRAST, max_smooth_range)
    screens = []
    for island_id, slices in enumerate(ndimage.find_objects(island_ids), start=1):
        if factor * min(island_ids[slices].shape) < _MIN_SCREEN_SIDE_PX:
            continue
        island_mask = island_ids == island_id
        x0, y0, x1, y1 = _compute_solid_box(island_mask)
        is_solid = island_mask[y0:y1, x0:x1].mean() >= _MIN_BOX_FILL_FRACTION
        if is_solid and _has_sharp_outline(downsampled, island_mask, surround_mask, min_step):
            screens.append(_snap_to_edges(image, (x0, y0, x1, y1), factor))
    return screens


def _segment_surround(image: GrayImage) -> tuple[BoolArray, float]:
    """Return the mask of the large, smooth areas that are lighter than black, and the range that counts as smooth."""
    ranges = ndimage.morphological_gradient(image, 3)
    black_level = np.percentile(image, _BLACK_PERCENTILE)
    is_above_black = image > black_level + _MIN_DIM_CONTRAST
    if not is_above_black.any():
        return is_above_black, _MIN_SMOOTH_RANGE
    noise_range = np.percentile(ranges[is_above_black], _NOISE_RANGE_PERCENTILE)
    max_smooth_range = max(_MIN_SMOOTH_RANGE, _NOISE_RANGE_FACTOR * float(noise_range))
    component_ids, component_count = ndimage.label(ranges <= max_smooth_range)

    areas = np.bincount(component_ids.ravel(), minlength=component_count + 1)
    contrasts = np.bincount(component_ids.ravel(), image.ravel()) / np.maximum(areas, 1) - black_level
    touches_edge = np.zeros(component_count + 1, bool)
    touches_edge[component_ids[[0, -1]]] = True
    touches_edge[component_ids[:, [0, -1]]] = True
    is_surround = touches_edge & (contrasts > _MIN_DIM_CONTRAST) & (areas >= _MIN_EDGE_AREA_FRACTION * image.size)
    is_surround |= (contrasts > _MIN_LIGHT_CONTRAST) & (areas >= _MIN_LIGHT_AREA_FRACTION * image.size)
    # Component 0 is whatever is not smooth.
    is_surround[0] = False
    return is_surround[component_ids], max_smooth_range


def _compute_solid_box(island_mask: BoolArray) -> Window:
    """Return the island's bounding box, less captions and icons that are attached to it."""
    bounds = []
    for axis in (0, 1):
        line_counts = island_mask.sum(axis=axis)
        bounds.append(np.flatnonzero(line_counts >= _MIN_LINE_FILL_FRACTION * line_counts.max()))
    columns, rows = bounds
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def _has_sharp_outline(image: GrayImage, island_mask: BoolArray, surround_mask: BoolArray, min_step: float) -> bool:
    """Test whether the gray level steps where the island meets the surround, often downward. Hazy tissue fades."""
    steps = []
    for quarter_turns in range(4):
        levels, is_island, is_surround = (
            np.rot90(array, quarter_turns) for array in (image, island_mask, surround_mask)
        )
        is_outline = is_surround[:, : -_OUTLINE_WIDTH_PX - 1] & is_island[:, 1:-_OUTLINE_WIDTH_PX]
        rows, columns = np.argwhere(is_outline).T
        steps.append(levels[rows, columns].astype(int) - levels[rows, columns + _OUTLINE_WIDTH_PX + 1])
    all_steps = np.concatenate(steps)
    if not len(all_steps):
        return False
    is_darker = np.mean(all_steps > min_step) >= _MIN_DARKER_OUTLINE_FRACTION
    return bool(is_darker and np.mean(np.abs(all_steps) > min_step) >= _MIN_SHARP_OUTLINE_FRACTION)


def _snap_to_edges(image: GrayImage, downsampled_window: Window, factor: int) -> Window:
    """Scale a window to the pixels of `image`, and move each side to the strongest straight edge near it."""
    x0, y0, x1, y1 = (coordinate * factor for coordinate in downsampled_window)
    radius_px = _OUTLINE_WIDTH_PX * factor
    left, right = (_find_edge(image[y0:y1], x, radius_px) for x in (x0, x1))
    top, bottom = (_find_edge(image[:, x0:x1].T, y, radius_px) for y in (y0, y1))
    return left, top, right, bottom


def _find_edge(image: GrayImage, x: int, radius_px: int) -> int:
    """Return the column within `radius_px` of `x` that differs most from its left neighbor, or the image's side."""
    width = image.shape[1]
    if not 0 < x < width:
        return min(x, width)
    start = max(0, x - radius_px)
    band = image[:, start : x + radius_px].astype(np.int16)
    return start + 1 + int(np.abs(np.diff(band)).mean(axis=0).argmax())
