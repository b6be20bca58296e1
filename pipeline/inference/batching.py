"""Group views into batches, and run one batch through the detector.

Both batching strategies make an image's boxes independent of the other images in the same call.
"""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core.detections import Detections
from pipeline.core.geometry import SizeHW
from pipeline.inference.transforms import render_view
from pipeline.inference.views import View, group_views_by_shape
from pipeline.models.detector import Detector, get_padded_size
from pipeline.models.device import disable_tf32

logger = logging.getLogger(__name__)

_MAX_BATCH_PIXELS = 3_000_000


@dataclass(frozen=True)
class ViewRequest:
    """One view to run.

    Attributes:
        image_index: Identifies the image among those of one call.
        image: uint8 of shape (height, width), on the detector's device.
        view: The transform to apply to it.
    """

    image_index: int
    image: Tensor
    view: View


@dataclass(frozen=True)
class BatchPlan:
    """The requests that share a forward pass, and the number of dummy views that pad the batch."""

    request_indices: Sequence[int]
    padding_count: int = 0


def plan_per_image_batches(requests: Sequence[ViewRequest]) -> list[BatchPlan]:
    """Batch only views of one image that have the same size. On a CPU, padding a batch is wasted work."""
    indices_by_image: dict[int, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        indices_by_image[request.image_index].append(index)

    plans = []
    for indices in indices_by_image.values():
        for group in group_views_by_shape([requests[index].view for index in indices]):
            plans.append(BatchPlan([indices[position] for position in group]))
    return plans


def plan_cross_image_batches(requests: Sequence[ViewRequest], max_batch_size: int) -> list[BatchPlan]:
    """Batch the views of all images by padded size and norm mode, since one view leaves a GPU mostly idle.

    Every batch of a given view size is padded to the same batch size. The GPU then selects the same kernels
    each time, so an image's boxes do not depend on which images share its batch.
    """
    indices_by_shape: dict[tuple[SizeHW, bool], list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        indices_by_shape[get_padded_size(request.view.size_hw), request.view.test_time_norm].append(index)

    plans = []
    for (padded_hw, _), indices in indices_by_shape.items():
        batch_size = max(1, min(max_batch_size, _MAX_BATCH_PIXELS // math.prod(padded_hw)))
        for batch in itertools.batched(indices, batch_size):
            plans.append(BatchPlan(batch, padding_count=batch_size - len(batch)))
    return plans


@torch.inference_mode()
@disable_tf32()
def detect_batch(detector: Detector, requests: Sequence[ViewRequest], padding_count: int = 0) -> list[Detections]:
    """Run one batch. If it runs out of GPU memory, drop its padding and halve it until it fits.

    Args:
        detector: In evaluation mode.
        requests: Views that all have the same `test_time_norm`.
        padding_count: The number of dummy views to append for the backbone.

    Returns:
        The boxes of each request, in pixels of the upright image and clipped to it.

    Raises:
        torch.OutOfMemoryError: A single view does not fit.
    """
    try:
        return _run_forward_pass(detector, requests, padding_count)
    except torch.OutOfMemoryError:
        if len(requests) == 1 and not padding_count:
            raise
        # Without exc_info: a handler that buffers the record would keep the failed batch's tensors alive.
        logger.warning("A batch of %d views ran out of GPU memory; splitting it", len(requests) + padding_count)

    # Retry outside the except block, whose traceback references the failed batch's tensors.
    torch.cuda.empty_cache()
    midpoint = len(requests) // 2
    detections = []
    for half in (requests[:midpoint], requests[midpoint:]):
        if half:
            detections += detect_batch(detector, half)
    return detections


def _run_forward_pass(detector: Detector, requests: Sequence[ViewRequest], padding_count: int) -> list[Detections]:
    inputs = [render_view(request.image, request.view) for request in requests]
    padding = inputs[:1] * padding_count
    features = detector.encode(inputs + padding, test_time_norm=requests[0].view.test_time_norm)
    outputs = detector.detect(features.take_first(len(inputs)))

    detections = []
    for request, output in zip(requests, outputs, strict=True):
        height, width = request.image.shape
        upright_hw = request.view.orientation.get_upright_size((height, width))
        detections.append(request.view.to_frame(output.filter_valid()).clip_to_image(upright_hw))
    return detections
