"""Adaptive TTA (`--views fast`): choose each view from earlier detections, and stop when two views agree.

Decisions rest on a view's *coverage*: the sum of its top scores per class, divided by the number of
structures expected in an image. It is near 1 when the whole anatomy is detected with high confidence.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeline.core.detections import Detections, compute_match_mask
from pipeline.core.geometry import SizeHW
from pipeline.inference.views import PREVIEW_SPEC, View, ViewDetections, ViewSpec, compute_base_scale
from pipeline.models.manifest import Manifest, Structure

# Box score thresholds.
_LOW_SCORE = 0.1
_DETECTED_SCORE = 0.4
_HIGH_SCORE = 0.7
# Where all scores are low, a crop encloses the boxes above this fraction of the highest score.
_RELATIVE_DETECTED_SCORE = 0.6

# Coverage thresholds.
_MIN_COVERAGE_FOR_LARGEST_SCALE = 0.08
_MIN_COVERAGE_FOR_CROP = 0.12
_MAJORITY_COVERAGE = 0.6
_SIGNIFICANT_COVERAGE_GAP = 0.1
# Added per step, so that a near tie goes to the latest view, which was planned from the earlier ones.
_RECENCY_BONUS = 0.02
_MIN_EXPECTED_STRUCTURE_COUNT = 1e-3

# The position in `search_scales` of the largest, most expensive scale.
_LARGEST_SCALE_INDEX = 2

# Relative to the base scale.
_CROP_SCALE_RANGE = (0.35, 2.6)
# A crop's pixel count, relative to that of the full image at the base scale.
_MAX_RELATIVE_CROP_AREA = 2.5
# Scales and windows are quantized, so that rounding error in a score cannot change a view.
_SCALE_STEP = 2 ** (1 / 8)
_SIZE_STEP_PX = 32
_ORIGIN_STEP_PX = 8


@dataclass(frozen=True)
class CropSpec:
    """A zoomed crop. `scale` is relative to the one that brings the anatomy to its size in training."""

    scale: float
    flip: bool
    quarter_turns: int = 0
    """Applied only for a model that was trained on freely rotated views."""


@dataclass(frozen=True)
class AdaptiveTTAConfig:
    """Parameters of `AdaptiveTTAPolicy`. The defaults were chosen on validation data."""

    search_scales: tuple[float, ...] = (1.3, 0.5, 1.9)
    """Scales of the full image, tried in order until `search_stop_coverage` is reached."""
    search_stop_coverage: float = 0.35
    crops: tuple[CropSpec, ...] = (
        CropSpec(1.0, flip=True, quarter_turns=1),
        CropSpec(0.87, flip=False, quarter_turns=2),
        CropSpec(1.15, flip=False, quarter_turns=3),
        CropSpec(0.72, flip=True),
    )
    """Tried in order until one agrees with the view from which it was planned."""
    complete_margin: float = 0.05
    """A crop's margin, as a fraction of the detected region's longer side, when every structure is detected."""
    partial_margin: float = 0.16
    """The margin when most of the anatomy is detected."""
    sparse_margin: float = 1
    """The margin when little of the anatomy is detected."""
    domain_shift_coverage: float = 0.85
    """Lower coverage suggests a domain shift, and enables test-time batch norm and a final full-image view."""
    min_test_time_norm_coverage: float = 0.7
    """The coverage that views with test-time batch norm must reach before they may outweigh the others."""
    max_uncertain_boxes: int = 3
    """How many of two agreeing views' top boxes may have a score that is neither low nor high."""


DEFAULT_CONFIG = AdaptiveTTAConfig()


@dataclass(frozen=True)
class _CompletedView:
    view: View
    detections: Detections
    top_detections: Detections
    coverage: float


