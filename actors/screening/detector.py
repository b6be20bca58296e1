"""The actor that holds a run's models on a GPU or on CPU cores."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from actors.runtime.remote_errors import capture_errors
from pipeline.core.geometry import FloatArray, GrayImage
from pipeline.core.records import FrameInfo
from pipeline.core.settings import Precision
from pipeline.inference.sharding import Shard
from pipeline.screening.fusion_stage import ShardOutput
from pipeline.screening.model_set import ModelSet
from pipeline.storage.site_log import configure_logging


@dataclass(frozen=True)
class DetectorOutput:
    """One detector's part of a batch."""

    shard_outputs: list[ShardOutput]
    duration_s: float


@dataclass(frozen=True)
class BatchOutput[T]:
    """The output for each frame of a batch, and the time that the batch spent in each stage."""

    frame_outputs: Sequence[T]
    stage_seconds: dict[str, float]


def list_batch_indices(shards: Sequence[Shard]) -> list[int]:
    """Return which frames of the batch `shards` need, in the order in which `DetectorActor.detect` takes them."""
    return sorted({shard.batch_index for shard in shards})


class DetectorActor:
    """Classifies and detects. Its methods import torch, because the coordinator also imports this module."""

    def __init__(self, models: ModelSet, precision: Precision, thread_count: int) -> None:
        configure_logging()
        self._models = models
        self._precision = precision
        self._thread_count = thread_count
        self._is_loaded = False

    def __repr__(self) -> str:
        return "classifies and detects"

    @capture_errors("loading the model")
    def ensure_ready(self) -> str:
        """Load the models on the first call, and return their device and dtype.

        Ray runs an actor's calls in order, so this also waits for the pending batches.
        """
        from pipeline.models.device import configure_cpu_threads
        from pipeline.screening.networks import LoadedNetworks

        if not self._is_loaded:
            configure_cpu_threads(self._thread_count)
            self._networks = LoadedNetworks(self._models, self._precision)
            self._is_loaded = True
        return self._networks.describe_device()

    @capture_errors("detection")
    def run_probe(self) -> None:
        """Run the loaded models on a blank image."""
        self._networks.run_probe()

    @capture_errors("classification")
    def classify(self, frames: Sequence[FrameInfo], *images: GrayImage) -> BatchOutput[FloatArray]:
        """Return the plane probabilities of each frame's panes."""
        start_time = time.monotonic()
        probabilities = self._networks.classify_frames(frames, images)
        return BatchOutput(probabilities, {"classify": time.monotonic() - start_time})

    @capture_errors("detection")
    def detect(self, plane: str | None, view_set: str, shards: Sequence[Shard], *images: GrayImage) -> DetectorOutput:
        """Run `shards` on `images`, which are separate arguments so that Ray fetches them from the object store."""
        from pipeline.screening.detection_stage import detect_shards

        start_time = time.monotonic()
        images_by_index = dict(zip(list_batch_indices(shards), images, strict=True))
        shard_outputs = detect_shards(self._networks.predictors[plane], images_by_index, shards, view_set)
        return DetectorOutput(shard_outputs, time.monotonic() - start_time)
