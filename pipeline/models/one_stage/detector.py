"""The `Detector` implementation for the one-stage network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.core.detections import Detections
from pipeline.models.detector import Features, get_view_sizes, pad_and_stack
from pipeline.models.layers.backbone import fold_batch_norm
from pipeline.models.layers.box_ops import IGNORE_LABEL, copy_detections_to_cpu, pad_targets, to_device
from pipeline.models.layers.roi_align import multilevel_roi_align
from pipeline.models.manifest import OneStageArchitecture, Structure
from pipeline.models.normalization import normalize_pixels
from pipeline.models.one_stage.decoding import decode_detections
from pipeline.models.one_stage.losses import compute_dense_losses
from pipeline.models.one_stage.network import STRIDE_PX, OneStageNetwork

_LEVEL_NAME = str(STRIDE_PX)
_ROI_OUTPUT_SIZE = 3


class OneStageDetector:
    """Runs a `OneStageNetwork`. `Detector` documents the methods."""

    def __init__(self, architecture: OneStageArchitecture, structures: Sequence[Structure]) -> None:
        self.roi_feature_channels = architecture.pyramid_channels
        self._max_instance_count = max(structure.max_per_image for structure in structures)
        self.network = OneStageNetwork(architecture.pyramid_channels, structures)
        self.network.to(memory_format=torch.channels_last)

    def load_backbone(self, weights: dict[str, Tensor]) -> None:
        self.network.backbone.load_pretrained(weights)

    def get_early_layers(self) -> list[nn.Module]:
        return self.network.backbone.get_early_layers()

    def encode(self, views: Sequence[Tensor], *, test_time_norm: bool = False) -> Features:
        input_dtype = self.network.backbone.conv_stem.weight.dtype
        batch = normalize_pixels(pad_and_stack(views)).to(input_dtype, memory_format=torch.channels_last)
        return Features({_LEVEL_NAME: self.network(batch, test_time_norm).float()}, batch, get_view_sizes(views))

    def detect(self, features: Features) -> list[Detections]:
        predictions = self.network.predict(features.feature_maps[_LEVEL_NAME])
        sizes_hw = to_device(features.sizes_hw, features.batch)
        return copy_detections_to_cpu(decode_detections(predictions, sizes_hw, self._max_instance_count))

    def compute_losses(
        self, features: Features, targets: Sequence[Detections], crowd_boxes: Sequence[Detections] = ()
    ) -> dict[str, Tensor]:
        return compute_dense_losses(self.network.predict(features.feature_maps[_LEVEL_NAME]), targets, crowd_boxes)

    def extract_roi_features(self, features: Features, rois: Sequence[Detections]) -> Tensor:
        boxes, labels = pad_targets(rois, features.batch)
        feature_maps = {STRIDE_PX: features.feature_maps[_LEVEL_NAME]}
        pooled = multilevel_roi_align(feature_maps, boxes, torch.zeros_like(labels), _ROI_OUTPUT_SIZE)
        return pooled.mean(dim=(2, 3))[labels.flatten() != IGNORE_LABEL]

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        self.network.eval().requires_grad_(False)
        fold_batch_norm(self.network)
        # Depthwise convolutions are inaccurate in int8.
        float_dtype = torch.float32 if dtype == torch.int8 else dtype
        for part in self.network.list_convolutional_parts():
            part.to(float_dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
