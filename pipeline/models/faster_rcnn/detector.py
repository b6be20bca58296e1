"""The `Detector` implementation for torchvision's Faster R-CNN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from pipeline.core.detections import Detections
from pipeline.models.detector import Features, get_view_sizes, pad_and_stack
from pipeline.models.faster_rcnn.roi_heads import (
    ROI_OUTPUT_SIZE,
    compute_roi_losses,
    pool_roi_features,
    predict_detections,
)
from pipeline.models.faster_rcnn.rpn import RPN_STRIDES, RPNOutputs
from pipeline.models.layers.backbone import ResNetFPN, fold_batch_norm
from pipeline.models.layers.box_ops import IGNORE_LABEL, copy_detections_to_cpu, pad_targets, to_device
from pipeline.models.layers.quantization import quantize_to_int8
from pipeline.models.manifest import TorchvisionArchitecture
from pipeline.models.normalization import normalize_pixels

# Multiples of the architecture's `proposal_count`.
_INFERENCE_PRE_NMS_FACTOR = 3
_TRAINING_PRE_NMS_FACTOR = 4
_TRAINING_POST_NMS_FACTOR = 2


class TorchvisionDetector:
    """Holds its weights in torchvision's `FasterRCNN`, and runs them with the batched code in `rpn` and `roi_heads`.

    `Detector` documents the methods.
    """

    def __init__(self, architecture: TorchvisionArchitecture, class_count: int) -> None:
        self.roi_feature_channels = architecture.pyramid_channels
        self._proposal_count = architecture.proposal_count
        anchor_ratios = (architecture.anchor_ratios,) * len(RPN_STRIDES)
        self.network = FasterRCNN(
            ResNetFPN(architecture.backbone, architecture.pyramid_channels),
            rpn_anchor_generator=AnchorGenerator(architecture.anchor_sizes, anchor_ratios),
            box_head=TwoMLPHead(architecture.pyramid_channels * ROI_OUTPUT_SIZE**2, architecture.head_width),
            box_predictor=FastRCNNPredictor(architecture.head_width, class_count + 1),
        )
        self.network.backbone.to(memory_format=torch.channels_last)

    def load_backbone(self, weights: dict[str, Tensor]) -> None:
        self.network.backbone.load_pretrained(weights)

    def get_early_layers(self) -> list[nn.Module]:
        resnet = self.network.backbone.resnet
        return [resnet.conv1, resnet.bn1, resnet.layer1, resnet.layer2]

    def encode(self, views: Sequence[Tensor], *, test_time_norm: bool = False) -> Features:
        backbone = self.network.backbone
        input_dtype = next(backbone.parameters()).dtype
        batch = normalize_pixels(pad_and_stack(views))
        batch = batch.to(input_dtype, memory_format=torch.channels_last)
        outputs = backbone(batch, test_time_norm=test_time_norm)
        # The heads run in float32, because bfloat16 cannot represent coordinates to one pixel.
        feature_maps = {name: feature_map.float() for name, feature_map in outputs.items()}
        return Features(feature_maps, batch, get_view_sizes(views))

    def detect(self, features: Features) -> list[Detections]:
        return copy_detections_to_cpu(self.detect_padded(features))

    def detect_padded(self, features: Features) -> Tensor:
        """Return the (B, N, 6) tensor of `predict_detections`, without synchronizing with the device."""
        sizes_hw = to_device(features.sizes_hw, features.batch)
        rpn_outputs = RPNOutputs.from_features(self.network.rpn, features.feature_maps)
        proposals = rpn_outputs.select_proposals(
            sizes_hw,
            pre_nms_count=_INFERENCE_PRE_NMS_FACTOR * self._proposal_count,
            post_nms_count=self._proposal_count,
        )
        return predict_detections(self.network.roi_heads, features.feature_maps, proposals, sizes_hw)

    def compute_losses(
        self, features: Features, targets: Sequence[Detections], crowd_boxes: Sequence[Detections] = ()
    ) -> dict[str, Tensor]:
        sizes_hw = to_device(features.sizes_hw, features.batch)
        rpn_outputs = RPNOutputs.from_features(self.network.rpn, features.feature_maps)
        proposals = rpn_outputs.select_proposals(
            sizes_hw,
            pre_nms_count=_TRAINING_PRE_NMS_FACTOR * self._proposal_count,
            post_nms_count=_TRAINING_POST_NMS_FACTOR * self._proposal_count,
        )
        target_boxes, target_labels = pad_targets(targets, features.batch)
        padded_crowds = pad_targets(crowd_boxes, features.batch)[0] if any(map(len, crowd_boxes)) else None
        # Both stages draw random numbers, so seeded runs depend on the order of these two calls.
        roi_losses = compute_roi_losses(
            self.network.roi_heads,
            features.feature_maps,
            proposals,
            target_boxes,
            target_labels,
            sizes_hw,
            padded_crowds,
        )
        rpn_losses = rpn_outputs.compute_losses(target_boxes, padded_crowds)
        return rpn_losses | roi_losses

    def extract_roi_features(self, features: Features, rois: Sequence[Detections]) -> Tensor:
        boxes, labels = pad_targets(rois, features.batch)
        roi_features = pool_roi_features(features.feature_maps, boxes).mean(dim=(2, 3))
        return roi_features[labels.flatten() != IGNORE_LABEL]

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        network = self.network
        network.eval().requires_grad_(False)
        fold_batch_norm(network.backbone)
        network.backbone.to(memory_format=torch.channels_last)
        if dtype == torch.int8:
            network.backbone = quantize_to_int8(network.backbone)
            network.rpn.head.conv = quantize_to_int8(network.rpn.head.conv)
        else:
            network.backbone.to(dtype)
