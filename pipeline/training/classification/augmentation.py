"""Batched augmentation of a plane classifier's training images, on the training device.

Nothing but the tissue may predict the label. An image's margins, where scanners print their presets, are therefore
never rendered with it. Its scale, field of view, resolution, gain and overlays are drawn independently of its plane.

Batches have shape (B, 1, H, W), and values in [0, 1] until the end. Random numbers come from torch's global generator.
"""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pipeline.core.geometry import SizeHW
from pipeline.core.planes import OTHER_PLANE
from pipeline.data.synthetic.graphics import generate_overlay
from pipeline.training.classification.dataset import ClassificationDataset

type _Range = tuple[float, float]

_MAX_LEVEL = 255
# Every pane is stretched to this size, which is below that of the stored panes so that all are resampled alike.
_SOURCE_HW = (216, 288)
_OVERLAY_COUNT = 256
# A mild rendering stays close to real frames. It skips the distortions, and varies the gray levels less.
_MILD_PROBABILITY = 0.45
_MILD_INTENSITY_EXPONENT = 0.4

# The margins, in pane coordinates from -1 to 1: beyond a border along either axis, or beyond a corner along both.
_BORDER_XY = (0.93, 0.95)
_CORNER_XY = (0.64, 0.66)
_MARGIN_TRANSITION_RANGE = (0.02, 0.12)

_ZOOM_RANGE = (0.8, 1.3)
_WIDE_VIEW_PROBABILITY = 0.35
_WIDE_VIEW_ZOOM_RANGE = (0.42, 0.85)
_STRETCH_RANGE = (0.87, 1.15)
# Anatomy lies at any angle, but the beam usually comes from the top.
_MAX_TILT_RADIANS = math.radians(25)
_FREE_ROTATION_PROBABILITY = 0.25
_MAX_SHIFT = 0.12
_BACKGROUND_PROBABILITY = 0.75
_BACKGROUND_ZOOM_RANGE = (1.5, 2.2)

# The fan, in input coordinates from -1 to 1 along y.
_FAN_PROBABILITY = 0.55
_FAN_APEX_Y_RANGE = (-2.2, -1.2)
_FAN_HALF_WIDTH_RANGE = (0.85, 1.4)
_FAN_TOP_Y_RANGE = (-1.05, -0.7)
_FAN_BOTTOM_Y_RANGE = (0.8, 1.3)
_BORDER_PROBABILITY = 0.5
_MIN_VISIBLE_EXTENT = 0.75

_BLUR_PROBABILITY = 0.4
_BLUR_SIGMA_RANGE_PX = (0.4, 1.8)
_BLUR_RADIUS_PX = 4
_SHARPEN_PROBABILITY = 0.25
_MAX_SHARPEN_AMOUNT = 1.5
_SPECKLE_PROBABILITY = 0.4
_MAX_SPECKLE_STRENGTH = 0.3
_SPECKLE_CELL_HW_PX = (2, 3)
_GAIN_FIELD_HW = (3, 4)
_MAX_GAIN_FIELD_STD = 0.35
_GAMMA_RANGE = (0.5, 1.5)
_GAIN_RANGE = (0.65, 1.45)
_OFFSET_RANGE = (-0.08, 0.12)
_NOISE_PROBABILITY = 0.25
_MAX_NOISE_STD = 0.04

_OVERLAY_PROBABILITY = 0.6
_FOREIGN_MARGIN_PROBABILITY = 0.5
_INSET_PROBABILITY = 0.15
_INSET_SCALE_DIVISOR = 4


