"""Segment ultrasound tissue from the rest of a scanner's screen, on a coarse grid of cells.

The image is downsampled to at most 320 px a side, and a cell is 4x4 of those pixels. On a scanner's clean, black
background, a threshold finds the outline of even dim tissue. On any other background, the speckle mask replaces it.
"""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from scipy import ndimage

from pipeline.core.geometry import BoolArray, GrayImage
from pipeline.data.speckle import BlockGrid

_MAX_DOWNSAMPLED_SIDE_PX = 320
_CELL_SIZE_PX = 4
_MAX_GRAY_LEVEL = 255
_MIN_BACKGROUND_FRACTION = 0.04
# Gray levels above the background.
_TISSUE_THRESHOLD = 7
# Of the median tissue level. In a low-gain image, most tissue is darker than _TISSUE_THRESHOLD.
_DIM_TISSUE_THRESHOLD_FRACTION = 0.13
_DIM_TISSUE_THRESHOLD_OFFSET = 2
_MAX_FLAT_FRACTION_PER_ROW = 0.45
_MIN_TEXTURED_PIXELS_PER_CELL = 9
_OPENING_SIZE_CELLS = 3
# Of the area of the largest connected component.
_MIN_COMPONENT_AREA_FRACTION = 0.08
# The threshold fails if this fraction of the image has no speckle, and nearly all of that part is noisy,
_MIN_NOISY_AREA_FRACTION = 0.2
_MIN_NOISY_BLOCK_FRACTION = 0.8
_MIN_BACKGROUND_NOISE_STD = 1.5
# or if it finds less than this fraction of the speckle.
_MIN_SPECKLE_RECALL = 0.2

_CORE_SIZE_BLOCKS = 3
_STRONG_TEXTURE_PERCENTILE = 90
_MIN_CORE_TEXTURE_FRACTION = 0.15


@dataclass(frozen=True)
class CellGrid:
    """Per-cell statistics of an image. Both arrays have shape (rows, columns).

    Attributes:
        tissue_mask: True where a cell shows tissue, including dim tissue.
        background_fractions: The fraction of each cell's pixels that have the screen's background level.
    """

    tissue_mask: np.ndarray
    background_fractions: np.ndarray


def compute_tissue_mask(image: GrayImage, blocks: BlockGrid) -> BoolArray:
    """Return a (rows, columns) cell mask that is true where both the threshold and the speckle mask find tissue.

    Dim tissue is excluded: de-identification relies on this mask, and a noisy banner could pass for dim tissue.
    """
    downsampled, background_level = _downsample_image(image)
    tissue_mask = _segment_tissue(downsampled, _compute_flat_mask(downsampled), background_level + _TISSUE_THRESHOLD)
    speckle_mask = blocks.resample_speckle_mask(tissue_mask.shape)
    if _has_threshold_failed(tissue_mask, speckle_mask, blocks):
        # The outline is uncertain, so only the core remains.
        core_blocks = replace(blocks, speckle_mask=_compute_core_mask(blocks))
        return _remove_small_components(core_blocks.resample_speckle_mask(tissue_mask.shape))
    return _remove_small_components(tissue_mask & speckle_mask)


def compute_cell_grid(image: GrayImage, blocks: BlockGrid) -> CellGrid:
    """Segment tissue for pane detection, with a threshold that adapts to the image's gain."""
    downsampled, background_level = _downsample_image(image)
    flat_mask = _compute_flat_mask(downsampled)
    tissue_mask = _segment_tissue(downsampled, flat_mask, background_level + _TISSUE_THRESHOLD)
    if tissue_mask.any():
        center_offset = _CELL_SIZE_PX // 2
        cell_centers = downsampled[center_offset::_CELL_SIZE_PX, center_offset::_CELL_SIZE_PX]
        median_contrast = np.median(cell_centers[tissue_mask]) - background_level
        dim_threshold = int(_DIM_TISSUE_THRESHOLD_FRACTION * median_contrast) - _DIM_TISSUE_THRESHOLD_OFFSET
        if dim_threshold < _TISSUE_THRESHOLD:
            tissue_mask |= _segment_tissue(downsampled, flat_mask, background_level + max(0, dim_threshold))

    speckle_mask = blocks.resample_speckle_mask(tissue_mask.shape)
    if _has_threshold_failed(tissue_mask, speckle_mask, blocks):
        return CellGrid(_remove_small_components(speckle_mask), (~speckle_mask).astype(float))
    background_mask = downsampled <= min(_MAX_GRAY_LEVEL, background_level + 1)
    return CellGrid(tissue_mask, _count_cell_pixels(background_mask) / _CELL_SIZE_PX**2)


