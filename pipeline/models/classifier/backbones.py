"""The backbones of plane classifiers: torchvision's networks for single-channel input, with timm's weights."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torchvision
from torch import Tensor, nn

from pipeline.models.layers.backbone import build_narrow_stage
from pipeline.models.layers.state_dict import load_required_weights, merge_rgb_filters

type _KeyRenames = tuple[tuple[str, str], ...]
"""(pattern in a timm key, replacement that gives torchvision's key), applied in order."""

_RESNET_STAGE3_CHANNELS = 256
_RESNET_STAGE4_CHANNELS = 256
_CONVNEXT_STEM_CHANNELS = 96
_CONVNEXT_STOCHASTIC_DEPTH_PROBABILITY = 0.2
_MOBILENET_STEM_CHANNELS = 16
# timm groups the blocks in stages, and torchvision numbers them from 1. The last stage is a plain convolution.
_MOBILENET_STAGE_DEPTHS = (1, 2, 3, 4, 2, 3)
_MOBILENET_SQUEEZE_EXCITATION_BLOCKS = "4|5|6|11|12|13|14|15"

_CONVNEXT_KEY_RENAMES = (
    (r"^stem", "0"),
    *((rf"^stages\.{stage}\.downsample", str(2 * stage)) for stage in range(4)),
    *((rf"^stages\.{stage}\.blocks", str(2 * stage + 1)) for stage in range(4)),
    (r"\.conv_dw\.", ".block.0."),
    (r"\.norm\.", ".block.2."),
    (r"\.mlp\.fc1\.", ".block.3."),
    (r"\.mlp\.fc2\.", ".block.5."),
    (r"\.gamma$", ".layer_scale"),
)
_MOBILENET_KEY_RENAMES = (
    (r"^conv_stem", "0.0"),
    (r"^bn1", "0.1"),
    (r"^blocks\.6\.0\.conv", "16.0"),
    (r"^blocks\.6\.0\.bn1", "16.1"),
    *(
        (rf"^blocks\.{stage}\.{block}\.", f"{first_index + block}.block.")
        for stage, first_index in enumerate(accumulate(_MOBILENET_STAGE_DEPTHS[:-1], initial=1))
        for block in range(_MOBILENET_STAGE_DEPTHS[stage])
    ),
    # The first block has no expansion.
    (r"^1\.block\.conv_dw\.", "1.block.0.0."),
    (r"^1\.block\.conv_pw\.", "1.block.1.0."),
    (r"\.conv_pw\.", ".0.0."),
    (r"\.bn1\.", ".0.1."),
    (r"\.conv_dw\.", ".1.0."),
    (r"\.bn2\.", ".1.1."),
    (r"\.se\.conv_reduce\.", ".2.fc1."),
    (r"\.se\.conv_expand\.", ".2.fc2."),
    (rf"^({_MOBILENET_SQUEEZE_EXCITATION_BLOCKS})\.block\.conv_pwl\.", r"\1.block.3.0."),
    (rf"^({_MOBILENET_SQUEEZE_EXCITATION_BLOCKS})\.block\.bn3\.", r"\1.block.3.1."),
    (r"\.conv_pwl\.", ".2.0."),
    (r"\.bn3\.", ".2.1."),
)


@dataclass(frozen=True)
class BackboneSpec:
    """How to build and initialize one backbone, whose output has stride 32.

    Attributes:
        build_module: Returns the backbone with random weights.
        output_channels: Of its feature maps.
        early_stage_count: The number of its leading modules whose output has a stride of at most 8.
        stem_key: The weight of its first convolution.
        key_renames: Map the keys of timm's state dict to the backbone's.
        random_stage: A stage that has no pretrained weights.
        has_output_norm: Whether the pooled features need a layer norm.
        supports_int8: False for a network whose depthwise convolutions are inaccurate in int8.
    """

    build_module: Callable[[], nn.Sequential]
    output_channels: int
    early_stage_count: int
    stem_key: str = "0.0.weight"
    key_renames: _KeyRenames = ()
    random_stage: str | None = None
    has_output_norm: bool = False
    supports_int8: bool = False

    def load_pretrained(self, backbone: nn.Module, timm_weights: dict[str, Tensor]) -> None:
        """Load the state dict of timm's RGB ImageNet classifier. Raises `ConfigError` for another architecture's."""
        weights = {self._rename_key(key): tensor for key, tensor in timm_weights.items()}
        weights |= {key: tensor[:, None, None] for key, tensor in weights.items() if key.endswith("layer_scale")}
        if self.random_stage:
            weights |= backbone.get_submodule(self.random_stage).state_dict(prefix=f"{self.random_stage}.")
        load_required_weights(backbone, merge_rgb_filters(weights, self.stem_key))

    def _rename_key(self, key: str) -> str:
        for pattern, replacement in self.key_renames:
            key = re.sub(pattern, replacement, key)
        return key


def _build_resnet() -> nn.Sequential:
    resnet = torchvision.models.resnet18()
    resnet.conv1 = nn.Conv2d(1, 64, kernel_size=7, stride=2, padding=3, bias=False)
    resnet.layer4 = build_narrow_stage(_RESNET_STAGE3_CHANNELS, _RESNET_STAGE4_CHANNELS)
    # Max pooling commutes with ReLU, and pooling first leaves the ReLU a quarter of the elements.
    names = ("conv1", "bn1", "maxpool", "relu", "layer1", "layer2", "layer3", "layer4")
    return nn.Sequential(OrderedDict((name, resnet.get_submodule(name)) for name in names))


def _build_mobilenet() -> nn.Sequential:
    # timm's weights were trained with torch's default batch norm, and not with torchvision's larger epsilon.
    stages = torchvision.models.mobilenet_v3_large(norm_layer=nn.BatchNorm2d).features
    stages[0][0] = nn.Conv2d(1, _MOBILENET_STEM_CHANNELS, kernel_size=3, stride=2, padding=1, bias=False)
    return stages


def _build_convnext() -> nn.Sequential:
    stages = torchvision.models.convnext_tiny(stochastic_depth_prob=_CONVNEXT_STOCHASTIC_DEPTH_PROBABILITY).features
    stages[0][0] = nn.Conv2d(1, _CONVNEXT_STEM_CHANNELS, kernel_size=4, stride=4)
    return stages


BACKBONES = {
    "resnet18-half": BackboneSpec(
        _build_resnet,
        _RESNET_STAGE4_CHANNELS,
        early_stage_count=6,
        stem_key="conv1.weight",
        random_stage="layer4",
        supports_int8=True,
    ),
    "mobilenet_v3_large": BackboneSpec(_build_mobilenet, 960, early_stage_count=7, key_renames=_MOBILENET_KEY_RENAMES),
    "convnext_tiny": BackboneSpec(
        _build_convnext, 768, early_stage_count=4, key_renames=_CONVNEXT_KEY_RENAMES, has_output_norm=True
    ),
}
