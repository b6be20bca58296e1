"""Divide the views of a batch of frames among detectors, and merge what they return."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.core.geometry import Window, get_window_size
from pipeline.core.orientation import OrientationCandidate
from pipeline.core.records import FrameInfo
from pipeline.inference.tta import FixedTTAPolicy, TTAPolicy, create_tta_policy
from pipeline.inference.views import View, ViewDetections, group_views_by_shape
from pipeline.models.manifest import Manifest


@dataclass(frozen=True)
class Shard:
    """One detector's part of one pane.

    Attributes:
        batch_index: Position of the frame in its batch.
        pane: The pane's window in the frame.
        views: This shard's views, by index in their view set. None for an adaptive policy, which cannot be divided,
            because each of its views depends on the previous ones.
        pixel_count: Estimated cost, for load balancing.
        orientation_candidates: The orientations to try besides upright. Trying any makes a policy adaptive.
    """

    batch_index: int
    pane: Window
    views: dict[int, View] | None
    pixel_count: int
    orientation_candidates: tuple[OrientationCandidate, ...] = ()

    def create_policy(self, view_set: str, manifest: Manifest) -> TTAPolicy:
        """Create the TTA policy that runs this shard."""
        if self.views is None:
            return create_tta_policy(view_set, get_window_size(self.pane), manifest, self.orientation_candidates)
        return FixedTTAPolicy(list(self.views.values()))


def plan_shards(
    frames: Sequence[FrameInfo], view_set: str, manifest: Manifest, backlogs: Sequence[int]
) -> list[list[Shard]]:
    """Assign every view of every pane to exactly one detector.

    Fixed views are spread over all detectors. Adaptive policies all go to the detector with the smallest backlog, so
    that it can batch their views. The fixed views of a pane that may be turned stay on one detector, which first
    chooses its orientation.

    Args:
        frames: The batch.
        view_set: Name of the TTA policy.
        manifest: That of the detectors' model.
        backlogs: For each detector, the pixels that it has yet to process.

    Returns:
        For each detector, its shards.
    """
    shards: list[list[Shard]] = [[] for _ in backlogs]
    loads = list(backlogs)
    adaptive_detector_index = loads.index(min(loads))
    for batch_index, frame in enumerate(frames):
        for pane in frame.panes:
            policy = create_tta_policy(view_set, get_window_size(pane), manifest)
            views = policy.get_next_views()
            candidates = frame.orientation_candidates.get(pane, ())
            if policy.is_adaptive or candidates:
                detector_index = adaptive_detector_index if policy.is_adaptive else loads.index(min(loads))
                shard = Shard(batch_index, pane, None, _count_pixels(views), candidates)
                shards[detector_index].append(shard)
                loads[detector_index] += shard.pixel_count
                continue
            for detector_index, view_indices in enumerate(assign_views(views, loads)):
                if view_indices:
                    shard_views = {index: views[index] for index in view_indices}
                    pixel_count = _count_pixels(shard_views.values())
                    shards[detector_index].append(Shard(batch_index, pane, shard_views, pixel_count))
                    loads[detector_index] += pixel_count
    return shards


def assign_views(views: Sequence[View], backlogs: Sequence[int]) -> list[list[int]]:
    """Return each detector's view indices, giving the largest remaining group to the least loaded detector.

    Views that share a forward pass are never separated, so boxes do not depend on the number of detectors.
    """

    def count_group_pixels(group: list[int]) -> int:
        return _count_pixels(views[index] for index in group)

    assignments: list[list[int]] = [[] for _ in backlogs]
    loads = list(backlogs)
    for group in sorted(group_views_by_shape(views), key=count_group_pixels, reverse=True):
        detector_index = loads.index(min(loads))
        assignments[detector_index] += group
        loads[detector_index] += count_group_pixels(group)
    return assignments


def merge_shards(pane_shards: Iterable[tuple[Shard, ViewDetections]]) -> ViewDetections:
    """Join the outputs of one pane's shards in the order of their view set, however they were divided."""
    outputs_by_index = {}
    for shard, output in pane_shards:
        view_indices = range(len(output.views)) if shard.views is None else shard.views
        for index, view, detections in zip(view_indices, output.views, output.detections, strict=True):
            outputs_by_index[index] = (view, detections)
    ordered = [outputs_by_index[index] for index in sorted(outputs_by_index)]
    return ViewDetections([view for view, _ in ordered], [detections for _, detections in ordered])


def _count_pixels(views: Iterable[View]) -> int:
    return sum(math.prod(view.size_hw) for view in views)
