"""The actor that reduces the detectors' outputs to fused boxes and a verdict for each frame."""

import time
from collections.abc import Mapping, Sequence

from actors.runtime.remote_errors import RemoteError, capture_errors, unwrap_result
from actors.screening.detector import BatchOutput, DetectorOutput
from pipeline.core.errors import InputError
from pipeline.core.records import FrameInfo, FrameResult
from pipeline.core.settings import FusionName
from pipeline.screening.frame import FrameAssessor
from pipeline.screening.fusion_stage import assess_batch
from pipeline.storage.site_log import configure_logging


class FusionActor:
    """Runs the fusion stage."""

    def __init__(self, assessors: Mapping[str | None, FrameAssessor]) -> None:
        configure_logging()
        self._assessors = assessors

    def __repr__(self) -> str:
        return "T³A fusion"

    def ensure_ready(self) -> str:
        """Return the device, once the pending batches are done."""
        return "cpu"

    @capture_errors("fusion")
    def reduce(
        self,
        plane: str | None,
        fusion: FusionName,
        frames: Sequence[FrameInfo],
        *detector_results: DetectorOutput | RemoteError,
    ) -> BatchOutput[FrameResult | InputError]:
        """Fuse and assess a batch. Ray passes `detector_results` directly from the detectors."""
        start_time = time.monotonic()
        detector_outputs = [unwrap_result(result) for result in detector_results]
        shard_outputs = [item for output in detector_outputs for item in output.shard_outputs]
        frame_results = assess_batch(self._assessors[plane], frames, shard_outputs, fusion)
        detection_s = sum(output.duration_s for output in detector_outputs)
        return BatchOutput(frame_results, {"detect": detection_s, "fuse": time.monotonic() - start_time})
