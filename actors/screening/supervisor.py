"""The lifecycle of a site's detector and fusion actors: placement, health checks and replacement."""

import itertools
import logging
import time
from dataclasses import dataclass, field
from typing import Any

import ray
import tenacity
from ray.exceptions import GetTimeoutError, RayError

from actors.runtime.remote_errors import unwrap_result
from actors.runtime.resources import configure_actor, get_free_nodes, get_node_selector, get_site_selector
from actors.screening.detector import DetectorActor
from actors.screening.fusion import FusionActor
from pipeline.core.errors import UnschedulableError, WorkerError
from pipeline.core.settings import Precision
from pipeline.fleet.config import ResourceLimits
from pipeline.fleet.placement import Slot, limit_nodes, plan_slots
from pipeline.screening.model_set import ModelSet

logger = logging.getLogger(__name__)

_START_TIMEOUT_S = 300
_SCHEDULING_TIMEOUT_S = 30
_SCHEDULING_POLL_INTERVAL_S = 0.2
# Ray releases a killed actor's resources asynchronously.
_RELEASE_TIMEOUT_S = 3
_RELEASE_POLL_INTERVAL_S = 0.05
_SCALE_UP_INTERVAL_S = 20
_MAX_RECOVERY_ROUNDS = 4


@dataclass(frozen=True)
class PoolConfig:
    """Where a site's detectors run.

    Attributes:
        precision: Numeric precision of the detectors.
        resources: Upper limits. By default, all that is free.
        site_label: If set, only nodes with this `site` label are used.
        site_name: Prefix of the actors' names.
        max_detectors: Caps the default number of detectors. `resources.actors` overrides it.
    """

    precision: Precision = "auto"
    resources: ResourceLimits = field(default_factory=ResourceLimits)
    site_label: str | None = None
    site_name: str = "local"
    max_detectors: int | None = None


