"""A single-channel ResNet with a feature pyramid network (FPN)."""

from collections import OrderedDict
from itertools import pairwise

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FeaturePyramidNetwork

from pipeline.models.layers.state_dict import load_required_weights, merge_rgb_filters
from pipeline.models.layers.test_time_norm import AdaptiveBatchNorm2d, ViewStatisticsCorrection, apply_norm

_SLIM_SUFFIX = "-slim"
_SLIM_STAGE_CHANNELS = 128
_STAGE_STRIDES = (4, 8, 16, 32)


class ResNetFPN(nn.Module):
    """A torchvision ResNet for grayscale input, followed by an FPN.

    Args:
        name: A torchvision ResNet's name. The suffix `-slim` replaces its last stage with a narrower one.
        out_channels: Channels of every FPN level.
    """

    def __init__(self, name: str, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self._is_slim = name.endswith(_SLIM_SUFFIX)
        self.resnet = torchvision.models.get_model(name.removesuffix(_SLIM_SUFFIX), norm_layer=AdaptiveBatchNorm2d)
        self.resnet.conv1 = nn.Conv2d(1, 64, kernel_size=7, stride=2, padding=3, bias=False)
        stage_channels = [self.resnet.fc.in_features // divisor for divisor in (8, 4, 2, 1)]
        del self.resnet.fc
        if self._is_slim:
            stage_channels[3] = _SLIM_STAGE_CHANNELS
            self.resnet.layer4 = build_narrow_stage(stage_channels[2], stage_channels[3])
        self.pyramid = FeaturePyramidNetwork(stage_channels, out_channels, norm_layer=nn.BatchNorm2d)

    def forward(self, batch: Tensor, *, test_time_norm: bool = False) -> dict[str, Tensor]:
        """Map a (B, 1, H, W) batch to feature maps that are keyed by stride: "4", "8", "16" and "32"."""
        resnet = self.resnet
        features = apply_norm(resnet.bn1, resnet.conv1(batch), test_time_norm)
        # Max pooling commutes with ReLU, and pooling first leaves the ReLU a quarter of the elements.
        features = resnet.relu(resnet.maxpool(features))

        stage_outputs = OrderedDict()
        stages = (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4)
        for stride, stage in zip(_STAGE_STRIDES, stages, strict=True):
            for block in stage:
                features = _run_residual_block(block, features, test_time_norm)
            stage_outputs[str(stride)] = features
        return dict(self.pyramid(stage_outputs))

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Load an RGB ImageNet classifier's state dict into the ResNet. A slim stage keeps its random weights."""
        weights = merge_rgb_filters(weights, "conv1.weight")
        if self._is_slim:
            weights = weights | self.resnet.layer4.state_dict(prefix="layer4.")
        load_required_weights(self.resnet, weights)


def build_narrow_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a replacement for ResNet-18's last stage, with any number of output channels."""
    downsample = nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size=1, stride=2, bias=False),
        nn.BatchNorm2d(out_channels),
    )
    return nn.Sequential(
        BasicBlock(in_channels, out_channels, stride=2, downsample=downsample),
        BasicBlock(out_channels, out_channels),
    )


def _run_residual_block(block: BasicBlock | Bottleneck, inputs: Tensor, test_time_norm: bool) -> Tensor:
    """Compute `block(inputs)`. torchvision's own `forward` cannot pass `test_time_norm` to the norm layers."""
    residual = apply_norm(block.bn1, block.conv1(inputs), test_time_norm)
    residual = apply_norm(block.bn2, block.conv2(block.relu(residual)), test_time_norm)
    if isinstance(block, Bottleneck):
        residual = apply_norm(block.bn3, block.conv3(block.relu(residual)), test_time_norm)

    shortcut = inputs
    if block.downsample is not None:
        conv, norm = block.downsample
        shortcut = apply_norm(norm, conv(inputs), test_time_norm)
    return block.relu(residual.add_(shortcut))


@torch.no_grad()
def fold_batch_norm(module: nn.Module) -> None:
    """Fold each batch norm layer into the convolution that is registered directly before it, recursively."""
    children = list(module.named_children())
    for (conv_name, conv), (norm_name, norm) in pairwise(children):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            replacement = ViewStatisticsCorrection(norm) if isinstance(norm, AdaptiveBatchNorm2d) else nn.Identity()
            setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, replacement)
    for child in module.children():
        fold_batch_norm(child)
