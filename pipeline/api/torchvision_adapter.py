"""Run a detection model of torchvision on one view at a time. Importing this module does not load torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_MAX_LEVEL = 255


def is_torchvision_detector(candidate: object) -> bool:
    """Whether `candidate` resizes and normalizes its input as all of torchvision's detection models do."""
    # If the caller has not imported this module, `candidate` cannot be such a model.
    module = sys.modules.get("torchvision.models.detection.transform")
    return module is not None and isinstance(getattr(candidate, "transform", None), module.GeneralizedRCNNTransform)


class TorchvisionAdapter:
    """Feeds `model` views at their own size, on its own device. The model's settings are restored after each call."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def short_side_px(self) -> int:
        """The short side to which the model resizes images at inference."""
        return int(self._model.transform.min_size[-1])

    def detect_view(self, view: np.ndarray) -> tuple[Any, Any, Any]:
        """Return the boxes, scores and labels of a gray or RGB uint8 image."""
        import torch

        weight = next(self._model.parameters())
        pixels = torch.tensor(np.atleast_3d(view), device=weight.device).permute(2, 0, 1).to(weight.dtype) / _MAX_LEVEL
        channel_count = len(self._model.transform.image_mean)
        if len(pixels) != channel_count:
            pixels = pixels.mean(dim=0, keepdim=True).expand(channel_count, -1, -1)
        with torch.no_grad(), self._configure_model(view.shape[:2]):
            [output] = self._model([pixels])
        return output["boxes"], output["scores"], output["labels"]

    @contextmanager
    def _configure_model(self, view_hw: tuple[int, ...]) -> Iterator[None]:
        """Select evaluation mode, and disable the resizing that would cancel the views' scales."""
        transform = self._model.transform
        original_sizes = (transform.min_size, transform.max_size)
        original_modes = {module: module.training for module in self._model.modules()}
        transform.min_size = (min(view_hw),)
        transform.max_size = max(view_hw)
        self._model.eval()
        try:
            yield
        finally:
            transform.min_size, transform.max_size = original_sizes
            for module, is_training in original_modes.items():
                module.training = is_training
