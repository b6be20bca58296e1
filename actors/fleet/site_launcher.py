"""Start and supervise site actors on the connected Ray cluster."""

import logging
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from actors.fleet.site import SiteActor
from actors.fleet.task import SiteResult, SiteTask
from actors.runtime.resources import SITE_LABEL, configure_actor, get_free_nodes, get_node_selector, get_node_sites
from actors.screening.metrics import SiteMetrics
from pipeline.core.errors import UnschedulableError, WorkerError
from pipeline.fleet.config import ResourceLimits, SiteConfig
from pipeline.fleet.placement import divide_resources, sort_nodes_by_capacity
from pipeline.fleet.summary import SiteSummary

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_START_TIMEOUT_S = 120
_EXIT_TIMEOUT_S = 10


class SiteLauncher:
    """Runs tasks in site actors. `run_task` may be called from one thread per site.

    Args:
        max_concurrent_sites: Further calls of `run_task` wait until a site ends.
        single_machine: Whether Ray is embedded. Its sites share the machine equally, and have no node labels.
    """

    def __init__(self, max_concurrent_sites: int, *, single_machine: bool) -> None:
        self._max_concurrent_sites = max_concurrent_sites
        self._single_machine = single_machine
        self._semaphore = threading.Semaphore(max_concurrent_sites)
        # Ray exports a gauge only while its object exists.
        self._metrics: list[SiteMetrics] = []

    def run_task(self, site_name: str, site: SiteConfig, task: SiteTask) -> SiteResult:
        """Run `task` on one of the site's nodes, for up to the site's timeout.

        A site actor that dies, alone or with its node, is restarted, and resumes from the stored results.

        Raises:
            UnschedulableError: If no node has ever had the site's label.
            WorkerError: If the site actor dies on every attempt.
        """
        with self._semaphore:
            site = site.model_copy(update={"resources": self._get_resource_limits(site)})
            return self._run_with_restarts(site_name, site, task)

    def record_end_metrics(self, result: SiteResult) -> None:
        """Export how a screening run ended. The coordinator does this, since a site that is down cannot."""
        metrics = SiteMetrics(result.site_name)
        metrics.record_end(result.summary)
        self._metrics.append(metrics)

    def _get_resource_limits(self, site: SiteConfig) -> ResourceLimits:
        """On one machine, a limit that the site does not set is an equal part of the machine."""
        limits = site.resources
        if not self._single_machine or self._max_concurrent_sites == 1:
            return limits
        totals = ray.cluster_resources()
        cpus, gpus = divide_resources(int(totals["CPU"]), totals.get("GPU", 0), self._max_concurrent_sites)
        return ResourceLimits(
            cores=limits.cores or cpus, gpus=gpus if limits.gpus is None else limits.gpus, actors=limits.actors
        )

    def _get_site_label(self, site_name: str, site: SiteConfig) -> str | None:
        """Return the value of the `site` label that selects the site's nodes, or None if every node is the site's."""
        if self._single_machine:
            return None
        if site.cluster == "here" and not any(get_node_sites().values()):
            return None
        return site_name

    def _run_with_restarts(self, site_name: str, site: SiteConfig, task: SiteTask) -> SiteResult:
        site_label = self._get_site_label(site_name, site)
        deadline = time.monotonic() + site.timeout_s
        failed_node_ids: set[str] = set()
        for _ in range(_MAX_ATTEMPTS):
            try:
                node_id = _select_node(site_label, failed_node_ids)
            except UnschedulableError:
                if not failed_node_ids and not _has_registered_node(site_name):
                    raise
                return SiteResult(site_name, SiteSummary(state="down", error_message="all of its nodes are dead"))

            actor_class = configure_actor(
                SiteActor, f"{site_name} coordinator", num_cpus=0, label_selector=get_node_selector(node_id)
            )
            actor = actor_class.remote(site_name, site, site_label, single_machine=self._single_machine)
            try:
                return _run_in_actor(actor, task, deadline)
            except RayError as error:
                if isinstance(error, GetTimeoutError) and time.monotonic() >= deadline:
                    message = f"stopped after {site.timeout_minutes:g} minutes; completed results are saved"
                    return SiteResult(site_name, SiteSummary(state="timed out", error_message=message))
                logger.warning("the actor of site %s failed on node %s", site_name, node_id, exc_info=True)
                failed_node_ids.add(node_id)
            finally:
                ray.kill(actor)
        raise WorkerError(
            f"the site actor died {_MAX_ATTEMPTS} times; check its nodes' memory and their version of sonofleet"
        )


def _select_node(site_label: str | None, failed_node_ids: Collection[str]) -> str:
    """Return the id of the site's highest-capacity node.

    Ray takes several seconds to declare a node dead, so nodes on which an attempt failed are the last choice.
    """
    nodes = sort_nodes_by_capacity(get_free_nodes(site_label))
    return min(nodes, key=lambda node: node.id in failed_node_ids).id


def _has_registered_node(site_name: str) -> bool:
    """Whether any node, alive or dead, has the site's label."""
    return any(node["Labels"].get(SITE_LABEL) == site_name for node in ray.nodes())


def _run_in_actor(actor: Any, task: SiteTask, deadline: float) -> SiteResult:
    """Wait for the actor to start, run the task and exit. `deadline` is a `time.monotonic()` value."""
    ray.get(actor.__ray_ready__.remote(), timeout=min(_START_TIMEOUT_S, _get_remaining_s(deadline)))
    result: SiteResult = ray.get(actor.run_task.remote(task), timeout=_get_remaining_s(deadline))
    # Unlike `ray.kill`, a graceful exit flushes the last metrics.
    with suppress(RayError):
        ray.get(actor.__ray_terminate__.remote(), timeout=_EXIT_TIMEOUT_S)
    return result


def _get_remaining_s(deadline: float) -> float:
    return max(0, deadline - time.monotonic())
