"""Tell ultrasound speckle from text, graphics and sensor noise, on a background of any gray level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from scipy import ndimage

from pipeline.core.geometry import BoolArray, FloatArray, GrayImage, SizeHW, Window

_TARGET_SIDE_PX = 160
# Averaging fewer pixels does not separate noise from speckle. Only a very small image gets a smaller factor.
_MIN_DOWNSAMPLING_FACTOR = 3
_MIN_DOWNSAMPLED_SIDE_PX = 36
_BLOCK_SIZE_PX = 6
# Ranks among the 36 samples of a block: about one standard deviation below the median, the median, and one above.
_LOW_RANK = 5
_MEDIAN_RANK = 18
_HIGH_RANK = 30

# Of the block's range. Text and graphics have one background level, so one side of their median has no spread.
_MIN_SPREAD_FRACTION = 0.07
_MIN_TEXTURE_STD = 0.2
# Of the block's mean. Paper and walls have a low-contrast texture.
_MIN_RELATIVE_TEXTURE_STD = 0.005
# Of the standard deviation before averaging. Sensor noise averages out, and speckle does not.
_MIN_AVERAGED_STD_FRACTION = 0.55
# Noise this strong could hide a scan, so it counts as one.
_MAX_NOISE_STD = 14
_MIN_SCAN_BLOCK_COUNT = 15
# Speckle that covers this much of the image need not be connected.
_MIN_BROAD_AREA_FRACTION = 0.12
# Of the standard deviation with the row and column means, which hold most of a gradient.
_MIN_RESIDUAL_STD_FRACTION = 0.25
# A small scan on a large screen, or a probe in air, can cover too few blocks, so a lower factor is tried too.
_MIN_RETRY_FACTOR = 4
# Dense text or a grid can reach _MIN_SPREAD_FRACTION once it is blurred, but stays below this in most blocks.
_MIN_SCAN_MEDIAN_SPREAD_FRACTION = 0.12

# A scan that is nearly lost in darkness, noise or compression is a broad area of weak texture in larger blocks.
_LOW_CONTRAST_FACTOR_RATIO = 2
_MIN_LOW_CONTRAST_FACTOR = 6
_MIN_LOW_CONTRAST_AVERAGED_STD_FRACTION = 0.2
_MAX_LOW_CONTRAST_TEXTURE_STD = 8
# Of the standard deviation with the row and column means, which hold most of a chart's grid.
_MIN_LOW_CONTRAST_RESIDUAL_STD_FRACTION = 0.4
_MIN_LOW_CONTRAST_AREA_FRACTION = 0.15

# A heavily blurred scan has no speckle left, and only its anatomy varies.
_MIN_BLURRED_TEXTURE_STD = 1
_MIN_BLURRED_AVERAGED_STD_FRACTION = 0.35
_MIN_BLURRED_AREA_FRACTION = 0.15

MIN_MEASURABLE_SIDE_PX = _MIN_DOWNSAMPLING_FACTOR * _MIN_DOWNSAMPLED_SIDE_PX
"""In a smaller image, finding no speckle is weak evidence that there is no scan."""


@dataclass(frozen=True)
class BlockGrid:
    """Statistics of an image's square blocks. All arrays have shape (rows, columns).

    Attributes:
        image_hw: The size of the image.
        block_size_px: The side of a block. The remainder at the right and bottom of the image is in no block.
        speckle_mask: True in areas of at least 2x2 blocks of speckle.
        mean_levels: The mean gray level.
        texture_stds: The standard deviation that remains after averaging out noise and removing gradients.
        noise_stds: The same without averaging.
        has_scan: Whether the speckle is that of a scan, in extent and in distribution.
    """

    image_hw: SizeHW
    block_size_px: int
    speckle_mask: BoolArray
    mean_levels: FloatArray
    texture_stds: FloatArray
    noise_stds: FloatArray
    has_scan: bool

    def compute_speckle_coverage(self, windows: Sequence[Window]) -> float:
        """Return the fraction of the speckle that lies in `windows`, or 1 if there is none."""
        uncovered_mask = self.speckle_mask.copy()
        for window in windows:
            x0, y0, x1, y1 = (round(coordinate / self.block_size_px) for coordinate in window)
            uncovered_mask[y0:y1, x0:x1] = False
        return 1 - int(uncovered_mask.sum()) / max(1, int(self.speckle_mask.sum()))

    def resample_speckle_mask(self, grid_shape: tuple[int, ...]) -> BoolArray:
        """Resample `speckle_mask` to another grid, of (rows, columns), that spans the whole image."""
        mask = self.speckle_mask
        for axis, cell_count in enumerate(grid_shape):
            centers_px = (np.arange(cell_count) + 0.5) * self.image_hw[axis] / cell_count
            mask = mask.take(centers_px.astype(int) // self.block_size_px, axis, mode="clip")
        return mask


@dataclass(frozen=True)
class _Blocks:
    """Blocks of 6x6 pixels of a downsampled image. Each mask that a method returns has shape (rows, columns).

    Attributes:
        grid: Their statistics, without any speckle marked.
        averages: Their pixels, downsampled by averaging. See `_split_blocks`.
        samples: The same without averaging.
    """

    grid: BlockGrid
    averages: FloatArray
    samples: FloatArray

    def find_textured(self) -> BoolArray:
        """Exclude flat areas, paper and walls."""
        return self.grid.texture_stds > _MIN_TEXTURE_STD + _MIN_RELATIVE_TEXTURE_STD * self.grid.mean_levels

    def find_correlated(self, min_std_fraction: float) -> BoolArray:
        """Exclude sensor noise, which averages out."""
        return self.grid.texture_stds > min_std_fraction * self.grid.noise_stds

    def find_irregular(self, min_std_fraction: float) -> BoolArray:
        """Exclude gradients and grids, which the row and column means explain."""
        return self.grid.texture_stds > min_std_fraction * self.averages.std(axis=(0, 1))

    def find_low_noise(self) -> BoolArray:
        """Exclude strong noise, and the sharp edges of text."""
        return self.grid.noise_stds < _MAX_NOISE_STD

    def mark_broad_area(self, mask: BoolArray, min_area_fraction: float) -> BlockGrid:
        """Mark `mask` as speckle. It is a scan if one connected area covers `min_area_fraction` of the image."""
        speckle_mask = _open_mask(mask)
        has_scan = _select_largest_component(speckle_mask).mean() >= min_area_fraction
        return replace(self.grid, speckle_mask=speckle_mask, has_scan=bool(has_scan))


def compute_block_grid(image: GrayImage) -> BlockGrid:
    """Measure the texture of `image`, whose sides must be at least 6 px."""
    min_factor = min(_MIN_DOWNSAMPLING_FACTOR, min(image.shape) // _MIN_DOWNSAMPLED_SIDE_PX)
    factor = max(1, min_factor, round(max(image.shape) / _TARGET_SIDE_PX))
    max_factor = min(image.shape) // _BLOCK_SIZE_PX
    grid = _find_speckle(_measure_blocks(image, min(factor, max_factor)))
    retry_factor = max(_MIN_RETRY_FACTOR, factor // 2)
    if not grid.has_scan and retry_factor < factor <= max_factor:
        grid = _find_speckle(_measure_blocks(image, retry_factor))
    coarse_factor = _LOW_CONTRAST_FACTOR_RATIO * factor
    if grid.has_scan or not _MIN_LOW_CONTRAST_FACTOR <= coarse_factor <= max_factor:
        return grid
    coarse_blocks = _measure_blocks(image, coarse_factor)
    for find_texture in (_find_low_contrast_texture, _find_blurred_texture):
        coarse_grid = find_texture(coarse_blocks)
        if coarse_grid.has_scan:
            return coarse_grid
    return grid


def _find_speckle(blocks: _Blocks) -> BlockGrid:
    """Mark the blocks whose texture has a continuous distribution of gray levels, and is not sensor noise."""
    spread_fractions = _compute_spread_fractions(blocks.samples)
    mask = blocks.find_correlated(_MIN_AVERAGED_STD_FRACTION) | (blocks.grid.noise_stds > _MAX_NOISE_STD)
    mask &= blocks.find_textured()
    mask &= spread_fractions > _MIN_SPREAD_FRACTION
    speckle_mask = _open_mask(mask)
    has_scan = (
        _has_scan_extent(blocks, speckle_mask)
        and np.median(spread_fractions[speckle_mask]) >= _MIN_SCAN_MEDIAN_SPREAD_FRACTION
    )
    return replace(blocks.grid, speckle_mask=speckle_mask, has_scan=bool(has_scan))


def _has_scan_extent(blocks: _Blocks, speckle_mask: BoolArray) -> bool:
    if np.count_nonzero(speckle_mask) >= max(_MIN_SCAN_BLOCK_COUNT, _MIN_BROAD_AREA_FRACTION * speckle_mask.size):
        return True
    # A small area must be connected, and more than the compression artifacts of a shaded emblem.
    scan_mask = _select_largest_component(speckle_mask) & blocks.find_irregular(_MIN_RESIDUAL_STD_FRACTION)
    return bool(np.count_nonzero(scan_mask) >= _MIN_SCAN_BLOCK_COUNT)


def _find_low_contrast_texture(blocks: _Blocks) -> BlockGrid:
    """Mark the blocks whose texture has too little contrast for text or graphics, and is not sensor noise."""
    mask = blocks.grid.texture_stds < _MAX_LOW_CONTRAST_TEXTURE_STD
    mask &= blocks.find_textured()
    mask &= blocks.find_low_noise()
    mask &= blocks.find_correlated(_MIN_LOW_CONTRAST_AVERAGED_STD_FRACTION)
    mask &= blocks.find_irregular(_MIN_LOW_CONTRAST_RESIDUAL_STD_FRACTION)
    return blocks.mark_broad_area(mask, _MIN_LOW_CONTRAST_AREA_FRACTION)


def _find_blurred_texture(blocks: _Blocks) -> BlockGrid:
    """Mark the blocks of continuous tone whose texture survives averaging, unlike that of text or noise."""
    mask = blocks.grid.texture_stds > _MIN_BLURRED_TEXTURE_STD
    mask &= blocks.find_low_noise()
    mask &= blocks.find_correlated(_MIN_BLURRED_AVERAGED_STD_FRACTION)
    mask &= _compute_spread_fractions(blocks.averages) > _MIN_SCAN_MEDIAN_SPREAD_FRACTION
    return blocks.mark_broad_area(mask, _MIN_BLURRED_AREA_FRACTION)


def _compute_spread_fractions(blocks: FloatArray) -> FloatArray:
    """Return the smaller spread on either side of each block's median, as a fraction of the block's range."""
    ranked = np.sort(blocks.reshape(-1, *blocks.shape[2:]), axis=0)
    spreads = np.minimum(ranked[_MEDIAN_RANK] - ranked[_LOW_RANK], ranked[_HIGH_RANK] - ranked[_MEDIAN_RANK])
    return spreads / np.maximum(ranked[-1] - ranked[0], 1)


def _measure_blocks(image: GrayImage, factor: int) -> _Blocks:
    """Measure the blocks of `image` downsampled by `factor`."""
    block_size_px = factor * _BLOCK_SIZE_PX
    grid_shape = (image.shape[0] // block_size_px, image.shape[1] // block_size_px)
    averages = _split_blocks(np.asarray(Image.fromarray(image).reduce(factor)), grid_shape)
    samples = _split_blocks(image[factor // 2 :: factor, factor // 2 :: factor], grid_shape)
    grid = BlockGrid(
        image_hw=image.shape,
        block_size_px=block_size_px,
        speckle_mask=np.zeros(grid_shape, bool),
        mean_levels=averages.mean(axis=(0, 1)),
        texture_stds=_compute_residual_stds(averages),
        noise_stds=_compute_residual_stds(samples),
        has_scan=False,
    )
    return _Blocks(grid, averages, samples)


def _select_largest_component(mask: BoolArray) -> BoolArray:
    component_ids, _ = ndimage.label(mask)
    # Component 0 is the background.
    return component_ids == 1 + np.bincount(component_ids.ravel(), minlength=2)[1:].argmax()


def _split_blocks(image: GrayImage, grid_shape: tuple[int, int]) -> FloatArray:
    """Return the blocks of `image` as an array of shape (block height, block width, rows, columns)."""
    row_count, column_count = grid_shape
    cropped = image[: row_count * _BLOCK_SIZE_PX, : column_count * _BLOCK_SIZE_PX]
    blocks = cropped.reshape(row_count, _BLOCK_SIZE_PX, column_count, _BLOCK_SIZE_PX)
    return blocks.transpose(1, 3, 0, 2).astype(np.float32, order="C")


def _compute_residual_stds(blocks: FloatArray) -> FloatArray:
    """Return each block's standard deviation less its row and column means, which hold gradients, rules and bars."""
    residuals = blocks - blocks.sum(axis=0, keepdims=True) / _BLOCK_SIZE_PX
    residuals -= residuals.sum(axis=1, keepdims=True) / _BLOCK_SIZE_PX
    return np.sqrt(np.square(residuals).sum(axis=(0, 1))) / (_BLOCK_SIZE_PX - 1)


def _open_mask(mask: BoolArray) -> BoolArray:
    """Keep the 2x2 squares of `mask`. `ndimage.binary_opening` takes several times as long."""
    is_square = mask[:-1, :-1] & mask[:-1, 1:] & mask[1:, :-1] & mask[1:, 1:]
    opened = np.zeros_like(mask)
    opened[:-1, :-1] |= is_square
    opened[:-1, 1:] |= is_square
    opened[1:, :-1] |= is_square
    opened[1:, 1:] |= is_square
    return opened