class BatchAugmenter:
    """Holds a dataset on `device`, and renders augmented batches of size `input_hw` from it."""

    def __init__(self, dataset: ClassificationDataset, input_hw: SizeHW, device: torch.device, seed: int) -> None:
        self._input_hw = input_hw
        self._device = device
        sources = [Image.fromarray(pane).resize(_SOURCE_HW[::-1], Image.Resampling.BICUBIC) for pane in dataset.panes]
        self._sources = torch.from_numpy(np.stack(sources))[:, None].to(device)
        aspect_ratios = [pane.shape[1] / pane.shape[0] for pane in dataset.panes]
        self._aspect_ratios = torch.tensor(aspect_ratios, device=device).view(-1, 1, 1, 1)
        other_indices = [index for index, name in enumerate(dataset.plane_names) if name == OTHER_PLANE]
        self._background_indices = torch.tensor(other_indices, device=device)

        rng = np.random.default_rng(seed)
        overlays = [generate_overlay(rng, input_hw) for _ in range(min(_OVERLAY_COUNT, len(dataset)))]
        self._overlays = torch.from_numpy(np.stack(overlays))[:, None].to(device)

        # Pixel centers. Both axes have the same unit, in which y spans -1 to 1 and x spans ± the aspect ratio.
        height, width = input_hw
        self._input_aspect_ratio = width / height
        self._y = ((torch.arange(height, device=device) * 2 + 1 - height) / height).view(1, 1, -1, 1)
        self._x = ((torch.arange(width, device=device) * 2 + 1 - width) / height).view(1, 1, 1, -1)

    @torch.no_grad()
    def render_batch(self, indices: Tensor) -> Tensor:
        """Return one random rendering of each of the dataset's images at `indices`, with values in [0, 255]."""
        draw = _ParameterSampler(len(indices), self._device)
        batch = self._render_tissue(draw, indices)
        batch = _vary_resolution(draw, batch)
        batch = _vary_intensity(draw, batch)
        batch = batch * self._sample_field_of_view(draw)
        batch = self._add_overlays(draw, batch)
        return (batch * _MAX_LEVEL).round()

    def _render_tissue(self, draw: "_ParameterSampler", indices: Tensor) -> Tensor:
        """Place each image, without its margins, on black or on the magnified center of an `other` image."""
        is_wide_view = draw.sample_distortion_flags(_WIDE_VIEW_PROBABILITY)
        zoom = torch.where(is_wide_view, draw.sample_scales(_WIDE_VIEW_ZOOM_RANGE), draw.sample_scales(_ZOOM_RANGE))
        max_angle = torch.where(draw.sample_distortion_flags(_FREE_ROTATION_PROBABILITY), math.pi, _MAX_TILT_RADIANS)
        foreground, opacity = self._warp_sources(draw, indices, zoom, draw.sample_uniform((-1, 1)) * max_angle)

        background_indices = self._background_indices[draw.sample_indices(len(self._background_indices))]
        background_zoom = draw.sample_scales(_BACKGROUND_ZOOM_RANGE)
        background_angle = draw.sample_uniform((-_MAX_TILT_RADIANS, _MAX_TILT_RADIANS))
        background, background_opacity = self._warp_sources(draw, background_indices, background_zoom, background_angle)
        # The brightness of the surroundings follows that of the image, as it does in a real frame.
        brightness_ratio = _compute_mean(foreground * opacity) / _compute_mean(background * opacity)
        background = background * background_opacity * brightness_ratio.nan_to_num().clamp(max=2)
        return torch.lerp(background * draw.sample_flags(_BACKGROUND_PROBABILITY), foreground, opacity)

    def _warp_sources(
        self, draw: "_ParameterSampler", indices: Tensor, zoom: Tensor, angle: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the transformed images, and an opacity that is 0 in their margins. Zoom 1 is the inference scale."""
        aspect_ratios = self._aspect_ratios[indices]
        half_height = zoom * (self._input_aspect_ratio / aspect_ratios).clamp(max=1)
        half_width = half_height * aspect_ratios * draw.sample_scales(_STRETCH_RANGE)
        mirror_sign = torch.where(draw.sample_flags(0.5), -1, 1)
        max_shift = _MAX_SHIFT + (1 - zoom).clamp(min=0) / 3
        x = self._x + draw.sample_uniform((-1, 1)) * max_shift
        y = self._y + draw.sample_uniform((-1, 1)) * max_shift
        source_x = x * (angle.cos() * mirror_sign / half_width) + y * (angle.sin() * mirror_sign / half_width)
        source_y = y * (angle.cos() / half_height) - x * (angle.sin() / half_height)

        sources = self._sources[indices].float() / _MAX_LEVEL
        # `grid_sample` does not antialias, so a reduced image is smoothed first.
        smoothing = (1 / zoom - 1).clamp(0, 1)
        grid = torch.stack([source_x[:, 0], source_y[:, 0]], dim=-1)
        warped = functional.grid_sample(
            torch.lerp(sources, _apply_box_filter(sources), smoothing), grid, align_corners=False
        )
        opacity = _compute_margin_distance(source_x, source_y) / draw.sample_uniform(_MARGIN_TRANSITION_RANGE)
        return warped, opacity.clamp(0, 1)

    def _sample_field_of_view(self, draw: "_ParameterSampler") -> Tensor:
        """Return a boolean mask: a probe's fan, black borders, both or neither."""
        apex_y = draw.sample_uniform(_FAN_APEX_Y_RANGE)
        depth = self._y - apex_y
        radius = torch.hypot(self._x, depth)
        is_in_fan = (
            (self._x.abs() < depth * (draw.sample_uniform(_FAN_HALF_WIDTH_RANGE) / -apex_y))
            & (radius > draw.sample_uniform(_FAN_TOP_Y_RANGE) - apex_y)
            & (radius < draw.sample_uniform(_FAN_BOTTOM_Y_RANGE) - apex_y)
        )
        left, right, top, bottom = (draw.sample_uniform((_MIN_VISIBLE_EXTENT, 1.1)) for _ in range(4))
        x = self._x / self._input_aspect_ratio
        is_within_borders = (x > -left) & (x < right) & (self._y > -top) & (self._y < bottom)
        has_fan = draw.sample_distortion_flags(_FAN_PROBABILITY)
        has_borders = draw.sample_distortion_flags(_BORDER_PROBABILITY)
        return (is_in_fan | ~has_fan) & (is_within_borders | ~has_borders)

    def _add_overlays(self, draw: "_ParameterSampler", batch: Tensor) -> Tensor:
        """Add the margins of a random image, an inset of that image, and synthetic text and calipers."""
        donors = self._sources[draw.sample_indices(len(self._sources))].float() / _MAX_LEVEL
        donors = functional.interpolate(donors, self._input_hw, mode="bilinear")
        is_margin = _compute_margin_distance(self._x / self._input_aspect_ratio, self._y) < 0
        batch = torch.maximum(batch, donors * (is_margin & draw.sample_flags(_FOREIGN_MARGIN_PROBABILITY)))

        insets = functional.avg_pool2d(donors, _INSET_SCALE_DIVISOR)
        inset_height, inset_width = insets.shape[2:]
        corner = batch[..., -inset_height:, -inset_width:]
        corner.copy_(torch.where(draw.sample_distortion_flags(_INSET_PROBABILITY), insets, corner))

        overlays = self._overlays[draw.sample_indices(len(self._overlays))] / _MAX_LEVEL
        batch = torch.maximum(batch, overlays * draw.sample_flags(_OVERLAY_PROBABILITY))
        return torch.where(draw.sample_flags(0.5), batch.flip(3), batch)


class _ParameterSampler:
    """Draws one random parameter for each image of a batch, as a (B, 1, 1, 1) tensor."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self._shape = (batch_size, 1, 1, 1)
        self._device = device
        self.is_mild = self.sample_flags(_MILD_PROBABILITY)

    def sample_uniform(self, bounds: _Range) -> Tensor:
        return torch.empty(self._shape, device=self._device).uniform_(*bounds)

    def sample_scales(self, bounds: _Range) -> Tensor:
        """Sample log-uniformly."""
        return self.sample_uniform((math.log(bounds[0]), math.log(bounds[1]))).exp()

    def sample_flags(self, probability: float) -> Tensor:
        return self.sample_uniform((0, 1)) < probability

    def sample_distortion_flags(self, probability: float) -> Tensor:
        """Sample like `sample_flags`, but return False for the mild renderings."""
        return self.sample_flags(probability) & ~self.is_mild

    def sample_strengths(self, probability: float, max_strength: float) -> Tensor:
        """Sample from 0 to `max_strength` with `probability`, and return 0 otherwise."""
        return self.sample_uniform((0, max_strength)) * self.sample_distortion_flags(probability)

    def sample_indices(self, count: int) -> Tensor:
        """Return a (B,) tensor of indices below `count`."""
        return torch.randint(count, self._shape[:1], device=self._device)


def _compute_margin_distance(x: Tensor, y: Tensor) -> Tensor:
    """Return the distance from pane coordinates to the nearest margin, which is negative inside a margin."""
    x = x.abs()
    y = y.abs()
    border_distance = torch.minimum(_BORDER_XY[0] - x, _BORDER_XY[1] - y)
    corner_distance = torch.maximum(_CORNER_XY[0] - x, _CORNER_XY[1] - y)
    return torch.minimum(border_distance, corner_distance)


def _compute_mean(batch: Tensor) -> Tensor:
    return batch.mean(dim=(2, 3), keepdim=True)


def _vary_resolution(draw: _ParameterSampler, batch: Tensor) -> Tensor:
    """Add speckle, then blur or sharpen."""
    height, width = batch.shape[2:]
    speckle = _sample_smooth_noise(batch, (height // _SPECKLE_CELL_HW_PX[0], width // _SPECKLE_CELL_HW_PX[1]))
    batch = batch * (1 + speckle * draw.sample_strengths(_SPECKLE_PROBABILITY, _MAX_SPECKLE_STRENGTH))
    # An interpolation weight of 1 blurs, and a negative one is an unsharp mask.
    sharpen_amount = draw.sample_strengths(_SHARPEN_PROBABILITY, _MAX_SHARPEN_AMOUNT)
    weight = torch.where(draw.sample_distortion_flags(_BLUR_PROBABILITY), 1, -sharpen_amount)
    return torch.lerp(batch, _blur_batch(batch, draw.sample_scales(_BLUR_SIGMA_RANGE_PX)), weight).clamp(0, 1)


def _vary_intensity(draw: _ParameterSampler, batch: Tensor) -> Tensor:
    """Vary the gamma, the local and overall gain and the black level, and add electronic noise."""
    gain_field = (_sample_smooth_noise(batch, _GAIN_FIELD_HW) * draw.sample_uniform((0, _MAX_GAIN_FIELD_STD))).exp()
    exponent = torch.where(draw.is_mild, _MILD_INTENSITY_EXPONENT, 1)
    gamma = draw.sample_scales(_GAMMA_RANGE) ** exponent
    gain = draw.sample_scales(_GAIN_RANGE) ** exponent
    batch = (batch * gain_field**exponent) ** gamma * gain
    noise = torch.randn_like(batch) * draw.sample_strengths(_NOISE_PROBABILITY, _MAX_NOISE_STD)
    offset = draw.sample_uniform(_OFFSET_RANGE) * draw.sample_distortion_flags(0.5)
    return (batch + noise + offset).clamp(0, 1)


def _sample_smooth_noise(batch: Tensor, grid_hw: SizeHW) -> Tensor:
    """Sample standard normal noise on a `grid_hw` grid, and interpolate it to the shape of `batch`."""
    noise = torch.randn(len(batch), 1, *grid_hw, device=batch.device)
    return functional.interpolate(noise, batch.shape[2:], mode="bilinear")


def _blur_batch(batch: Tensor, sigmas_px: Tensor) -> Tensor:
    """Apply a Gaussian blur with a different sigma to each image, as a depthwise convolution over the batch."""
    offsets_px = torch.arange(-_BLUR_RADIUS_PX, _BLUR_RADIUS_PX + 1, device=batch.device)
    row_kernels = (-0.5 * (offsets_px / sigmas_px) ** 2).softmax(dim=3)
    channels = batch.transpose(0, 1).contiguous()
    for kernels in (row_kernels, row_kernels.transpose(2, 3)):
        channels = functional.conv2d(channels, kernels, padding="same", groups=len(batch))
    return channels.transpose(0, 1)


def _apply_box_filter(batch: Tensor) -> Tensor:
    """Average each 3 by 3 neighborhood. On a CPU, `avg_pool2d` is several times slower for a single channel."""
    padded = functional.pad(batch, (1, 1, 1, 1), mode="replicate")
    row_sums = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    return (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :]) / 9
