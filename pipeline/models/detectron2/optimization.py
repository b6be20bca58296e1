"""Faster replacements for parts of a detectron2 network, which use the same weights."""

from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from pipeline.models.layers.backbone import fold_batch_norm
from pipeline.models.layers.box_ops import gather_rows
from pipeline.models.layers.quantization import quantize_to_int8
from pipeline.models.layers.roi_align import roi_align

# The layers after these compute coordinates and scores, which need float32.
_REDUCED_PRECISION_HEADS = ("proposal_generator.rpn_head.conv", "roi_heads.box_head", "roi_heads.res5")


class ChannelsLastROIAlign(nn.Module):
    """detectron2's `ROIAlign`, computed by `layers.roi_align`."""

    def __init__(self, original: ROIAlign) -> None:
        super().__init__()
        self.output_size = original.output_size[0]
        self.spatial_scale = original.spatial_scale
        self.sampling_ratio = original.sampling_ratio
        self.aligned = original.aligned

    def forward(self, feature_map: Tensor, rois: Tensor) -> Tensor:
        pooled = roi_align(feature_map, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return pooled.contiguous()


class InferenceRPN(nn.Module):
    """An inference-only `RPN` that predicts and decodes boxes for the highest-scoring anchors only.

    detectron2 predicts, decodes and sorts a box for every anchor, and then keeps a few hundred.

    Args:
        rpn: Provides the weights and the test-time settings.
        max_proposal_count: An upper bound on the configured number of proposals per view.
    """

    def __init__(self, rpn: RPN, max_proposal_count: int | None = None) -> None:
        super().__init__()
        self.rpn_head = rpn.rpn_head
        self.anchor_generator = rpn.anchor_generator
        self.box2box_transform = rpn.box2box_transform
        self.in_features = rpn.in_features
        self.nms_thresh = rpn.nms_thresh
        self.min_box_size = rpn.min_box_size
        # detectron2 indexes both counts by the training flag.
        self.pre_nms_topk = rpn.pre_nms_topk[False]
        self.post_nms_topk = rpn.post_nms_topk[False]
        if max_proposal_count is not None:
            self.post_nms_topk = min(self.post_nms_topk, max_proposal_count)

    def forward(self, images: ImageList, feature_maps: dict[str, Tensor]) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return the proposals of each view and, like `RPN` in evaluation mode, an empty dict of losses."""
        level_maps = [feature_maps[name] for name in self.in_features]
        level_anchors = self.anchor_generator(level_maps)
        level_boxes, level_logits = zip(*map(self._decode_top_anchors, level_maps, level_anchors), strict=True)
        proposals = find_top_rpn_proposals(
            level_boxes,
            level_logits,
            images.image_sizes,
            self.nms_thresh,
            self.pre_nms_topk,
            self.post_nms_topk,
            self.min_box_size,
            training=False,
        )
        return proposals, {}

    def _decode_top_anchors(self, feature_map: Tensor, anchors: Boxes) -> tuple[Tensor, Tensor]:
        """Return the (B, K, 4) boxes and the (B, K) objectness logits of one level."""
        cell_features = self.rpn_head.conv(feature_map).permute(0, 2, 3, 1).flatten(1, 2)
        logits = _apply_pointwise_conv(self.rpn_head.objectness_logits, cell_features)
        anchors_per_cell = logits.shape[2]
        top_logits, anchor_indices = logits.flatten(1).topk(min(self.pre_nms_topk, len(anchors)))

        top_cell_features = gather_rows(cell_features, anchor_indices // anchors_per_cell)
        cell_deltas = _apply_pointwise_conv(self.rpn_head.anchor_deltas, top_cell_features)
        cell_deltas = cell_deltas.unflatten(2, (anchors_per_cell, 4))
        box_deltas = gather_rows(cell_deltas, (anchor_indices % anchors_per_cell)[..., None]).view(-1, 4)
        boxes = self.box2box_transform.apply_deltas(box_deltas, anchors.tensor[anchor_indices.flatten()])
        return boxes.view(*anchor_indices.shape, 4), top_logits


class ReducedPrecisionModule(nn.Module):
    """Runs `module` in the floating-point `dtype`, with float32 input and output.

    `module` is cast in place, and must return a tensor or a dict of tensors.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module = module.to(dtype)
        self.dtype = dtype

    def forward(self, inputs: Tensor) -> Tensor | dict[str, Tensor]:
        outputs = self.module(inputs.to(self.dtype))
        if isinstance(outputs, Tensor):
            return outputs.float()
        return {name: output.float() for name, output in outputs.items()}


def replace_roi_align(network: nn.Module) -> None:
    """Replace every `ROIAlign` in the network's poolers with `ChannelsLastROIAlign`."""
    poolers = [module for module in network.modules() if isinstance(module, ROIPooler)]
    for pooler in poolers:
        for level, level_pooler in enumerate(pooler.level_poolers):
            if isinstance(level_pooler, ROIAlign):
                pooler.level_poolers[level] = ChannelsLastROIAlign(level_pooler)


@torch.no_grad()
def fold_norm_layers(network: nn.Module) -> None:
    """Fold batch norm into the convolutions, including the `norm` attribute of detectron2's `Conv2d`."""
    fold_batch_norm(network)
    convolutions = [module for module in network.modules() if isinstance(module, Conv2d)]
    for conv in convolutions:
        if isinstance(conv.norm, FrozenBatchNorm2d | nn.BatchNorm2d | nn.SyncBatchNorm):
            norm: Any = conv.norm
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            conv.norm = None


@torch.no_grad()
def convert_to_single_channel(network: GeneralizedRCNN, bottom_up: nn.Module) -> None:
    """Merge the three input channels of the first convolution, and fold the pixel normalization into it.

    On a grayscale image, only the padding value changes: from the mean color to the mean of its channels.

    Args:
        network: A network whose norm layers have been folded.
        bottom_up: The part of its backbone that contains the first convolution.
    """
    conv = next(layer for layer in bottom_up.modules() if isinstance(layer, nn.Conv2d))
    gray_mean = network.pixel_mean.mean(dim=0, keepdim=True)
    scaled_weight = conv.weight / network.pixel_std
    bias_offset = (scaled_weight * (gray_mean - network.pixel_mean)).sum(dim=(1, 2, 3))
    bias = bias_offset if conv.bias is None else conv.bias + bias_offset

    conv.weight = nn.Parameter(scaled_weight.sum(dim=1, keepdim=True), requires_grad=False)
    conv.bias = nn.Parameter(bias, requires_grad=False)
    conv.in_channels = 1
    network.pixel_mean = gray_mean
    network.pixel_std = torch.ones_like(gray_mean)


def reduce_precision(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a module that runs `module`, which is changed in place, in `dtype` with float32 input and output."""
    if isinstance(module, nn.ModuleList):
        # Cascade R-CNN has one box head per stage.
        return nn.ModuleList(reduce_precision(stage, dtype) for stage in module)
    return quantize_to_int8(module) if dtype == torch.int8 else ReducedPrecisionModule(module, dtype)


def reduce_head_precision(network: GeneralizedRCNN, dtype: torch.dtype) -> None:
    """Run the hidden layers of the RPN head and the box head in `dtype`."""
    modules = dict(network.named_modules())
    for name in _REDUCED_PRECISION_HEADS:
        if name in modules:
            parent_name, _, child_name = name.rpartition(".")
            setattr(modules[parent_name], child_name, reduce_precision(modules[name], dtype))


def _apply_pointwise_conv(conv: nn.Conv2d, features: Tensor) -> Tensor:
    """Apply a 1x1 convolution to (..., C) feature vectors."""
    return functional.linear(features, conv.weight.flatten(1), conv.bias)
