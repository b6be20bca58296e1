"""Run the screening flow on Ray: start the actors that a run needs, and publish its progress."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

from actors.screening.metrics import SiteMetrics
from actors.screening.pool import DetectorPool, start_detector_pool
from actors.screening.reader import start_reader_pool
from actors.screening.supervisor import PoolConfig
from pipeline.core.records import FileResult
from pipeline.fleet.config import ResourceLimits
from pipeline.results.run import ScreeningRun
from pipeline.screening.model_set import ModelSet

logger = logging.getLogger(__name__)

_CPU_DETECTORS_PER_READER = 4
_READERS_PER_GPU = 4
_MAX_READERS = 16


def start_pool_for_run(
    run: ScreeningRun, models: ModelSet, resources: ResourceLimits, site_label: str | None, site_name: str
) -> AbstractContextManager[DetectorPool]:
    """Start the detector pool for `run`, whose configuration names `models`. `PoolConfig` explains the arguments."""
    precision = models.resolve_precision(run.config.settings)
    pool_config = PoolConfig(precision, resources, site_label, site_name, run.max_useful_detectors)
    return start_detector_pool(models, pool_config, wait_for_release=False)


def screen_with_actors(
    run: ScreeningRun,
    models: ModelSet,
    *,
    resources: ResourceLimits,
    site_label: str | None,
    site_name: str,
    metrics: SiteMetrics,
) -> Iterator[FileResult]:
    """Screen the pending files of `run` on a new pool. No actor is started if no file needs decoding."""
    if run.readable_files:
        with start_pool_for_run(run, models, resources, site_label, site_name) as pool:
            yield from screen_with_pool(run, pool, metrics)
    else:
        yield from run.record_listing_errors()
        metrics.record_progress(run)


def screen_with_pool(run: ScreeningRun, pool: DetectorPool, metrics: SiteMetrics | None = None) -> Iterator[FileResult]:
    """Screen the pending files of `run` on an existing pool, and yield each result once it is recorded."""
    reader_count = _choose_reader_count(run, pool)
    logger.info("using %d detectors and %d readers", pool.detector_count, reader_count)
    remaining_count = len(run.pending_files)
    with start_reader_pool(reader_count, run.source, pool.config.site_name) as readers:
        for results in run.screen(readers, pool):
            remaining_count -= len(results)
            if metrics:
                metrics.record_progress(run, pool, remaining_count, readers.read_seconds)
            yield from results


def _choose_reader_count(run: ScreeningRun, pool: DetectorPool) -> int:
    if pool.uses_gpus:
        reader_count = pool.detector_count * _READERS_PER_GPU
    else:
        reader_count = math.ceil(pool.detector_count / _CPU_DETECTORS_PER_READER)
    if run.source.is_remote:
        # Readers spend much of their time waiting for the network.
        reader_count *= 2
    return max(1, min(reader_count, _MAX_READERS, pool.max_batches_in_flight, len(run.readable_files)))
