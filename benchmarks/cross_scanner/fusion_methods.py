"""TTA and fusion methods that leave the weights unchanged, including the ablations of the T³A paper."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.cross_scanner.results import DEFAULT_VIEWS, NMS_BASELINE, SINGLE_VIEW, WBF_BASELINE
from pipeline.core.detections import Detections
from pipeline.core.geometry import SizeHW
from pipeline.core.settings import FusionName
from pipeline.inference.fusion.heatmap import ClassHeatmaps
from pipeline.inference.fusion.methods import FusionFunction, get_fusion_function
from pipeline.inference.fusion.t3a import PUBLISHED, fuse_t3a
from pipeline.inference.tta import FixedTTAPolicy, TTAPolicy, create_tta_policy
from pipeline.inference.views import FIXED_VIEW_SETS, View, ViewSpec
from pipeline.models.manifest import Manifest

# Each ablation uses the paper's eight scales, once plain and once with this augmentation.
_AUGMENTATION_ABLATIONS = {
    "flips": ViewSpec(flip=True),
    "rotations": ViewSpec(degrees=5),
    "noise": ViewSpec(noise=5),
    "crops": ViewSpec(crop_ltrb=(0.08, 0.08, 0.02, 0.02)),
}
_PARAMETER_SWEEPS: dict[str, tuple[Any, ...]] = {
    "alpha": (0.1, 0.4),
    "tau": (0.01, 0.5),
    "eta": (0.02, 0.3),
    "score": ("vote", "best", "mean"),
}
# In the `paper` view set, each plain scale is followed by its augmented view.
_PLAIN_VIEWS = slice(None, None, 2)

TTA_METHODS = ["single", "fast", "paper", *_AUGMENTATION_ABLATIONS]


def create_policy(tta_method: str, image_hw: SizeHW, manifest: Manifest) -> TTAPolicy:
    """Create the policy for one of `TTA_METHODS`."""
    if tta_method not in _AUGMENTATION_ABLATIONS:
        return create_tta_policy(tta_method, image_hw, manifest)
    specs = []
    for plain_spec in FIXED_VIEW_SETS["paper"][_PLAIN_VIEWS]:
        specs += [plain_spec, replace(_AUGMENTATION_ABLATIONS[tta_method], scale=plain_spec.scale)]
    return FixedTTAPolicy([spec.to_view(image_hw, manifest.preprocessing) for spec in specs])


def get_fusion_functions(tta_method: str) -> dict[str, FusionFunction]:
    """Return the fusion functions to evaluate on the views of one of `TTA_METHODS`, by table row."""
    if tta_method == "single":
        return {SINGLE_VIEW: get_fusion_function("t3a")}
    if tta_method == "fast":
        return {DEFAULT_VIEWS: get_fusion_function("t3a")}
    if tta_method in _AUGMENTATION_ABLATIONS:
        return {f"ablation: 8 scales and {tta_method}": get_fusion_function("t3a-paper")}

    functions: dict[str, FusionFunction] = {
        NMS_BASELINE: get_fusion_function("nms"),
        WBF_BASELINE: get_fusion_function("wbf"),
        "16 views, T³A as published": get_fusion_function("t3a-paper"),
        "16 views, sonofleet's T³A": get_fusion_function("t3a"),
        "ablation: 8 scales only": _fuse_plain_views,
        "ablation: heatmap, then NMS": partial(_fuse_heatmap_contributors, "nms"),
        "ablation: heatmap, then WBF": partial(_fuse_heatmap_contributors, "wbf"),
    }
    for parameter, values in _PARAMETER_SWEEPS.items():
        for value in values:
            settings = replace(PUBLISHED, **{parameter: value})
            functions[f"ablation: {parameter} {value}"] = partial(fuse_t3a, settings=settings)
    return functions


def _fuse_plain_views(per_view: Sequence[Detections], views: Sequence[View]) -> Detections:
    return fuse_t3a(per_view[_PLAIN_VIEWS], views[_PLAIN_VIEWS], PUBLISHED)


def _fuse_heatmap_contributors(method: FusionName, per_view: Sequence[Detections], views: Sequence[View]) -> Detections:
    """Keep the boxes that contribute to a heatmap peak (equations 3 and 4 of the paper), then fuse with `method`."""
    pooled = Detections.concatenate(per_view)
    keep_mask = np.zeros(len(pooled), bool)
    if len(pooled):
        class_order = np.argsort(pooled.labels, kind="stable")
        heatmaps = ClassHeatmaps(pooled[class_order], PUBLISHED.alpha)
        peaks = heatmaps.find_peaks()
        is_strong_peak = peaks.weights.sum(axis=1, keepdims=True) > PUBLISHED.tau
        is_contributor = is_strong_peak & (peaks.weights > PUBLISHED.eta)
        keep_mask[class_order[heatmaps.member_indices[peaks.heatmap_indices][is_contributor]]] = True

    view_offsets = np.cumsum([len(detections) for detections in per_view])[:-1]
    view_masks = np.split(keep_mask, view_offsets)
    contributors = [detections[mask] for detections, mask in zip(per_view, view_masks, strict=True)]
    return get_fusion_function(method)(contributors, views)
