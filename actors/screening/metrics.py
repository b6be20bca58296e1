"""A site's Prometheus metrics. All are gauges of the latest run, because each run is a new process."""

import time
from collections.abc import Collection, Sequence

from ray.util.metrics import Gauge

from actors.screening.pool import DetectorPool
from pipeline.core.planes import STANDARD_PLANES
from pipeline.core.records import VERDICTS_WORST_FIRST
from pipeline.fleet.exam_counts import ExamCounts, PlaneCounts
from pipeline.fleet.summary import SiteSummary
from pipeline.results.drift import DriftAlert
from pipeline.results.run import ScreeningRun

# The description of each gauge, and its labels besides `site`.
_GAUGE_DEFINITIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "files": ("Files of the latest run, by status", ("status",)),
    "scans": ("Screened files of the latest run, by verdict", ("verdict",)),
    "scans_ungraded": ("Screened files of the latest run that show no graded plane", ()),
    "exams": ("Exams in the site's results, by status", ("status",)),
    "exams_updated": ("Exams that the latest run added or changed, by status", ("status",)),
    "exams_requiring_plane": ("Exams in the site's results that require a plane", ("plane",)),
    "exams_missing_plane": ("Exams in the site's results that lack a required plane", ("plane",)),
    "files_waiting": ("Files that the run has yet to finish", ()),
    "queue_depth": ("Files between reading and storing", ()),
    "stage_seconds": ("Seconds that the run has spent in a stage, over all actors", ("stage",)),
    "detectors": ("Live detector actors", ()),
    "actors_replaced": ("Actors that died during the run", ()),
    "model_used_at": ("When a model last screened, in Unix time", ("model",)),
    "plane_model_used_at": ("When a model last graded a plane in a routed run, in Unix time", ("plane", "model")),
    "drift": ("1 if the scanner has drifted from its own baseline", ("scanner",)),
    "plane_drift": ("1 if the scanner's images of a plane have drifted from their baseline", ("scanner", "plane")),
    "run_finished": ("1 if the latest run completed", ()),
    "finished_at": ("When a run last completed, in Unix time", ()),
}
_UPDATE_INTERVAL_S = 1


class SiteMetrics:
    """Publishes through Ray's metrics API, which adds the prefix `ray_`."""

    def __init__(self, site_name: str) -> None:
        self._site_name = site_name
        self._last_update_time = 0.0
        self._gauges = {
            name: Gauge(f"sonofleet_{name}", description, ("site", *labels))
            for name, (description, labels) in _GAUGE_DEFINITIONS.items()
        }

    def record_progress(
        self, run: ScreeningRun, pool: DetectorPool | None = None, remaining_count: int = 0, read_seconds: float = 0
    ) -> None:
        """Publish a run's counts and timings, at most once a second while `remaining_count` files are left."""
        if remaining_count and time.monotonic() < self._last_update_time + _UPDATE_INTERVAL_S:
            return
        self._last_update_time = time.monotonic()
        counts = run.counts
        self._set_gauge("files", counts.screened, status="ok")
        self._set_gauge("files", counts.unchanged, status="unchanged")
        self._set_gauge("files", counts.skipped.total(), status="skipped")
        self._set_gauge("files", counts.failed.total(), status="failed")
        for verdict in VERDICTS_WORST_FIRST:
            self._set_gauge("scans", counts.verdicts[verdict], verdict=verdict)
        self._set_gauge("scans_ungraded", counts.ungraded.total())
        self._set_gauge("stage_seconds", read_seconds, stage="read")
        for stage in ("classify", "detect", "fuse"):
            self._set_gauge("stage_seconds", pool.stage_seconds[stage] if pool else 0, stage=stage)
        self._set_gauge("stage_seconds", run.store_seconds, stage="store")
        max_files_in_flight = pool.batch_size * pool.max_batches_in_flight if pool else 0
        self._set_gauge("files_waiting", remaining_count)
        self._set_gauge("queue_depth", min(remaining_count, max_files_in_flight))
        self._set_gauge("detectors", pool.detector_count if pool else 0)
        self._set_gauge("actors_replaced", pool.replaced_actor_count if pool else 0)
        for config in run.config.list_configs():
            self._set_gauge("model_used_at", time.time(), model=config.model_id)
        for plane, config in run.config.graders.items():
            self._set_gauge("plane_model_used_at", time.time(), plane=plane, model=config.model_id)

    def record_exams(self, counts: ExamCounts) -> None:
        """Publish a site's exam counts. Zeros are included, since queries fall back on a series' last value."""
        for name, status_counts in (("exams", counts.stored), ("exams_updated", counts.updated)):
            for status, count in status_counts.to_dict().items():
                self._set_gauge(name, count, status=status)
        for plane in STANDARD_PLANES:
            plane_counts = counts.planes.get(plane, PlaneCounts())
            self._set_gauge("exams_requiring_plane", plane_counts.required, plane=plane)
            self._set_gauge("exams_missing_plane", plane_counts.missing, plane=plane)

    def record_drift(self, scanner_ids: Collection[str], planes: Collection[str], alerts: Sequence[DriftAlert]) -> None:
        """Publish whether each of `scanner_ids` has a drift alert: in any plane, and in each of `planes`."""
        for scanner_id in scanner_ids:
            drifting_planes = {alert.plane for alert in alerts if alert.scanner_id == scanner_id}
            self._set_gauge("drift", bool(drifting_planes), scanner=scanner_id)
            for plane in planes:
                self._set_gauge("plane_drift", plane in drifting_planes, scanner=scanner_id, plane=plane)

    def record_end(self, summary: SiteSummary) -> None:
        """Publish whether the site's run completed."""
        self._set_gauge("run_finished", summary.is_finished)
        if summary.is_finished:
            self._set_gauge("finished_at", time.time())

    def _set_gauge(self, name: str, value: float, **labels: str) -> None:
        self._gauges[name].set(float(value), {"site": self._site_name, **labels})
