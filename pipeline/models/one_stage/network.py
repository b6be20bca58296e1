"""The one-stage network: a backbone, a top-down pyramid that ends in one feature map, and a dense head."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.manifest import Structure
from pipeline.models.one_stage.backbone import OUTPUT_CHANNELS, InvertedBottleneck, MobileNetV4, build_conv_layer

STRIDE_PX = 8

_INITIAL_SCORE = 0.01
_DEFAULT_SIZE_WH_PX = (64.0, 64.0)
_INITIAL_WEIGHT_STD = 0.01
_LOG_SIZE_RANGE = (0, math.log(10_000))
_PYRAMID_BLOCK_SHAPE = (5, 5, 2)


class DensePredictions(NamedTuple):
    """One score and one box for each class at each of the L cells of the feature map.

    Every class has its own box, so concentric structures, such as the heart and its crux, do not compete for a cell.
    """

    logits: Tensor
    """Shape (B, classes, L)."""
    boxes: Tensor
    """Shape (B, classes, L, 4), `xyxy` in view pixels."""
    cell_centers_xy: Tensor
    """Shape (L, 2)."""


class OneStageNetwork(nn.Module):
    """Holds all weights. `forward` returns the feature map, and `predict` applies the head to it.

    Args:
        channels: Of the pyramid.
        structures: The classes. An untrained head predicts their median sizes.
    """

    def __init__(self, channels: int, structures: Sequence[Structure]) -> None:
        super().__init__()
        self.backbone = MobileNetV4()
        self.laterals = nn.ModuleDict(
            {
                str(stride): build_conv_layer(in_channels, channels, 1, has_relu=False)
                for stride, in_channels in OUTPUT_CHANNELS.items()
            }
        )
        self.merge_16 = InvertedBottleneck(channels, channels, _PYRAMID_BLOCK_SHAPE)
        self.merge_8 = nn.Sequential(build_conv_layer(channels, channels, 3), build_conv_layer(channels, channels, 3))
        self.score_head = nn.Linear(channels, len(structures))
        self.box_head = nn.Linear(channels, 4 * len(structures))
        self._initialize_heads(structures)

    def forward(self, batch: Tensor, test_time_norm: bool = False) -> Tensor:
        stage_outputs = self.backbone(batch, test_time_norm)
        levels = {stride: self.laterals[str(stride)](output) for stride, output in stage_outputs.items()}
        features = self.merge_16(levels[16] + _upsample_features(levels[32]))
        feature_map: Tensor = self.merge_8(levels[8] + _upsample_features(features))
        return feature_map

    def list_convolutional_parts(self) -> list[nn.Module]:
        """Return everything but the heads, which stay in float32 to represent coordinates to one pixel."""
        return [self.backbone, self.laterals, self.merge_16, self.merge_8]

    def predict(self, feature_map: Tensor) -> DensePredictions:
        """Decode the head's outputs for a float32 feature map of shape (B, C, H, W)."""
        cell_features = feature_map.flatten(2).transpose(1, 2)
        logits = self.score_head(cell_features).transpose(1, 2)
        offsets, log_sizes = self.box_head(cell_features).unflatten(2, (-1, 4)).transpose(1, 2).split(2, dim=-1)
        cell_centers_xy = _compute_cell_centers(feature_map)
        half_sizes = log_sizes.clamp(*_LOG_SIZE_RANGE).exp() / 2
        # In this unit, the offsets of large and small structures have a similar range.
        centers = cell_centers_xy + offsets * (half_sizes.detach() + STRIDE_PX) / 2
        boxes = torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)
        return DensePredictions(logits, boxes, cell_centers_xy)

    @torch.no_grad()
    def _initialize_heads(self, structures: Sequence[Structure]) -> None:
        for head in (self.score_head, self.box_head):
            head.weight.normal_(std=_INITIAL_WEIGHT_STD)
        self.score_head.bias.fill_(_INITIAL_SCORE).logit_()
        sizes_wh = torch.tensor([structure.median_wh or _DEFAULT_SIZE_WH_PX for structure in structures])
        self.box_head.bias.copy_(functional.pad(sizes_wh.clamp(min=1).log(), (2, 0)).flatten())


def _upsample_features(features: Tensor) -> Tensor:
    # With nearest-neighbor upsampling, the cells of one block could not tell their positions in a large structure.
    return functional.interpolate(features, scale_factor=2, mode="bilinear")


def _compute_cell_centers(feature_map: Tensor) -> Tensor:
    height, width = feature_map.shape[2:]
    rows, columns = (torch.arange(count, device=feature_map.device) for count in (height, width))
    return (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * STRIDE_PX
