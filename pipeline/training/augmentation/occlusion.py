"""Occlusion of anatomical structures, which creates negative examples.

Nearly all labeled images are standard planes. Trained on those alone, a detector reports each structure at its usual
position whether or not it is visible, and plane assessment depends on that difference.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray
from pipeline.training.augmentation.functional import blur_image, sample_speckle

_BOX_OCCLUSION_PROBABILITY = 0.3
# Occluding a larger fraction of the view would leave too little tissue to learn from.
_MAX_BOX_AREA_FRACTION = 0.15
# A box counts as occluded once this fraction of its area is covered.
_MIN_OCCLUDED_AREA_FRACTION = 0.7
_MAX_PADDING_PX = 3
_FEATHER_RANGE_PX = (2, 12)
_MIN_BLUR_REFERENCE_PX = 12
_MAX_FLAT_LEVEL = 140
# Cumulative probabilities of the fill types. The remainder is a shadow.
_SHIFTED_TISSUE_CUMULATIVE_PROBABILITY = 0.35
_BLUR_CUMULATIVE_PROBABILITY = 0.8


def occlude_structures(
    rng: np.random.Generator, image: Tensor, boxes: Detections, flat_fill_probability: float = 0
) -> tuple[Tensor, Detections]:
    """Occlude a random subset of the boxes.

    Args:
        rng: Source of all randomness.
        image: (H, W) floats in [0, 255]. Not modified.
        boxes: Targets in the pixels of `image`.
        flat_fill_probability: Of a fill of one gray level, which takes its share from the blurs.

    Returns:
        The occluded image and all the boxes. Occluded boxes have score 0, which the detector's loss treats as
        background.
    """
    areas = boxes.sizes_wh.prod(axis=1)
    is_sampled = rng.random(len(boxes)) < _BOX_OCCLUSION_PROBABILITY
    is_small = areas < _MAX_BOX_AREA_FRACTION * image.numel()
    is_occluded = np.zeros(len(boxes), bool)
    for box_xyxy in boxes.xyxy[is_sampled & is_small]:
        region_xyxy = box_xyxy + rng.uniform(0, _MAX_PADDING_PX) * np.array([-1, -1, 1, 1])
        fill = _sample_fill(rng, image, region_xyxy, flat_fill_probability)
        alpha = _build_alpha_mask(image, region_xyxy, feather_px=rng.uniform(*_FEATHER_RANGE_PX))
        image = image.lerp(fill, alpha)

        intersections_xyxy = boxes.xyxy.clip(np.tile(region_xyxy[:2], 2), np.tile(region_xyxy[2:], 2))
        covered_areas = boxes.with_boxes(intersections_xyxy).sizes_wh.prod(axis=1)
        is_occluded |= covered_areas >= _MIN_OCCLUDED_AREA_FRACTION * areas
    return image, replace(boxes, scores=boxes.scores * ~is_occluded)


def _sample_fill(rng: np.random.Generator, image: Tensor, region_xyxy: FloatArray, flat_probability: float) -> Tensor:
    """Sample a full-size fill: shifted tissue, a flat gray, a blur or a shadow, so that no texture signals absence."""
    size_wh = region_xyxy[2:] - region_xyxy[:2]
    fill_type_draw = rng.random()
    if fill_type_draw < _SHIFTED_TISSUE_CUMULATIVE_PROBABILITY:
        signs = rng.choice([-1, 1], size=2)
        shift_in_box_sizes = rng.uniform(1, 2.5, size=2)
        shift_x, shift_y = (signs * shift_in_box_sizes * size_wh).astype(int).tolist()
        return image.roll(shifts=(shift_y, shift_x), dims=(0, 1))

    if fill_type_draw < _SHIFTED_TISSUE_CUMULATIVE_PROBABILITY + flat_probability:
        return torch.full_like(image, rng.uniform(0, _MAX_FLAT_LEVEL))

    blur_factor = rng.uniform(0.6, 2.5) * max(_MIN_BLUR_REFERENCE_PX, size_wh.min())
    is_shadow = fill_type_draw >= _BLUR_CUMULATIVE_PROBABILITY
    gain = rng.uniform(0.05, 0.6) if is_shadow else rng.uniform(0.8, 1.2)
    speckle_strength = max(0, rng.uniform(-0.1, 0.3))
    speckle = speckle_strength * sample_speckle(rng, max_height_px=4, reference=image)
    return (gain * blur_image(image, blur_factor, blur_factor) * (1 + speckle)).clamp(0, 255)


def _build_alpha_mask(image: Tensor, region_xyxy: FloatArray, feather_px: float) -> Tensor:
    """Build an (H, W) mask that is 1 inside the region and falls linearly to 0 at `feather_px` outside it."""

    def build_ramp(length: int, start: float, end: float) -> Tensor:
        coordinates = torch.arange(length, device=image.device)
        inward_distances = torch.minimum(coordinates - start, end - coordinates)
        return (1 + inward_distances / feather_px).clamp(0, 1)

    height, width = image.shape
    x0, y0, x1, y1 = region_xyxy.tolist()
    return build_ramp(height, y0, y1)[:, None] * build_ramp(width, x0, x1)