def _compute_core_mask(blocks: BlockGrid) -> BoolArray:
    """Return the blocks of broad, strong speckle. A blurred banner is too thin, and moire is too weak."""
    if not blocks.speckle_mask.any():
        return blocks.speckle_mask
    strong_std = np.percentile(blocks.texture_stds[blocks.speckle_mask], _STRONG_TEXTURE_PERCENTILE)
    is_strong = blocks.speckle_mask & (blocks.texture_stds > _MIN_CORE_TEXTURE_FRACTION * strong_std)
    return ndimage.binary_opening(is_strong, np.ones((_CORE_SIZE_BLOCKS, _CORE_SIZE_BLOCKS)))


def _has_threshold_failed(tissue_mask: BoolArray, speckle_mask: BoolArray, blocks: BlockGrid) -> bool:
    """Test for a background that is noisy, which passes for tissue, or light, which hides the tissue."""
    if np.count_nonzero(tissue_mask & speckle_mask) < _MIN_SPECKLE_RECALL * np.count_nonzero(speckle_mask):
        return True
    background_noise_stds = blocks.noise_stds[~blocks.speckle_mask]
    if len(background_noise_stds) < _MIN_NOISY_AREA_FRACTION * blocks.speckle_mask.size:
        return False
    return bool(np.mean(background_noise_stds > _MIN_BACKGROUND_NOISE_STD) > _MIN_NOISY_BLOCK_FRACTION)


def _downsample_image(image: GrayImage) -> tuple[GrayImage, int]:
    """Return the image resized to whole cells, and its background level: the darkest common gray level, or 0."""
    scale = min(1, _MAX_DOWNSAMPLED_SIDE_PX / max(image.shape))
    row_count, column_count = (max(1, round(side * scale / _CELL_SIZE_PX)) for side in image.shape)
    size_wh = (column_count * _CELL_SIZE_PX, row_count * _CELL_SIZE_PX)
    resized = Image.fromarray(image).resize(size_wh, Image.Resampling.NEAREST)
    downsampled = np.asarray(resized)
    is_common_level = np.array(resized.histogram()) >= _MIN_BACKGROUND_FRACTION * downsampled.size
    return downsampled, int(np.argmax(is_common_level))


def _compute_flat_mask(image: GrayImage) -> BoolArray:
    """Return the pixels that equal their left and right neighbors and are not saturated."""
    flat_mask = np.zeros(image.shape, bool)
    equals_next = image[:, 1:] == image[:, :-1]
    flat_mask[:, 1:-1] = equals_next[:, 1:] & equals_next[:, :-1]
    return flat_mask & (image < _MAX_GRAY_LEVEL)


def _segment_tissue(image: GrayImage, flat_mask: BoolArray, threshold_level: int) -> BoolArray:
    """Return the cell mask of textured areas that are brighter than `threshold_level`."""
    foreground_mask = image > min(_MAX_GRAY_LEVEL, threshold_level)

    # A banner or a side bar has one flat color, with or without text on it.
    flat_counts = (flat_mask & foreground_mask).view(np.uint8).sum(axis=1, dtype=np.uint16)
    foreground_mask[flat_counts / image.shape[1] > _MAX_FLAT_FRACTION_PER_ROW] = False

    # Morphological opening removes lines of text, depth scales and gray bars.
    textured_cells = _count_cell_pixels(foreground_mask & ~flat_mask) >= _MIN_TEXTURED_PIXELS_PER_CELL
    eroded_cells = ndimage.minimum_filter(textured_cells, _OPENING_SIZE_CELLS)
    opened_cells = ndimage.maximum_filter(eroded_cells, _OPENING_SIZE_CELLS)
    return _remove_small_components(opened_cells)


def _remove_small_components(cell_mask: np.ndarray) -> np.ndarray:
    component_ids, _ = ndimage.label(cell_mask)
    # Component 0 is the background.
    areas = np.bincount(component_ids.ravel(), minlength=2)[1:]
    is_kept = np.concatenate([[False], areas >= _MIN_COMPONENT_AREA_FRACTION * areas.max()])
    return is_kept.take(component_ids)


def _count_cell_pixels(pixel_mask: BoolArray) -> np.ndarray:
    """Return the number of true pixels in each cell."""
    # The four pixels in one row of a cell are the bytes of one uint32.
    row_counts = np.bitwise_count(pixel_mask.view(np.uint32))
    return row_counts.reshape(-1, _CELL_SIZE_PX, row_counts.shape[1]).sum(axis=1, dtype=np.uint8)
