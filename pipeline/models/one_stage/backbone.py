"""MobileNetV4-Conv-Small (Qin et al., 2024) for single-channel input, without its classification layers.

The layers have the names of timm's implementation, whose ImageNet weights they load.
"""

from collections import OrderedDict

from torch import Tensor, nn

from pipeline.models.layers.state_dict import load_required_weights, merge_rgb_filters
from pipeline.models.layers.test_time_norm import AdaptiveBatchNorm2d, apply_norm

OUTPUT_CHANNELS = {8: 64, 16: 96, 32: 128}
"""By stride."""

_STEM_CHANNELS = 32
# Each block is (first depthwise kernel, middle depthwise kernel, expansion ratio). A kernel of 0 omits that layer.
_STRIDE_16_BLOCKS = ((5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4))
_STRIDE_32_BLOCKS = ((3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4))


class EarlyConvLayer(nn.Module):
    """A convolution with batch norm and ReLU. It responds to texture, so it supports test-time normalization."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.bn = AdaptiveBatchNorm2d(out_channels)

    def forward(self, features: Tensor, test_time_norm: bool) -> Tensor:
        return apply_norm(self.bn, self.conv(features), test_time_norm).relu_()


def build_conv_layer(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1, *, has_relu: bool = True
) -> nn.Sequential:
    """Build a convolution with batch norm."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    layer = nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out_channels)))
    if has_relu:
        layer.add_module("relu", nn.ReLU(inplace=True))
    return layer


class InvertedBottleneck(nn.Sequential):
    """The universal inverted bottleneck. It has a skip connection unless it reduces the resolution."""

    def __init__(self, in_channels: int, out_channels: int, shape: tuple[int, int, int], stride: int = 1) -> None:
        first_kernel_size, middle_kernel_size, expansion_ratio = shape
        channels = in_channels * expansion_ratio
        layers = OrderedDict[str, nn.Module]()
        if first_kernel_size:
            layers["dw_start"] = build_conv_layer(
                in_channels, in_channels, first_kernel_size, groups=in_channels, has_relu=False
            )
        layers["pw_exp"] = build_conv_layer(in_channels, channels, 1)
        if middle_kernel_size:
            layers["dw_mid"] = build_conv_layer(channels, channels, middle_kernel_size, stride, groups=channels)
        layers["pw_proj"] = build_conv_layer(channels, out_channels, 1, has_relu=False)
        super().__init__(layers)
        self._has_skip_connection = stride == 1

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = super().forward(features)
        return outputs + features if self._has_skip_connection else outputs


class MobileNetV4(nn.Module):
    """Maps a (B, 1, H, W) batch to feature maps at the strides of `OUTPUT_CHANNELS`."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem = nn.Conv2d(1, _STEM_CHANNELS, kernel_size=3, stride=2, padding=1, bias=False)
        self.bn1 = AdaptiveBatchNorm2d(_STEM_CHANNELS)
        self.blocks = nn.ModuleList(
            [
                nn.Sequential(EarlyConvLayer(_STEM_CHANNELS, 32, 3, stride=2), EarlyConvLayer(32, 32, 1)),
                nn.Sequential(EarlyConvLayer(32, 96, 3, stride=2), EarlyConvLayer(96, OUTPUT_CHANNELS[8], 1)),
                _build_stage(OUTPUT_CHANNELS[8], OUTPUT_CHANNELS[16], _STRIDE_16_BLOCKS),
                _build_stage(OUTPUT_CHANNELS[16], OUTPUT_CHANNELS[32], _STRIDE_32_BLOCKS),
            ]
        )

    def forward(self, batch: Tensor, test_time_norm: bool = False) -> dict[int, Tensor]:
        stage_4, stage_8, stage_16, stage_32 = self.blocks
        features_8 = apply_norm(self.bn1, self.conv_stem(batch), test_time_norm).relu_()
        for layer in (*stage_4.children(), *stage_8.children()):
            features_8 = layer(features_8, test_time_norm)
        features_16 = stage_16(features_8)
        return {8: features_8, 16: features_16, 32: stage_32(features_16)}

    def get_early_layers(self) -> list[nn.Module]:
        """Return the layers up to stride 8."""
        return [self.conv_stem, self.bn1, self.blocks[0], self.blocks[1]]

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        """Load the state dict of timm's RGB ImageNet classifier."""
        # timm calls the norm layer `bn1` in the plain convolutions, and `bn` in the bottlenecks.
        renamed_weights = {key.replace(".bn1.", ".bn."): tensor for key, tensor in weights.items()}
        load_required_weights(self, merge_rgb_filters(renamed_weights, "conv_stem.weight"))


def _build_stage(in_channels: int, out_channels: int, shapes: tuple[tuple[int, int, int], ...]) -> nn.Sequential:
    first_block = InvertedBottleneck(in_channels, out_channels, shapes[0], stride=2)
    return nn.Sequential(first_block, *(InvertedBottleneck(out_channels, out_channels, shape) for shape in shapes[1:]))
