"""The networks of plane classifiers."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from pipeline.models.classifier.backbones import BACKBONES
from pipeline.models.classifier.manifest import ClassifierArchitecture
from pipeline.models.layers.backbone import fold_batch_norm
from pipeline.models.layers.quantization import quantize_to_int8
from pipeline.models.normalization import normalize_pixels


class ClassifierNetwork(nn.Module):
    """Maps a (B, 1, H, W) batch of pixels in [0, 255] to (B, `class_count`) logits."""

    def __init__(self, architecture: ClassifierArchitecture, class_count: int) -> None:
        super().__init__()
        self._backbone_spec = BACKBONES[architecture.backbone]
        self.feature_channels = self._backbone_spec.output_channels
        self.backbone: nn.Module = self._backbone_spec.build_module()
        self.norm = nn.LayerNorm(self.feature_channels) if self._backbone_spec.has_output_norm else nn.Identity()
        self.head = nn.Linear(self.feature_channels, class_count)
        self._backbone_dtype = torch.float32

    def forward(self, batch: Tensor) -> Tensor:
        return self.classify_features(self.extract_features(batch))

    def extract_features(self, batch: Tensor) -> Tensor:
        """Return the (B, `feature_channels`, H / 32, W / 32) feature maps."""
        return self.backbone(normalize_pixels(batch).to(self._backbone_dtype, memory_format=torch.channels_last))

    def classify_features(self, feature_maps: Tensor) -> Tensor:
        """Return the logits of the result of `extract_features`."""
        return self.head(self.norm(feature_maps.float().mean(dim=(2, 3))))

    def get_early_stages(self) -> nn.Sequential:
        """Return the backbone's modules down to stride 8, not copies of them. Their input is normalized pixels."""
        return nn.Sequential(*islice(self.backbone.children(), self._backbone_spec.early_stage_count))

    def load_pretrained(self, weights: dict[str, Tensor]) -> None:
        """See `BackboneSpec.load_pretrained`."""
        self._backbone_spec.load_pretrained(self.backbone, weights)

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        """Freeze the network, fold its batch norm layers, and convert its backbone to `dtype`."""
        self.eval().requires_grad_(False)
        fold_batch_norm(self.backbone)
        self.backbone.to(memory_format=torch.channels_last)
        if dtype != torch.int8:
            self.backbone.to(dtype)
            self._backbone_dtype = dtype
        elif self._backbone_spec.supports_int8:
            self.backbone = quantize_to_int8(self.backbone)


@dataclass(frozen=True)
class Classifier:
    """A classifier in the form that the trainer and `serialize_weights` take, as they take a `Detector`."""

    network: ClassifierNetwork
