"""Recognize the anatomical plane that each of a batch of panes shows."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy.special import softmax

from pipeline.core.geometry import FloatArray, GrayImage, SizeHW
from pipeline.core.settings import GPU_BATCH_SIZE, Precision
from pipeline.models.artifact import ClassifierModel
from pipeline.models.classifier.manifest import ClassifierArchitecture, ClassifierManifest
from pipeline.models.classifier.network import ClassifierNetwork
from pipeline.models.device import select_device, select_inference_dtype
from pipeline.models.loading import load_classifier


class PlaneClassifier:
    """Computes calibrated plane probabilities. The result for a pane does not depend on the other panes of a call.

    Args:
        network: In evaluation mode. It is used as it is, on its current device.
        manifest: The network's manifest.
    """

    def __init__(self, network: ClassifierNetwork, manifest: ClassifierManifest) -> None:
        self.manifest = manifest
        self._network = network
        self.device = network.head.weight.device
        # Kernels, and so rounding errors, depend on the batch size. Every forward pass therefore has the same one.
        self._batch_size = GPU_BATCH_SIZE if self.device.type == "cuda" else 1

    @classmethod
    def from_model(
        cls, model: ClassifierModel, precision: Precision = "auto", device: torch.device | None = None
    ) -> Self:
        """Load a model on `device`, by default the best available one, and optimize it for inference."""
        device = device or select_device()
        network = load_classifier(model, device).network
        network.optimize_for_inference(select_inference_dtype(device) if precision == "auto" else torch.float32)
        return cls(network, model.manifest)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The plane of each column of `predict`."""
        return self.manifest.class_names

    def predict(self, panes: Sequence[GrayImage]) -> FloatArray:
        """Return (len(`panes`), classes) probabilities, for uint8 (height, width) panes of any sizes."""
        return softmax(self.compute_logits(panes) / self.manifest.temperature, axis=1)

    @torch.inference_mode()
    def compute_logits(self, panes: Sequence[GrayImage]) -> FloatArray:
        """Return (len(`panes`), classes) logits, without the temperature."""
        architecture = self.manifest.architecture
        logits = torch.empty(len(panes), len(self.class_names), device=self.device)
        for start in range(0, len(panes), self._batch_size):
            batch_panes = panes[start : start + self._batch_size]
            batch = np.zeros((self._batch_size, 1, *architecture.input_hw), np.uint8)
            batch[: len(batch_panes), 0] = [preprocess_pane(pane, architecture) for pane in batch_panes]
            batch_logits = self._network(torch.from_numpy(batch).to(self.device).float())
            logits[start : start + len(batch_panes)] = batch_logits[: len(batch_panes)]
        return logits.cpu().double().numpy()


def preprocess_pane(pane: GrayImage, architecture: ClassifierArchitecture) -> GrayImage:
    """Return the network's input for `pane`."""
    return letterbox_image(crop_center(pane, architecture.center_crop_fraction), architecture.input_hw)


def crop_center(image: GrayImage, fraction: float) -> GrayImage:
    """Keep the central `fraction` of each side of `image`."""
    height, width = image.shape
    margin_y, margin_x = (int(side_px * (1 - fraction) / 2) for side_px in image.shape)
    return image[margin_y : height - margin_y, margin_x : width - margin_x]


def letterbox_image(image: GrayImage, size_hw: SizeHW) -> GrayImage:
    """Resize `image` to fit `size_hw`, with antialiasing and its aspect ratio kept, and center it on black."""
    scale = min(size_hw[0] / image.shape[0], size_hw[1] / image.shape[1])
    height, width = (max(1, round(side_px * scale)) for side_px in image.shape)
    resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(ImageOps.pad(resized, size_hw[::-1]))
