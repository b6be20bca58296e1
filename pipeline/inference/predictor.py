"""Run a detector with test-time augmentation on a batch of images."""

import copy
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage, Window, crop_image
from pipeline.core.settings import GPU_BATCH_SIZE, Precision
from pipeline.inference.batching import ViewRequest, detect_batch, plan_cross_image_batches, plan_per_image_batches
from pipeline.inference.tta import ADAPTIVE_VIEW_SET, FixedTTAPolicy, TTAPolicy, create_tta_policy
from pipeline.inference.views import View, ViewDetections
from pipeline.models.artifact import Model
from pipeline.models.detector import Detector
from pipeline.models.device import select_device, select_inference_dtype
from pipeline.models.loading import load_detector
from pipeline.models.manifest import Manifest


class Predictor:
    """Steps TTA policies through a detector.

    Images are uint8 arrays of shape (height, width). Returned boxes are in image pixels.

    Args:
        detector: In evaluation mode. It is used as it is, on its current device.
        manifest: The detector's manifest.
        max_batch_size: The number of views in a batch that spans images. With 0, only views of one image share
            a batch. The default is `GPU_BATCH_SIZE` on CUDA and 0 on a CPU.
    """

    def __init__(self, detector: Detector, manifest: Manifest, *, max_batch_size: int | None = None) -> None:
        self.detector = detector
        self.manifest = manifest
        if max_batch_size is None:
            max_batch_size = GPU_BATCH_SIZE if self.device.type == "cuda" else 0
        self._max_batch_size = max_batch_size

    @classmethod
    def from_model(cls, model: Model, precision: Precision = "auto", device: torch.device | None = None) -> Self:
        """Load a model on `device`, by default the best available one, and optimize it for inference."""
        detector = load_detector(model, device or select_device())
        _optimize_detector(detector, precision)
        return cls(detector, model.manifest)

    @classmethod
    def from_detector(cls, detector: Detector, manifest: Manifest, precision: Precision = "auto") -> Self:
        """Optimize a copy of a detector that is being trained.

        Training predicts one image at a time, so batches are not padded to span images.
        """
        detector_copy = copy.deepcopy(detector)
        _optimize_detector(detector_copy, precision)
        return cls(detector_copy, manifest, max_batch_size=0)

    @property
    def device(self) -> torch.device:
        return _get_device(self.detector)

    def describe_device(self) -> str:
        """Return the device type and the dtype of the weights, such as "cpu, float32"."""
        weight = next(self.detector.network.parameters())
        return f"{weight.device.type}, {str(weight.dtype).removeprefix('torch.')}"

    def run_policies(self, images: Sequence[GrayImage], policies: Sequence[TTAPolicy]) -> list[ViewDetections]:
        """Advance every policy in lockstep until all have finished.

        Args:
            images: Each is copied to the device once.
            policies: One per image. They are updated in place.

        Returns:
            The result of each policy.

        Raises:
            torch.OutOfMemoryError: A single view does not fit in GPU memory.
        """
        if len(images) != len(policies):
            raise ValueError(f"expected one policy per image, got {len(policies)} policies for {len(images)} images")
        # torch rejects the negative strides of a flipped array.
        tensors = [torch.tensor(np.ascontiguousarray(image), device=self.device) for image in images]
        while True:
            views_per_image = [policy.get_next_views() for policy in policies]
            requests = [
                ViewRequest(image_index, tensors[image_index], view)
                for image_index, views in enumerate(views_per_image)
                for view in views
            ]
            if not requests:
                return [policy.get_result() for policy in policies]
            outputs = iter(self._run_requests(requests))
            for policy, views in zip(policies, views_per_image, strict=True):
                if views:
                    policy.update(list(itertools.islice(outputs, len(views))))

    def detect_with_tta(self, images: Sequence[GrayImage], view_set: str = ADAPTIVE_VIEW_SET) -> list[ViewDetections]:
        """Run the named view set on each image."""
        policies = [create_tta_policy(view_set, image.shape, self.manifest) for image in images]
        return self.run_policies(images, policies)

    def detect_panes(
        self, image: GrayImage, panes: Sequence[Window], view_set: str = ADAPTIVE_VIEW_SET
    ) -> list[ViewDetections]:
        """Run the named view set on each pane of one frame. Boxes are in pixels of their pane."""
        return self.detect_with_tta([crop_image(image, pane) for pane in panes], view_set)

    def detect_views(self, image: GrayImage, views: Sequence[View]) -> list[Detections]:
        """Return the boxes of each of `views`."""
        (output,) = self.run_policies([image], [FixedTTAPolicy(views)])
        return output.detections

    def _run_requests(self, requests: Sequence[ViewRequest]) -> list[Detections]:
        if self._max_batch_size:
            plans = plan_cross_image_batches(requests, self._max_batch_size)
        else:
            plans = plan_per_image_batches(requests)

        detections_by_index: dict[int, Detections] = {}
        for plan in plans:
            batch = [requests[index] for index in plan.request_indices]
            outputs = detect_batch(self.detector, batch, plan.padding_count)
            detections_by_index.update(zip(plan.request_indices, outputs, strict=True))
        return [detections_by_index[index] for index in range(len(requests))]


def _optimize_detector(detector: Detector, precision: Precision) -> None:
    dtype = select_inference_dtype(_get_device(detector)) if precision == "auto" else torch.float32
    detector.optimize_for_inference(dtype)


def _get_device(detector: Detector) -> torch.device:
    return next(detector.network.parameters()).device
