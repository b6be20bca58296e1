"""A VGG-16 backbone with batch norm, which detectron2 lacks, with the keys of teacher-student checkpoints."""

from bisect import bisect_right
from itertools import pairwise

from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torchvision.models import vgg

# Index of each stage's first layer in torchvision's `features`, followed by the layer count.
_STAGE_BOUNDARIES = (0, 7, 14, 24, 34, 44)
_STAGE_SHAPES = {
    "vgg0": ShapeSpec(channels=64, stride=2),
    "vgg1": ShapeSpec(channels=128, stride=4),
    "vgg2": ShapeSpec(channels=256, stride=8),
    "vgg3": ShapeSpec(channels=512, stride=16),
    "vgg4": ShapeSpec(channels=512, stride=32),
}


class VGG16(Backbone):
    """Returns the outputs of the five stages, `vgg0` to `vgg4`."""

    def __init__(self) -> None:
        super().__init__()
        layers = list(vgg.make_layers(vgg.cfgs["D"], batch_norm=True))
        for name, (start, end) in zip(_STAGE_SHAPES, pairwise(_STAGE_BOUNDARIES), strict=True):
            self.add_module(name, nn.Sequential(*layers[start:end]))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        feature_maps = {}
        for name, stage in self.named_children():
            features = stage(features)
            feature_maps[name] = features
        return feature_maps

    def output_shape(self) -> dict[str, ShapeSpec]:
        return dict(_STAGE_SHAPES)


def convert_vgg_key(torchvision_key: str) -> str:
    """Convert a state dict key of torchvision's `vgg16_bn` to that of `VGG16`. Classifier keys are unchanged."""
    match torchvision_key.split("."):
        case ["features", layer_index, tensor_name]:
            stage_index = bisect_right(_STAGE_BOUNDARIES, int(layer_index)) - 1
            index_in_stage = int(layer_index) - _STAGE_BOUNDARIES[stage_index]
            return f"vgg{stage_index}.{index_in_stage}.{tensor_name}"
    return torchvision_key
