"""The fleet coordinator: it runs a task at all sites concurrently, and receives only their summaries."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from actors.fleet.dedicated_cluster import run_on_dedicated_cluster
from actors.fleet.task import SiteResult, SiteTask
from actors.runtime.cluster import connect_to_ray
from pipeline.fleet.config import DedicatedCluster, FleetConfig
from pipeline.fleet.summary import SiteSummary

if TYPE_CHECKING:
    from actors.fleet.site_launcher import SiteLauncher

logger = logging.getLogger(__name__)

# Each running site holds at least one copy of torch in memory.
_MAX_CONCURRENT_SITES_PER_MACHINE = 6


def run_fleet(fleet: FleetConfig, task: SiteTask, ray_address: str | None) -> Iterator[SiteResult]:
    """Run `task` at every site, and yield each site's result as it ends. A site that fails stops no other.

    Args:
        fleet: The sites.
        task: The command to run.
        ray_address: The cluster for sites without a dedicated one. If None, they run on an embedded Ray.

    Raises:
        ClusterError: If that cluster is needed, and cannot be started or reached.
    """
    attached_site_count = sum(not site.has_dedicated_cluster for site in fleet.sites.values())
    results: queue.SimpleQueue[SiteResult] = queue.SimpleQueue()
    with ExitStack() as stack:
        if attached_site_count:
            launcher = stack.enter_context(_open_site_launcher(attached_site_count, ray_address))
        for name, site in fleet.sites.items():
            if isinstance(site.cluster, DedicatedCluster):
                run_site = partial(run_on_dedicated_cluster, name, site, site.cluster, task)
            else:
                run_site = partial(launcher.run_task, name, site, task)
            # Daemon threads, unlike an executor's, do not delay the exit after Ctrl-C.
            threading.Thread(target=_collect_result, args=(name, run_site, results), daemon=True).start()
        for _ in fleet.sites:
            result = results.get()
            if task.name == "screen" and not fleet.sites[result.site_name].has_dedicated_cluster:
                launcher.record_end_metrics(result)
            yield result


@contextmanager
def _open_site_launcher(site_count: int, ray_address: str | None) -> Iterator["SiteLauncher"]:
    """Connect to Ray, and yield a launcher for `site_count` sites."""
    single_machine = not ray_address
    max_concurrent_sites = site_count
    logical_cpu_count = None
    if single_machine:
        max_concurrent_sites = min(site_count, _MAX_CONCURRENT_SITES_PER_MACHINE)
        if max_concurrent_sites > (os.cpu_count() or 1):
            # Oversubscribe the cores, so that each running site still gets a detector.
            logical_cpu_count = max_concurrent_sites
    with connect_to_ray(ray_address, logical_cpu_count):
        from actors.fleet.site_launcher import SiteLauncher  # Imports Ray, which reads the environment just set.

        yield SiteLauncher(max_concurrent_sites, single_machine=single_machine)


def _collect_result(site_name: str, run_site: Callable[[], SiteResult], results: queue.SimpleQueue[SiteResult]) -> None:
    """Put exactly one result on `results`, even if `run_site` raises."""
    try:
        result = run_site()
    except Exception as error:
        logger.warning("the task at site %s failed", site_name, exc_info=True)
        result = SiteResult(site_name, SiteSummary.from_error(error))
    results.put(result)