class AdaptiveTTAPolicy:
    """A `TTAPolicy` that runs one view per step, in four stages:

    1. A preview of the full image.
    2. While coverage is low, the full image at other scales.
    3. Crops that bring the anatomy to its size in training, until two views agree.
    4. If the preview suggested a domain shift, the full image at the base scale.
    """

    is_adaptive: ClassVar[bool] = True

    def __init__(self, image_hw: SizeHW, manifest: Manifest, config: AdaptiveTTAConfig = DEFAULT_CONFIG) -> None:
        self._image_hw = image_hw
        self._manifest = manifest
        self._config = config
        self._domain_shift_coverage = (
            config.domain_shift_coverage if manifest.architecture.supports_test_time_norm else 0
        )
        self._history: list[_CompletedView] = []
        self._remaining_search_scales = deque(enumerate(config.search_scales))
        self._remaining_crops = deque(config.crops)
        self._next_view: View | None = self._build_full_view(PREVIEW_SPEC)
        # If the next view is a crop, the view from which it was planned.
        self._crop_reference: _CompletedView | None = None
        self._is_final_view_planned = False

    def get_next_views(self) -> list[View]:
        return [] if self._next_view is None else [self._next_view]

    def update(self, detections: Sequence[Detections]) -> None:
        if self._next_view is None or len(detections) != 1:
            raise ValueError(f"expected detections for {len(self.get_next_views())} views, got {len(detections)}")
        top_detections = detections[0].keep_top_per_class(self._manifest.max_per_class)
        coverage = compute_coverage(top_detections, self._manifest)
        self._history.append(_CompletedView(self._next_view, detections[0], top_detections, coverage))
        if self._crop_reference and self._has_converged(self._crop_reference.top_detections, top_detections):
            self._remaining_crops.clear()
        self._next_view = self._plan_next_view()

    def get_result(self) -> ViewDetections:
        if self._next_view is not None:
            raise RuntimeError("get_result() was called before the TTA policy finished")
        source_coverage = self._get_best_coverage(test_time_norm=False)
        adapted_coverage = self._get_best_coverage(test_time_norm=True)
        # Test-time batch norm also raises the scores of false positives, but rarely up to the minimum coverage.
        is_gain_unreliable = (
            source_coverage + _SIGNIFICANT_COVERAGE_GAP < adapted_coverage < self._config.min_test_time_norm_coverage
        )
        kept = [step for step in self._history if not (is_gain_unreliable and step.view.test_time_norm)]
        return ViewDetections([step.view for step in kept], [step.detections for step in kept])

    @property
    def _max_coverage(self) -> float:
        return max(step.coverage for step in self._history)

    def _get_best_coverage(self, *, test_time_norm: bool) -> float:
        coverages = [step.coverage for step in self._history if step.view.test_time_norm == test_time_norm]
        return max(coverages, default=0.0)

    def _plan_next_view(self) -> View | None:
        """Take views from the earliest unfinished stage until one has not been run before."""
        completed_views = [step.view for step in self._history]
        while candidate := self._pop_search_view() or self._pop_crop_view() or self._pop_final_view():
            view = replace(candidate, test_time_norm=self._should_use_test_time_norm())
            if view not in completed_views:
                return view
        return None

    def _pop_search_view(self) -> View | None:
        if not self._remaining_search_scales:
            return None
        index, scale = self._remaining_search_scales.popleft()
        is_anatomy_located = self._max_coverage >= self._config.search_stop_coverage
        # The largest scale is expensive, so it runs only if some view has a trace of the anatomy.
        is_too_expensive = index == _LARGEST_SCALE_INDEX and self._max_coverage < _MIN_COVERAGE_FOR_LARGEST_SCALE
        if is_anatomy_located or is_too_expensive:
            self._remaining_search_scales.clear()
            return None
        return self._build_full_view(ViewSpec(scale, flip=index % 2 == 0))

    def _pop_crop_view(self) -> View | None:
        self._crop_reference = None
        if not self._remaining_crops:
            return None
        priorities = [step.coverage + _RECENCY_BONUS * index for index, step in enumerate(self._history)]
        reference = self._history[int(np.argmax(priorities))]
        if reference.coverage < _MIN_COVERAGE_FOR_CROP:
            self._remaining_crops.clear()
            return None
        self._crop_reference = reference

        scores = reference.top_detections.scores
        score_threshold = min(_DETECTED_SCORE, _RELATIVE_DETECTED_SCORE * scores.max())
        detected = reference.top_detections[scores > score_threshold]
        margin = self._select_crop_margin(reference.coverage, len(detected))
        return _build_crop_view(detected, margin, self._remaining_crops.popleft(), self._image_hw, self._manifest)

    def _pop_final_view(self) -> View | None:
        if self._is_final_view_planned:
            return None
        self._is_final_view_planned = True
        preview_coverage = self._history[0].coverage
        if preview_coverage < self._domain_shift_coverage and self._max_coverage >= _MAJORITY_COVERAGE:
            # The crops were planned from unreliable boxes. The full image is independent of them.
            return self._build_full_view(ViewSpec())
        return None

    def _build_full_view(self, spec: ViewSpec) -> View:
        return spec.to_view(self._image_hw, self._manifest.preprocessing)

    def _select_crop_margin(self, coverage: float, detected_count: int) -> float:
        """Widen the margin while structures are undetected, since they may lie outside the detected region."""
        if coverage < _MAJORITY_COVERAGE:
            return self._config.sparse_margin
        if detected_count < sum(self._manifest.max_per_class):
            return self._config.partial_margin
        return self._config.complete_margin

    def _should_use_test_time_norm(self) -> bool:
        """Follow the norm mode with significantly higher coverage, or else alternate between the two."""
        source_coverage = self._get_best_coverage(test_time_norm=False)
        if not any(step.view.test_time_norm for step in self._history):
            return source_coverage < self._domain_shift_coverage
        adapted_coverage = self._get_best_coverage(test_time_norm=True)
        if abs(adapted_coverage - source_coverage) > _SIGNIFICANT_COVERAGE_GAP:
            return adapted_coverage > source_coverage
        return not self._history[-1].view.test_time_norm

    def _has_converged(self, first: Detections, second: Detections) -> bool:
        """Return whether few scores are uncertain, and each view's detected boxes have a match in the other."""
        scores = np.concatenate([first.scores, second.scores])
        uncertain_count = np.count_nonzero((scores > _LOW_SCORE) & (scores < _HIGH_SCORE))
        if uncertain_count > self._config.max_uncertain_boxes:
            return False
        return _has_all_matches(first, second) and _has_all_matches(second, first)


