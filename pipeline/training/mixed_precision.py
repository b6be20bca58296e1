"""Mixed-precision forward passes for training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.models.detector import Detector, Features
from pipeline.models.device import select_inference_dtype


def create_autocast(device: torch.device) -> torch.autocast:
    """Create a context that computes in bfloat16 on devices where that is faster. The weights stay in float32."""
    use_bfloat16 = select_inference_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16)


def encode_with_autocast(detector: Detector, views: Sequence[Tensor]) -> Features:
    """Run the detector's backbone under `create_autocast`."""
    with create_autocast(views[0].device):
        return detector.encode(views)
