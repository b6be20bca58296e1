"""`DetectorPool`: the `Screener` that runs on a site's detector and fusion actors."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from actors.runtime.remote_errors import unwrap_result
from actors.runtime.resources import require_node_at_site
from actors.screening.detector import BatchOutput, list_batch_indices
from actors.screening.supervisor import ActorSupervisor, PoolConfig
from pipeline.core.errors import ErrorCode, InputError, WorkerError
from pipeline.core.geometry import FloatArray
from pipeline.core.records import FrameResult
from pipeline.core.settings import FusionName, get_frame_batch_size
from pipeline.inference.sharding import plan_shards
from pipeline.screening.interfaces import DecodedFrame
from pipeline.screening.model_set import ModelSet

logger = logging.getLogger(__name__)

# Enough that a detector never waits while another batch is read, fused or stored.
_BATCHES_PER_CPU_DETECTOR = 3
_BATCHES_PER_GPU_DETECTOR = 4
# About the size of the classifier's input, for load balancing.
_CLASSIFICATION_PIXELS_PER_FRAME = 30_000
_ISOLATED_ATTEMPTS = 2
# The pool is stalled if no batch finishes for this long, plus the time that its largest call takes at the minimum rate.
_STALL_TIMEOUT_S = 300
_MIN_PIXELS_PER_SECOND = 20_000
_STALL_POLL_INTERVAL_S = 2
_MAX_CONSECUTIVE_CRASHING_FRAMES = 5


@dataclass(frozen=True)
class _Stage:
    """A kind of work that the actors do on a batch.

    Attributes:
        submit: Starts the actor calls of one batch, and returns the reference of its `BatchOutput`.
        resets_crash_count: Whether a finished batch ends a series of crashing frames.
    """

    submit: Callable[[Sequence[DecodedFrame]], ray.ObjectRef]
    resets_crash_count: bool


class DetectorPool:
    """Shards batches of frames over the detectors, and retries those that a crashed actor lost. Thread-safe.

    Attributes:
        stage_seconds: Time spent in each stage, summed over the actors.
    """

    def __init__(self, models: ModelSet, config: PoolConfig) -> None:
        require_node_at_site(config.site_label)
        self.models = models
        self.router = models.router
        self.config = config
        self.stage_seconds: Counter[str] = Counter()
        self._supervisor = ActorSupervisor(models, config)
        # Unfinished detector calls, each with its actor and its pixel count.
        self._pending_calls: dict[ray.ObjectRef, tuple[Any, int]] = {}
        # Held for each submission and for a whole retry, so that a retried frame runs in isolation.
        self._lock = threading.RLock()
        self._consecutive_crash_count = 0
        self._last_progress_time = time.monotonic()

    @property
    def detector_count(self) -> int:
        return len(self._supervisor.detector_slots)

    @property
    def replaced_actor_count(self) -> int:
        return self._supervisor.replaced_count

    @property
    def uses_gpus(self) -> bool:
        return any(slot.gpus for slot in list(self._supervisor.detector_slots.values()))

    @property
    def batch_size(self) -> int:
        return get_frame_batch_size(on_gpu=self.uses_gpus)

    @property
    def max_batches_in_flight(self) -> int:
        batches_per_detector = _BATCHES_PER_GPU_DETECTOR if self.uses_gpus else _BATCHES_PER_CPU_DETECTOR
        # The count is 0 while another thread replaces the only detector.
        return batches_per_detector * max(1, self.detector_count)

    def wait_until_ready(self) -> set[str]:
        """Wait until every detector has loaded the models, and return their devices and dtypes."""
        with self._lock:
            if not self._supervisor.devices:
                self._recover_actors()
            return self._supervisor.devices

    def probe_detectors(self) -> set[str]:
        """Run every detector on a blank image, and return their devices and dtypes.

        Raises:
            DeviceError: If one cannot run on its device.
        """
        devices = self.wait_until_ready()
        probe_refs = [detector.run_probe.remote() for detector in self._supervisor.detector_slots]
        for result in ray.get(probe_refs, timeout=_STALL_TIMEOUT_S):
            unwrap_result(result)
        return devices

    def classify_frames(self, frames: Iterable[DecodedFrame]) -> Iterator[FloatArray | InputError]:
        """See `Screener.classify_frames` and `_run_batches`."""
        # A classifier that works must not hide detectors that crash on every frame.
        return self._run_batches(frames, _Stage(self._submit_classification, resets_crash_count=False))

    def grade_frames(
        self, frames: Iterable[DecodedFrame], plane: str | None, view_set: str, fusion: FusionName
    ) -> Iterator[FrameResult | InputError]:
        """See `Screener.grade_frames` and `_run_batches`."""
        submit = partial(self._submit_detection, plane, view_set, fusion)
        return self._run_batches(frames, _Stage(submit, resets_crash_count=True))

    def close(self, *, wait_for_release: bool) -> None:
        """See `ActorSupervisor.stop_actors`."""
        self._supervisor.stop_actors(wait_for_release=wait_for_release)

    def _run_batches(self, frames: Iterable[DecodedFrame], stage: _Stage) -> Iterator[Any]:
        """Yield each frame's output. Its image should be an object reference, so that it is copied only once.

        Raises:
            DeviceError: If the networks cannot run on any image.
            WorkerError: If the actors crash or hang on many frames in a row.
        """
        in_flight: deque[tuple[Sequence[DecodedFrame], ray.ObjectRef]] = deque()
        for batch in batched(frames, self.batch_size):
            in_flight.append((batch, self._submit_batch(batch, stage)))
            if len(in_flight) >= self.max_batches_in_flight:
                yield from self._collect_batch(*in_flight.popleft(), stage)
        for pending_batch, output_ref in in_flight:
            yield from self._collect_batch(pending_batch, output_ref, stage)

    def _submit_batch(self, frames: Sequence[DecodedFrame], stage: _Stage) -> ray.ObjectRef:
        with self._lock:
            if self._supervisor.is_health_check_due:
                self._recover_actors()
            return stage.submit(frames)

    def _submit_classification(self, frames: Sequence[DecodedFrame]) -> ray.ObjectRef:
        """Send the batch to the detector actor with the smallest backlog."""
        backlogs = self._get_backlogs()
        detector = min(backlogs, key=backlogs.__getitem__)
        output_ref = detector.classify.remote([frame.info for frame in frames], *(frame.image for frame in frames))
        self._pending_calls[output_ref] = (detector, _CLASSIFICATION_PIXELS_PER_FRAME * len(frames))
        return output_ref

    def _submit_detection(
        self, plane: str | None, view_set: str, fusion: FusionName, frames: Sequence[DecodedFrame]
    ) -> ray.ObjectRef:
        """Send shards to the detectors, and their outputs to the fusion actor."""
        frame_infos = [frame.info for frame in frames]
        backlogs = self._get_backlogs()
        manifest = self.models.graders[plane].model.manifest
        shards_per_detector = plan_shards(frame_infos, view_set, manifest, list(backlogs.values()))
        detector_refs = []
        for detector, shards in zip(backlogs, shards_per_detector, strict=True):
            if shards:
                images = [frames[index].image for index in list_batch_indices(shards)]
                detector_ref = detector.detect.remote(plane, view_set, shards, *images)
                self._pending_calls[detector_ref] = (detector, sum(shard.pixel_count for shard in shards))
                detector_refs.append(detector_ref)
        return self._supervisor.fusion_actor.reduce.remote(plane, fusion, frame_infos, *detector_refs)

    def _get_backlogs(self) -> dict[Any, int]:
        """Return the pixels that each detector has yet to process, so that a slower one is given less."""
        pending_refs = list(self._pending_calls)
        finished_refs, _ = ray.wait(pending_refs, num_returns=len(pending_refs), timeout=0, fetch_local=False)
        for detector_ref in finished_refs:
            del self._pending_calls[detector_ref]
        backlogs = dict.fromkeys(self._supervisor.detector_slots, 0)
        for detector, pixel_count in self._pending_calls.values():
            backlogs[detector] += pixel_count
        return backlogs

    def _collect_batch(self, frames: Sequence[DecodedFrame], output_ref: ray.ObjectRef, stage: _Stage) -> Sequence[Any]:
        try:
            return self._get_frame_outputs(output_ref, stage)
        except RayError as error:
            logger.info("retrying %d frames in isolation after %s", len(frames), type(error).__name__)
        # The cause of the crash may be a frame of this batch, a frame of another batch, or neither.
        with self._lock:
            return [self._retry_frame(frame, stage) for frame in frames]

    def _retry_frame(self, frame: DecodedFrame, stage: _Stage) -> Any:
        has_timed_out = False
        for attempt in range(1, _ISOLATED_ATTEMPTS + 1):
            self._recover_actors()
            try:
                [frame_output] = self._get_frame_outputs(self._submit_batch([frame], stage), stage)
                return frame_output
            except RayError as error:
                has_timed_out = isinstance(error, GetTimeoutError)
                logger.warning("an actor crashed or hung on an isolated frame, attempt %d", attempt, exc_info=True)
        self._consecutive_crash_count += 1
        if self._consecutive_crash_count >= _MAX_CONSECUTIVE_CRASHING_FRAMES:
            raise WorkerError(
                f"detector actors crashed or hung on {self._consecutive_crash_count} consecutive frames;"
                " completed results are saved, rerun to resume"
            )
        self._recover_actors()
        if has_timed_out:
            return InputError("detection timed out", code=ErrorCode.DETECTOR_TIMEOUT)
        return InputError("the detector crashes on this file", code=ErrorCode.DETECTOR_CRASHED)

    def _get_frame_outputs(self, output_ref: ray.ObjectRef, stage: _Stage) -> Sequence[Any]:
        output: BatchOutput[Any] = unwrap_result(self._wait_for_output(output_ref))
        self._last_progress_time = time.monotonic()
        self.stage_seconds.update(output.stage_seconds)
        if stage.resets_crash_count:
            self._consecutive_crash_count = 0
        return output.frame_outputs

    def _wait_for_output(self, output_ref: ray.ObjectRef) -> Any:
        """Like `ray.get`, but if the pool stalls, kill its busy actors and raise `GetTimeoutError`."""
        start_time = time.monotonic()
        while True:
            try:
                return ray.get(output_ref, timeout=_STALL_POLL_INTERVAL_S)
            except GetTimeoutError:
                # A copy, since another thread may hold the lock for a whole retry.
                pending_calls = dict(self._pending_calls)
                max_pixel_count = max((pixel_count for _, pixel_count in pending_calls.values()), default=0)
                timeout_s = _STALL_TIMEOUT_S + max_pixel_count / _MIN_PIXELS_PER_SECOND
                if time.monotonic() - max(start_time, self._last_progress_time) > timeout_s:
                    logger.warning("no batch finished within %.0f s", timeout_s)
                    self._last_progress_time = time.monotonic()
                    self._kill_busy_actors(pending_calls)
                    raise

    def _kill_busy_actors(self, pending_calls: dict[ray.ObjectRef, tuple[Any, int]]) -> None:
        """Kill the detectors that have unfinished calls. If there are none, the fusion actor is the one that hangs."""
        refs = list(pending_calls)
        _, unfinished_refs = ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)
        busy_detectors = {pending_calls[ref][0] for ref in unfinished_refs}
        for actor in busy_detectors or [self._supervisor.fusion_actor]:
            ray.kill(actor)

    def _recover_actors(self) -> None:
        # Recovery waits until every actor is idle or dead.
        self._pending_calls.clear()
        self._supervisor.recover_actors()


@contextmanager
def start_detector_pool(
    models: ModelSet, config: PoolConfig, *, wait_for_release: bool = True
) -> Iterator[DetectorPool]:
    """Run a pool until exit. Disable `wait_for_release` if nothing will need the pool's CPUs afterwards."""
    pool = DetectorPool(models, config)
    try:
        yield pool
    finally:
        pool.close(wait_for_release=wait_for_release)
