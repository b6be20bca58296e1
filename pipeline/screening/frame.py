"""Reduce the TTA output of a frame's panes to the frame's boxes and verdict. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.core.detections import Detections
from pipeline.core.geometry import Window, get_window_size
from pipeline.core.orientation import Orientation
from pipeline.core.records import FrameInfo, FrameResult
from pipeline.core.settings import FusionName
from pipeline.inference.fusion.methods import fuse_views, merge_panes
from pipeline.inference.views import View, ViewDetections, compute_base_scale
from pipeline.models.manifest import Manifest
from pipeline.screening.assessment import assess_plane
from pipeline.screening.features import extract_quality_features
from pipeline.screening.protocol import PlaneProtocol

_HEATMAP_SCORE_THRESHOLD = 0.1
_MAX_HEATMAP_BOXES = 60


@dataclass(frozen=True)
class FrameAssessor:
    """Fuses and assesses frames for one model and one protocol."""

    manifest: Manifest
    protocol: PlaneProtocol

    def assess_frame(
        self, frame: FrameInfo, pane_outputs: Sequence[ViewDetections], fusion: FusionName = "t3a"
    ) -> FrameResult:
        """Fuse each pane's views, and assess each pane.

        Args:
            frame: The frame's metadata.
            pane_outputs: One per pane of `frame.panes`, with boxes in pixels of the upright pane.
            fusion: The fusion method.

        Returns:
            The boxes of all panes in frame pixels, and the assessment of the best pane.
        """
        pane_detections = []
        assessments = []
        view_descriptions = []
        for pane, output in zip(frame.panes, pane_outputs, strict=True):
            fused = fuse_views(output, fusion, self.manifest)
            features = extract_quality_features(fused, output.detections, self.manifest)
            pane_detections.append(fused)
            assessments.append(assess_plane(features, self.protocol, self.manifest))
            view_descriptions += [self._describe_view(view, pane) for view in output.views]

        heatmap_boxes = [_sample_heatmap_boxes(output) for output in pane_outputs]
        return FrameResult(
            frame=frame,
            detections=merge_panes(frame.panes, pane_outputs, pane_detections),
            assessment=max(assessments, key=lambda assessment: assessment.sort_key),
            view_descriptions=tuple(view_descriptions),
            heatmap_boxes=merge_panes(frame.panes, pane_outputs, heatmap_boxes),
        )

    def _describe_view(self, view: View, pane: Window) -> str:
        """Format a value of the stored `views` column, such as "1.09 crop flip"."""
        window_hw = get_window_size(view.window_xyxy)
        pane_hw = view.orientation.get_upright_size(get_window_size(pane))
        relative_scale = view.size_hw[0] / window_hw[0] / compute_base_scale(pane_hw, self.manifest.preprocessing)
        transforms = {
            "crop": window_hw != pane_hw,
            "flip": view.flip,
            "turn": view.degrees,
            "noise": view.noise,
            "renormalised": view.test_time_norm,
            view.orientation.label: view.orientation is not Orientation.UPRIGHT,
        }
        applied_names = [name for name, is_applied in transforms.items() if is_applied]
        return " ".join([f"{relative_scale:.2f}", *applied_names])


def _sample_heatmap_boxes(output: ViewDetections) -> Detections:
    """Subsample the views' boxes evenly, and reweight them so that they render about the same heatmap."""
    pooled = Detections.concatenate(output.detections)
    pooled = pooled[pooled.scores > _HEATMAP_SCORE_THRESHOLD]
    stride = 1 + len(pooled) // _MAX_HEATMAP_BOXES
    sample = pooled[::stride]
    weight = len(pooled) / max(1, len(sample)) / len(output.views)
    return replace(sample, scores=sample.scores * weight)
