"""TTA policies, which choose the views of one image.

A policy never calls the detector. Its caller steps it, and can therefore batch the views of many images:

    while views := policy.get_next_views():
        policy.update(run_detector(image, views))
    output = policy.get_result()
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Protocol

from pipeline.core.detections import Detections
from pipeline.core.geometry import SizeHW
from pipeline.core.orientation import Orientation, OrientationCandidate
from pipeline.inference.adaptive_tta import AdaptiveTTAPolicy, compute_coverage
from pipeline.inference.views import FIXED_VIEW_SETS, PREVIEW_SPEC, View, ViewDetections, build_views
from pipeline.models.manifest import Manifest

ADAPTIVE_VIEW_SET = "fast"
PREVIEW_VIEW_SET = "preview"

# The log odds that a preview's full coverage adds to its orientation.
_COVERAGE_LOG_ODDS = 30
# Few scans are turned, so the stored orientation starts with this lead.
_UPRIGHT_PRIOR = OrientationCandidate(Orientation.UPRIGHT, log_odds=5)
# Noise and streaks mislead the texture estimate. A candidate must reach this coverage or exceed the stored image's.
_MIN_CANDIDATE_COVERAGE = 0.5


class TTAPolicy(Protocol):
    """The state of TTA on one image. Implementations are picklable."""

    is_adaptive: ClassVar[bool]
    """Whether later views depend on earlier detections. If not, the first step returns every view."""

    def get_next_views(self) -> list[View]:
        """Return the views to run next, or an empty list when finished. Has no side effect."""

    def update(self, detections: Sequence[Detections]) -> None:
        """Record the boxes, in image pixels, of each view from `get_next_views`, and advance one step."""

    def get_result(self) -> ViewDetections:
        """Return the views to fuse and their boxes. Call it once the policy has finished."""


class FixedTTAPolicy:
    """A `TTAPolicy` that runs a predetermined list of views in one step."""

    is_adaptive: ClassVar[bool] = False

    def __init__(self, views: Sequence[View]) -> None:
        self._views = list(views)
        self._detections: list[Detections] = []

    def get_next_views(self) -> list[View]:
        return self._views[len(self._detections) :]

    def update(self, detections: Sequence[Detections]) -> None:
        pending_count = len(self.get_next_views())
        if len(detections) != pending_count:
            raise ValueError(f"expected detections for {pending_count} views, got {len(detections)}")
        self._detections += detections

    def get_result(self) -> ViewDetections:
        if self.get_next_views():
            raise RuntimeError("get_result() was called before the TTA policy finished")
        return ViewDetections(self._views, self._detections)


class OrientationSearchPolicy:
    """A `TTAPolicy` for an image that may be rotated or inverted.

    The first step previews the image as stored and in each candidate orientation. The view set then runs in the most
    probable one, exactly as it would on the upright image.
    """

    is_adaptive: ClassVar[bool] = True

    def __init__(
        self, view_set: str, stored_hw: SizeHW, manifest: Manifest, candidates: Sequence[OrientationCandidate]
    ) -> None:
        self._view_set = view_set
        self._stored_hw = stored_hw
        self._manifest = manifest
        self._candidates = (_UPRIGHT_PRIOR, *candidates)
        self._orientation = Orientation.UPRIGHT
        self._upright_policy: TTAPolicy | None = None

    def get_next_views(self) -> list[View]:
        if self._upright_policy is None:
            return [self._build_preview(candidate.orientation) for candidate in self._candidates]
        return self._set_orientation(self._upright_policy.get_next_views())

    def update(self, detections: Sequence[Detections]) -> None:
        if self._upright_policy is not None:
            self._upright_policy.update(detections)
            return
        best_index = self._select_candidate(detections)
        self._orientation = self._candidates[best_index].orientation
        upright_hw = self._orientation.get_upright_size(self._stored_hw)
        self._upright_policy = create_tta_policy(self._view_set, upright_hw, self._manifest)
        if self.get_next_views() == [self._build_preview(self._orientation)]:
            self._upright_policy.update([detections[best_index]])

    def get_result(self) -> ViewDetections:
        if self._upright_policy is None:
            raise RuntimeError("get_result() was called before the TTA policy finished")
        output = self._upright_policy.get_result()
        return ViewDetections(self._set_orientation(output.views), output.detections)

    def _build_preview(self, orientation: Orientation) -> View:
        view = PREVIEW_SPEC.to_view(orientation.get_upright_size(self._stored_hw), self._manifest.preprocessing)
        return replace(view, orientation=orientation)

    def _set_orientation(self, views: Sequence[View]) -> list[View]:
        return [replace(view, orientation=self._orientation) for view in views]

    def _select_candidate(self, previews: Sequence[Detections]) -> int:
        """Return the index of the most probable candidate. Index 0 is the stored orientation."""
        max_per_class = self._manifest.max_per_class
        coverages = [compute_coverage(boxes.keep_top_per_class(max_per_class), self._manifest) for boxes in previews]
        log_odds_by_index = {}
        for index, (candidate, coverage) in enumerate(zip(self._candidates, coverages, strict=True)):
            if index == 0 or coverage > min(coverages[0], _MIN_CANDIDATE_COVERAGE):
                log_odds_by_index[index] = candidate.log_odds + _COVERAGE_LOG_ODDS * coverage
        return max(log_odds_by_index, key=log_odds_by_index.__getitem__)


def create_tta_policy(
    view_set: str, image_hw: SizeHW, manifest: Manifest, orientation_candidates: Sequence[OrientationCandidate] = ()
) -> TTAPolicy:
    """Create the policy for one image.

    Args:
        view_set: A value of `--views`, or `PREVIEW_VIEW_SET`.
        image_hw: The size of the image as stored.
        manifest: That of the detector.
        orientation_candidates: The orientations to try besides upright.
    """
    if orientation_candidates:
        return OrientationSearchPolicy(view_set, image_hw, manifest, orientation_candidates)
    if view_set == ADAPTIVE_VIEW_SET:
        return AdaptiveTTAPolicy(image_hw, manifest)
    return FixedTTAPolicy(build_views(view_set, image_hw, manifest.preprocessing))


def count_parallel_views(view_set: str) -> int:
    """Return how many views of one image can run concurrently."""
    return 1 if view_set == ADAPTIVE_VIEW_SET else len(FIXED_VIEW_SETS[view_set])
