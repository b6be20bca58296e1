"""The detection stage: run one detector's shards of a batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pipeline.core.errors import (
    ErrorCode,
    InputError,
    attach_traceback,
    create_device_error,
    create_internal_input_error,
)
from pipeline.core.geometry import GrayImage, crop_image
from pipeline.inference.predictor import Predictor
from pipeline.inference.sharding import Shard
from pipeline.inference.views import ViewDetections
from pipeline.screening.fusion_stage import ShardOutput

PROBE_IMAGE_HW = (64, 64)


def detect_shards(
    predictor: Predictor, images: Mapping[int, GrayImage], shards: Sequence[Shard], view_set: str
) -> list[ShardOutput]:
    """Run the TTA policies of `shards` in step.

    If that raises an exception, the detector is tested on a blank image. A detector that fails that too is broken,
    and `DeviceError` is raised. Otherwise the shards are retried one by one, and those that fail get an `InputError`.

    Args:
        predictor: The model.
        images: Whole frames, by `Shard.batch_index`.
        shards: From `plan_shards`.
        view_set: Name of the TTA policy that the shards were planned for.
    """

    def run_policies(selected_shards: Sequence[Shard]) -> list[ViewDetections]:
        panes = [crop_image(images[shard.batch_index], shard.pane) for shard in selected_shards]
        policies = [shard.create_policy(view_set, predictor.manifest) for shard in selected_shards]
        return predictor.run_policies(panes, policies)

    def retry_shard(shard: Shard) -> ViewDetections | InputError:
        try:
            return run_policies([shard])[0]
        except torch.OutOfMemoryError as error:
            input_error = InputError("one view does not fit in GPU memory", code=ErrorCode.OUT_OF_MEMORY)
            return attach_traceback(input_error, error)
        except Exception as error:
            probe_detector(predictor)
            return create_internal_input_error("detection", error)

    try:
        return list(zip(shards, run_policies(shards), strict=True))
    except Exception:
        # Handled below: inside this block, the traceback still references the failed batch's tensors.
        pass
    probe_detector(predictor)
    return [(shard, retry_shard(shard)) for shard in shards]


def probe_detector(predictor: Predictor) -> None:
    """Run one blank view.

    Raises:
        DeviceError: If the detector cannot run on its device, as when torch has no kernel for the GPU.
    """
    try:
        predictor.detect_with_tta([np.zeros(PROBE_IMAGE_HW, np.uint8)], "single")
    except Exception as error:
        raise create_device_error("the detector", predictor.device.type, error) from error