class ActorSupervisor:
    """Starts the actors and replaces those that die. Not thread-safe: `DetectorPool` serializes the calls.

    Attributes:
        detector_slots: The resources of each live detector, by actor handle.
        fusion_actor: The handle of the fusion actor.
        devices: The device and dtype of the detectors. Empty until the first health check.
        replaced_count: Number of actors that have died.

    Raises:
        UnschedulableError: If the site has no free resources for 30 s.
    """

    def __init__(self, models: ModelSet, config: PoolConfig) -> None:
        self.detector_slots: dict[Any, Slot] = {}
        self.devices: set[str] = set()
        self.replaced_count = 0
        self._config = config
        self._models_ref = ray.put(models)
        self._assessors_ref = ray.put(models.create_assessors())
        self._detector_numbers = itertools.count(1)
        self._is_stopped = False
        self._next_scale_up_time = 0.0
        self._initial_free_cpus = _get_free_cpus()
        self._start_detectors(config.resources.actors, config.max_detectors, _SCHEDULING_TIMEOUT_S)
        self._target_detector_count = len(self.detector_slots)
        self.fusion_actor = self._start_fusion_actor()

    @property
    def is_health_check_due(self) -> bool:
        """True before the first health check, and periodically while detectors are missing."""
        return not self.devices or self._is_scale_up_due()

    def recover_actors(self) -> None:
        """Wait until every actor is loaded and idle, and replace dead ones as far as resources allow.

        Raises:
            WorkerError: If replacements die too, or the model cannot be loaded.
            UnschedulableError: If no detector is alive and none can be started.
        """
        for _ in range(_MAX_RECOVERY_ROUNDS):
            if self._is_stopped:
                raise WorkerError("the detector pool has been stopped")
            has_removed_actors = self._remove_dead_actors()
            has_added_detectors = self._scale_up(has_removed_actors)
            if not has_removed_actors and not has_added_detectors:
                return
        raise WorkerError("detector actors crash at start-up; check each node's sonofleet version and free memory")

    def stop_actors(self, *, wait_for_release: bool) -> None:
        """Kill all actors. With `wait_for_release`, wait until the next job would see their CPUs as free."""
        self._is_stopped = True
        for actor in (*self.detector_slots, self.fusion_actor):
            ray.kill(actor)
        deadline = time.monotonic() + _RELEASE_TIMEOUT_S
        while wait_for_release and time.monotonic() < deadline and _get_free_cpus() < self._initial_free_cpus:
            time.sleep(_RELEASE_POLL_INTERVAL_S)

    def _remove_dead_actors(self) -> bool:
        """Drop dead detectors and restart a dead fusion actor. Returns whether any actor was dead."""
        dead_actors = [actor for actor in (*self.detector_slots, self.fusion_actor) if not self._is_alive(actor)]
        for actor in dead_actors:
            ray.kill(actor)
            self.replaced_count += 1
            if actor in self.detector_slots:
                logger.warning("a detector actor died")
                del self.detector_slots[actor]
            else:
                logger.warning("the fusion actor died")
                self.fusion_actor = self._start_fusion_actor()
        return bool(dead_actors)

    def _is_alive(self, actor: Any) -> bool:
        try:
            device = unwrap_result(ray.get(actor.ensure_ready.remote(), timeout=_START_TIMEOUT_S))
        except GetTimeoutError:
            if not self.devices:
                raise UnschedulableError(f"the detectors did not start within {_START_TIMEOUT_S} s") from None
            return False
        except RayError:
            return False
        if actor in self.detector_slots:
            self.devices.add(device)
        return True

    def _is_scale_up_due(self) -> bool:
        return len(self.detector_slots) < self._target_detector_count and time.monotonic() > self._next_scale_up_time

    def _scale_up(self, has_removed_actors: bool) -> bool:
        """Start the missing detectors. Returns whether any was started."""
        live_count = len(self.detector_slots)
        missing_count = self._target_detector_count - live_count
        if self._is_stopped or not missing_count or not (has_removed_actors or self._is_scale_up_due()):
            return False
        if live_count:
            try:
                self._start_detectors(None, missing_count, _RELEASE_TIMEOUT_S if has_removed_actors else 0)
            except UnschedulableError:
                logger.info("continuing with %d of %d detectors", live_count, self._target_detector_count)
        else:
            self._start_detectors(None, missing_count, _SCHEDULING_TIMEOUT_S)
        self._next_scale_up_time = time.monotonic() + _SCALE_UP_INTERVAL_S
        return len(self.detector_slots) > live_count

    def _start_detectors(self, count: int | None, max_count: int | None, timeout_s: float) -> None:
        cpu_budget, gpu_budget = self._get_remaining_budget()
        # A budget below 1 shares one GPU with other sites.
        gpu_fraction = min(1, gpu_budget or 1)

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(UnschedulableError),
            stop=tenacity.stop_after_delay(timeout_s),
            wait=tenacity.wait_fixed(_SCHEDULING_POLL_INTERVAL_S),
            reraise=True,
        )
        def wait_for_slots() -> list[Slot]:
            nodes = get_free_nodes(self._config.site_label, shared_gpus=gpu_fraction < 1)
            return plan_slots(limit_nodes(nodes, cpu_budget, gpu_budget), count, max_count)

        # Largest first, so that small actors cannot fragment the node that a large one needs.
        for slot in sorted(wait_for_slots(), key=lambda slot: -slot.cpus):
            actor_class = configure_actor(
                DetectorActor,
                f"{self._config.site_name} detector {next(self._detector_numbers)}",
                num_cpus=slot.cpus,
                num_gpus=slot.gpus * gpu_fraction,
                label_selector=get_site_selector(self._config.site_label),
            )
            detector = actor_class.remote(self._models_ref, self._config.precision, slot.thread_count)
            # Not awaited, so that all detectors load their models concurrently.
            detector.ensure_ready.remote()
            self.detector_slots[detector] = slot

    def _get_remaining_budget(self) -> tuple[int | None, float | None]:
        """Return the CPUs and GPUs that the limits still allow. None means no limit."""
        limits = self._config.resources
        used_cpus = int(sum(slot.cpus for slot in self.detector_slots.values()))
        used_gpus = sum(slot.gpus for slot in self.detector_slots.values())
        cpu_budget = None if limits.cores is None else max(0, limits.cores - used_cpus)
        gpu_budget = None if limits.gpus is None else max(0, limits.gpus - used_gpus)
        return cpu_budget, gpu_budget

    def _start_fusion_actor(self) -> Any:
        # Fusion is a few percent of the work, so a reserved CPU would be idle.
        actor_class = configure_actor(
            FusionActor, f"{self._config.site_name} fusion", num_cpus=0, label_selector=get_node_selector()
        )
        return actor_class.remote(self._assessors_ref)


def _get_free_cpus() -> float:
    return float(ray.available_resources().get("CPU", 0))
