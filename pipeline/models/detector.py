"""The detector interface that test-time augmentation, fusion and training are written against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.core.detections import Detections
from pipeline.core.geometry import SizeHW

SIZE_DIVISOR = 32
"""The backbone's largest stride. A batch is padded to a multiple of it."""


@dataclass(frozen=True)
class Features:
    """The backbone's output for a batch of views."""

    feature_maps: dict[str, Tensor]
    """float32 tensors of shape (B, C, H, W), by level name."""
    batch: Tensor
    """The padded and normalized input."""
    sizes_hw: list[SizeHW]
    """The size of each view before padding."""

    def take_first(self, count: int) -> "Features":
        """Return the features of the first `count` views."""
        feature_maps = {name: feature_map[:count] for name, feature_map in self.feature_maps.items()}
        return Features(feature_maps, self.batch[:count], self.sizes_hw[:count])


class Detector(Protocol):
    """An object detector. Boxes are `xyxy`, in pixels of their view."""

    @property
    def network(self) -> nn.Module:
        """The module that holds all weights and the training or evaluation mode."""

    @property
    def roi_feature_channels(self) -> int:
        """The number of channels that `extract_roi_features` returns."""

    def load_backbone(self, weights: dict[str, Tensor]) -> None:
        """Initialize the backbone from an ImageNet classifier's state dict, with torchvision's or timm's keys.

        Raises:
            ConfigError: If a weight is missing or has the wrong shape.
        """

    def get_early_layers(self) -> list[nn.Module]:
        """Return the backbone layers up to stride 8, which respond to texture rather than anatomy."""

    def encode(self, views: Sequence[Tensor], *, test_time_norm: bool = False) -> Features:
        """Run the backbone.

        Args:
            views: Float tensors of shape (H, W) in [0, 255], on the network's device. Their sizes may differ.
            test_time_norm: Whether batch norm layers mix in each view's own statistics. It has no effect
                unless the architecture's `supports_test_time_norm` is true.
        """

    def detect(self, features: Features) -> list[Detections]:
        """Run the heads, and return the detections of each view."""

    def compute_losses(
        self, features: Features, targets: Sequence[Detections], crowd_boxes: Sequence[Detections] = ()
    ) -> dict[str, Tensor]:
        """Return the scalar losses `class` and `box`, and for a two-stage detector `objectness` and `proposal_box`.

        Args:
            features: The output of `encode`.
            targets: Ground truth of each view. A box with score 0 marks an occluded structure, which is background.
            crowd_boxes: Regions of each view in which no anchor or ROI is trained as background. Empty for none.
        """

    def extract_roi_features(self, features: Features, rois: Sequence[Detections]) -> Tensor:
        """Average-pool the ROIs of all views into a tensor of shape (ROIs, roi_feature_channels)."""

    def optimize_for_inference(self, dtype: torch.dtype) -> None:
        """Fold batch norm layers and run the expensive layers in `dtype`: float32, bfloat16 or int8.

        The detector is changed in place, and can no longer be trained or serialized.
        """


def get_padded_size(size_hw: SizeHW) -> SizeHW:
    """Round both sides up to a multiple of `SIZE_DIVISOR`."""
    height, width = size_hw
    return height + -height % SIZE_DIVISOR, width + -width % SIZE_DIVISOR


def pad_and_stack(views: Sequence[Tensor]) -> Tensor:
    """Zero-pad (H, W) views at the right and bottom, and stack them into one (B, 1, H, W) tensor."""
    max_height = max(view.shape[0] for view in views)
    max_width = max(view.shape[1] for view in views)
    height, width = get_padded_size((max_height, max_width))
    padded_views = [functional.pad(view, (0, width - view.shape[1], 0, height - view.shape[0])) for view in views]
    return torch.stack(padded_views)[:, None]


def get_view_sizes(views: Sequence[Tensor]) -> list[SizeHW]:
    """Return the (height, width) of each view."""
    return [(view.shape[0], view.shape[1]) for view in views]