def compute_coverage(top_detections: Detections, manifest: Manifest) -> float:
    """Return the coverage of a view, from at most `manifest.max_per_class` of its boxes for each class."""
    return float(top_detections.scores.sum() / _count_expected_structures(manifest))


def estimate_training_scale(detections: Detections, structures: Sequence[Structure]) -> float | None:
    """Return the view pixels per image pixel that bring these boxes to their median size in training.

    Returns None if none of their classes has a median size.
    """
    scales = []
    for label, size_wh in zip(detections.labels, detections.sizes_wh, strict=True):
        median_wh = structures[label].median_wh
        if median_wh:
            scales.append(math.sqrt(math.prod(median_wh) / size_wh.prod()))
    return float(np.median(scales)) if scales else None


def _has_all_matches(detections: Detections, candidates: Detections) -> bool:
    return bool(compute_match_mask(detections[detections.scores > _DETECTED_SCORE], candidates).all())


def _count_expected_structures(manifest: Manifest) -> float:
    expected_count = sum(
        structure.max_per_image * (1 if structure.presence is None else structure.presence)
        for structure in manifest.structures
    )
    return max(_MIN_EXPECTED_STRUCTURE_COUNT, expected_count)


def _build_crop_view(detected: Detections, margin: float, crop: CropSpec, image_hw: SizeHW, manifest: Manifest) -> View:
    """Build a view that encloses `detected` plus a margin, with the anatomy near its size in training."""
    image_wh = np.array(image_hw[::-1])
    min_xy = detected.xyxy[:, :2].min(axis=0)
    max_xy = detected.xyxy[:, 2:].max(axis=0)
    margin_px = margin * (max_xy - min_xy).max()
    min_xy = np.maximum(min_xy - margin_px, 0)
    max_xy = np.minimum(max_xy + margin_px, image_wh)
    region_wh = max_xy - min_xy

    base_scale = compute_base_scale(image_hw, manifest.preprocessing)
    training_scale = estimate_training_scale(detected, manifest.structures) or base_scale
    relative_scale = np.clip(training_scale / base_scale * crop.scale, *_CROP_SCALE_RANGE)
    quantized_scale = base_scale * _SCALE_STEP ** round(math.log(relative_scale, _SCALE_STEP))
    max_scale = base_scale * math.sqrt(_MAX_RELATIVE_CROP_AREA * image_wh.prod() / region_wh.prod())
    scale = min(quantized_scale, max_scale)

    # The detector pads its input to this step anyway, so fill the padding with image content.
    padded_wh = np.ceil(region_wh * scale / _SIZE_STEP_PX) * _SIZE_STEP_PX
    scaled_image_wh = np.maximum(image_wh * scale, 1).round()
    view_wh = np.minimum(padded_wh, scaled_image_wh)
    window_wh = np.clip(view_wh / scale, 1, image_wh).round()
    centered_origin_xy = (min_xy + max_xy - window_wh) / 2
    origin_xy = ((centered_origin_xy / _ORIGIN_STEP_PX).round() * _ORIGIN_STEP_PX).clip(0, image_wh - window_wh)

    x0, y0 = origin_xy.astype(int).tolist()
    x1, y1 = (origin_xy + window_wh).astype(int).tolist()
    view_width, view_height = view_wh.astype(int).tolist()
    view = View((x0, y0, x1, y1), (view_height, view_width), crop.flip)
    return _rotate_view(view, crop.quarter_turns) if manifest.is_freely_rotated else view


def _rotate_view(view: View, quarter_turns: int) -> View:
    """Rotate a view. For an odd count, it is first widened to a square, so that the turn cuts nothing off."""
    if quarter_turns % 2:
        x0, y0, x1, y1 = view.window_xyxy
        window_side_px = max(x1 - x0, y1 - y0)
        left = (x0 + x1 - window_side_px) // 2
        top = (y0 + y1 - window_side_px) // 2
        window_xyxy = (left, top, left + window_side_px, top + window_side_px)
        view = replace(view, window_xyxy=window_xyxy, size_hw=(max(view.size_hw),) * 2)
    return replace(view, degrees=90 * quarter_turns)
