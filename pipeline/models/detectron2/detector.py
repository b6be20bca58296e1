"""The `Detector` implementation for detectron2's Faster R-CNN."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN, build_backbone, build_roi_heads
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from pipeline.core.detections import Detections
from pipeline.core.errors import ConfigError
from pipeline.core.geometry import SizeHW
from pipeline.models.detector import Features, get_view_sizes
from pipeline.models.detectron2.crowds import CROWD_CLASS, CrowdAwareRPN, remove_crowd_proposals, select_objects
from pipeline.models.detectron2.optimization import (
    InferenceRPN,
    convert_to_single_channel,
    fold_norm_layers,
    reduce_head_precision,
    reduce_precision,
    replace_roi_align,
)
from pipeline.models.detectron2.vgg import VGG16, convert_vgg_key
from pipeline.models.layers.box_ops import to_device
from pipeline.models.layers.state_dict import load_required_weights
from pipeline.models.manifest import Detectron2Architecture

# detectron2's name for each loss. Cascade R-CNN appends a suffix for each stage.
_LOSS_PREFIXES = {
    "objectness": "loss_rpn_cls",
    "proposal_box": "loss_rpn_loc",
    "class": "loss_cls",
    "box": "loss_box_reg",
}
# Applied in this order, these convert a torchvision ResNet's state dict keys to detectron2's.
_RESNET_KEY_SUBSTITUTIONS = (
    (r"^(conv1|bn1)", r"stem.\1"),
    (r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}"),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
)
# The first three stages of both the ResNet and the VGG end at stride 8.
_EARLY_STAGE_COUNT = 3
# detectron2's default of 1,000 suits crowded photographs. An ultrasound frame has about ten structures.
_REDUCED_PRECISION_MAX_PROPOSALS = 200


class Detectron2Detector:
    """Wraps a detectron2 `GeneralizedRCNN`. `Detector` documents the methods.

    Raises:
        ConfigError: If detectron2 rejects the architecture's config.
    """

    def __init__(self, architecture: Detectron2Architecture, class_count: int) -> None:
        try:
            config = _build_config(architecture, class_count)
            self.network = _build_network(config)
        except (AssertionError, KeyError, ValueError) as error:
            single_line_cause = " ".join(str(error).split())
            raise ConfigError(f"detectron2 cannot build this model: {single_line_cause}") from error
        self._roi_feature_names = list(config.MODEL.ROI_HEADS.IN_FEATURES)
        self.roi_feature_channels = self.network.backbone.output_shape()[self._roi_feature_names[0]].channels
        self.network.backbone.to(memory_format=torch.channels_last)
        replace_roi_align(self.network)
        # `optimize_for_inference` wraps this reference rather than `network.backbone`, whose padding attributes
        # `preprocess_image` reads.
        self._feature_extractor: nn.Module = self.network.backbone

    @property
    def _bottom_up(self) -> nn.Module:
        """The backbone without its FPN, if it has one."""
        return getattr(self.network.backbone, "bottom_up", self.network.backbone)

    def load_backbone(self, weights: dict[str, Tensor]) -> None:
        convert_key = convert_vgg_key if isinstance(self._bottom_up, VGG16) else _convert_resnet_key
        load_required_weights(self._bottom_up, {convert_key(key): tensor for key, tensor in weights.items()})

    def get_early_layers(self) -> list[nn.Module]:
        return list(self._bottom_up.children())[:_EARLY_STAGE_COUNT]

    def encode(self, views: Sequence[Tensor], *, test_time_norm: bool = False) -> Features:
        # The single gray channel broadcasts against the three-channel pixel mean, in either RGB or BGR order.
        images = self.network.preprocess_image([{"image": view[None]} for view in views])
        batch = images.tensor.contiguous(memory_format=torch.channels_last)
        feature_maps = {name: feature_map.float() for name, feature_map in self._feature_extractor(batch).items()}
        return Features(feature_maps, batch, get_view_sizes(views))

    def detect(self, features: Features) -> list[Detections]:
        images = ImageList(features.batch, features.sizes_hw)
        proposals, _ = self.network.proposal_generator(images, features.feature_maps)
        predictions, _ = self.network.roi_heads(images, features.feature_maps, proposals)
        return [_convert_to_detections(instances) for instances in predictions]

    def compute_losses(
        self, features: Features, targets: Sequence[Detections], crowd_boxes: Sequence[Detections] = ()
    ) -> dict[str, Tensor]:
        images = ImageList(features.batch, features.sizes_hw)
        crowd_boxes = crowd_boxes or [Detections.empty()] * len(targets)
        gt_instances = [
            _convert_to_instances(target, crowds, size_hw, features.batch)
            for target, crowds, size_hw in zip(targets, crowd_boxes, features.sizes_hw, strict=True)
        ]
        objects = [select_objects(instances) for instances in gt_instances]
        try:
            with EventStorage():
                proposals, rpn_losses = self.network.proposal_generator(images, features.feature_maps, gt_instances)
                proposals = list(map(remove_crowd_proposals, proposals, gt_instances))
                _, roi_losses = self.network.roi_heads(images, features.feature_maps, proposals, objects)
        except FloatingPointError:
            # The trainer handles a step whose loss is not finite.
            nan_loss = torch.tensor(torch.nan, device=features.batch.device, requires_grad=True)
            return dict.fromkeys(_LOSS_PREFIXES, nan_loss)

        losses = {}
        for name, prefix in _LOSS_PREFIXES.items():
            stage_losses = [loss for key, loss in (rpn_losses | roi_losses).items() if key.startswith(prefix)]
            losses[name] = torch.stack(stage_losses).sum()
        return losses

    def extract_roi_features(self, features: Features, rois: Sequence[Detections]) -> Tensor:
        roi_heads = self.network.roi_heads
        # `StandardROIHeads` and `Res5ROIHeads` name their poolers differently.
        pooler = roi_heads.box_pooler if hasattr(roi_heads, "box_pooler") else roi_heads.pooler
        feature_maps = [features.feature_maps[name] for name in self._roi_feature_names]
        boxes = [Boxes(to_device(view_rois.xyxy, features.batch)) for view_rois in rois]
        return pooler(feature_maps, boxes).mean(dim=(2, 3))

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        network = self.network
        network.eval().requires_grad_(False)
        fold_norm_layers(network)
        if dtype == torch.float32:
            # float32 reproduces detectron2's own results, so it uses none of the approximations.
            network.proposal_generator = InferenceRPN(network.proposal_generator)
        else:
            network.proposal_generator = InferenceRPN(network.proposal_generator, _REDUCED_PRECISION_MAX_PROPOSALS)
            convert_to_single_channel(network, self._bottom_up)
            self._feature_extractor = reduce_precision(network.backbone, dtype)
            reduce_head_precision(network, dtype)
        network.to(memory_format=torch.channels_last)


def _build_config(architecture: Detectron2Architecture, class_count: int) -> CfgNode:
    config = get_cfg()
    for key, value in architecture.config.items():
        config.merge_from_list([key, value])
    config.MODEL.ROI_HEADS.NUM_CLASSES = class_count
    return config


def _build_network(config: CfgNode) -> GeneralizedRCNN:
    generator_name = config.MODEL.PROPOSAL_GENERATOR.NAME
    if generator_name != "RPN":
        raise ValueError(f"MODEL.PROPOSAL_GENERATOR.NAME is {generator_name}; only RPN is supported")
    backbone = VGG16() if config.MODEL.BACKBONE.NAME == "build_vgg_backbone" else build_backbone(config)
    return GeneralizedRCNN(
        backbone=backbone,
        proposal_generator=CrowdAwareRPN(config, backbone.output_shape()),
        roi_heads=build_roi_heads(config, backbone.output_shape()),
        pixel_mean=config.MODEL.PIXEL_MEAN,
        pixel_std=config.MODEL.PIXEL_STD,
    )


def _convert_resnet_key(key: str) -> str:
    for pattern, replacement in _RESNET_KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key


def _convert_to_detections(instances: Instances) -> Detections:
    return Detections.from_arrays(
        instances.pred_boxes.tensor.numpy(force=True),
        instances.scores.numpy(force=True),
        instances.pred_classes.numpy(force=True),
    )


def _convert_to_instances(target: Detections, crowds: Detections, size_hw: SizeHW, batch: Tensor) -> Instances:
    """Convert ground truth to `Instances` on the device of `batch`, dropping occluded structures (score 0)."""
    visible = target[target.scores > 0]
    labels = np.concatenate([visible.labels, np.full(len(crowds), CROWD_CLASS)])
    return Instances(
        size_hw,
        gt_boxes=Boxes(to_device(np.concatenate([visible.xyxy, crowds.xyxy]), batch)),
        gt_classes=torch.tensor(labels, device=batch.device),
    )
