"""Select a fusion method by name, and apply it to a pane or a frame."""

from collections.abc import Callable, Sequence
from functools import partial

from pipeline.core.detections import Detections
from pipeline.core.geometry import Window, get_window_size
from pipeline.core.settings import FusionName
from pipeline.inference.fusion.baselines import apply_nms, fuse_wbf
from pipeline.inference.fusion.t3a import PUBLISHED, fuse_t3a
from pipeline.inference.fusion.topology import rescore_by_topology
from pipeline.inference.views import View, ViewDetections
from pipeline.models.manifest import Manifest

type FusionFunction = Callable[[Sequence[Detections], Sequence[View]], Detections]
"""Takes each view's boxes in image pixels, and the views. Returns the fused boxes by descending score."""

_FUSION_METHODS: dict[FusionName, FusionFunction] = {
    "t3a": fuse_t3a,
    "t3a-paper": partial(fuse_t3a, settings=PUBLISHED),
    "nms": lambda per_view, _: apply_nms(Detections.concatenate(per_view)),
    "wbf": lambda per_view, _: fuse_wbf(per_view),
}


def get_fusion_function(name: FusionName) -> FusionFunction:
    """Return the method that `--fusion` names. It passes the boxes of a single view through unfused."""
    return partial(_fuse_multiple_views, _FUSION_METHODS[name])


def fuse_views(
    output: ViewDetections, method: FusionName | FusionFunction = "t3a", manifest: Manifest | None = None
) -> Detections:
    """Fuse the views of one image or pane. The boxes are in its upright pixels.

    Given the `manifest` of a freely rotated model, `t3a` then chooses among each class's candidates by topology.
    """
    fusion_function = get_fusion_function(method) if isinstance(method, str) else method
    fused = fusion_function(output.detections, output.views)
    if method == "t3a" and manifest is not None and manifest.is_freely_rotated and manifest.layout is not None:
        return rescore_by_topology(fused, manifest.layout, manifest.max_per_class)
    return fused


def fuse_frame(
    panes: Sequence[Window],
    pane_outputs: Sequence[ViewDetections],
    method: FusionName | FusionFunction = "t3a",
    manifest: Manifest | None = None,
) -> Detections:
    """Fuse each pane's views like `fuse_views`, and return the boxes of all panes in frame pixels."""
    return merge_panes(panes, pane_outputs, [fuse_views(output, method, manifest) for output in pane_outputs])


def merge_panes(
    panes: Sequence[Window], pane_outputs: Sequence[ViewDetections], pane_detections: Sequence[Detections]
) -> Detections:
    """Transform each pane's boxes from its upright pixels to pixels of the stored frame, and concatenate them."""
    frame_detections = [
        output.orientation.to_stored_boxes(detections, get_window_size(pane)).translate(*pane[:2])
        for pane, output, detections in zip(panes, pane_outputs, pane_detections, strict=True)
    ]
    return Detections.concatenate(frame_detections)


def _fuse_multiple_views(
    fusion_function: FusionFunction, per_view: Sequence[Detections], views: Sequence[View]
) -> Detections:
    if len(per_view) == 1:
        return per_view[0].filter_valid().sort_by_score()
    return fusion_function(per_view, views)
