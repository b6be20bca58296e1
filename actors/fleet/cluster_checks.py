"""The checks of `sonofleet doctor` that query the connected Ray cluster."""

from collections.abc import Iterator
from importlib import metadata

import ray

from actors.runtime.resources import get_free_nodes, get_node_selector
from actors.screening.pool import start_detector_pool
from actors.screening.supervisor import PoolConfig
from pipeline.core.errors import ClusterError, UnschedulableError
from pipeline.fleet.config import ResourceLimits, SiteConfig
from pipeline.fleet.health_checks import DETECTOR_FIX, run_check
from pipeline.fleet.placement import limit_nodes, plan_slots
from pipeline.fleet.summary import CheckResult

_VERSION_TIMEOUT_S = 60


def describe_cluster() -> str:
    """Return Ray's version and the cluster's free resources."""
    free_resources = ray.available_resources()
    cpus = free_resources.get("CPU", 0)
    gpus = free_resources.get("GPU", 0)
    return f"{ray.__version__}; free cores: {cpus:g}, free GPUs: {gpus:g}"


def check_site_nodes(site_label: str | None, limits: ResourceLimits) -> Iterator[CheckResult]:
    """Check that the site's nodes have the resources to screen, and one version of sonofleet."""
    yield run_check(
        "resources",
        lambda: _probe_resources(site_label, limits),
        "end the job that holds them, start a node, or lower `resources`",
    )
    yield run_check("versions", lambda: _probe_versions(site_label), "install the same sonofleet on every node")


def check_site_detectors(site: SiteConfig, site_name: str, site_label: str | None) -> CheckResult:
    """Start the detectors that a run would start, and run the site's classifier and every model on each."""

    def probe_detectors() -> str:
        models = site.load_models(site.load_audit_settings())
        config = PoolConfig(models.resolve_precision(site.settings), site.resources, site_label, site_name)
        with start_detector_pool(models, config) as pool:
            return "; ".join(sorted(pool.probe_detectors()))

    return run_check("detectors", probe_detectors, DETECTOR_FIX)


def _probe_resources(site_label: str | None, limits: ResourceLimits) -> str:
    nodes = get_free_nodes(site_label, shared_gpus=True)
    cpu_count = sum(node.cpu_count for node in nodes)
    gpu_count = sum(node.gpu_count for node in nodes)
    if limits.gpus and limits.gpus > gpu_count:
        raise UnschedulableError(f"`resources` requests {limits.gpus:g} GPUs, and {gpu_count} are free")
    slots = plan_slots(limit_nodes(nodes, limits.cores, limits.gpus), limits.actors)
    return f"free cores: {cpu_count}, free GPUs: {gpu_count}, detectors: {len(slots)}"


def _probe_versions(site_label: str | None) -> str:
    # A lambda is pickled by value, so it also runs on a node whose version of sonofleet lacks this module.
    read_version = ray.remote(lambda: metadata.version("sonofleet"))
    version_refs = [
        read_version.options(num_cpus=0, label_selector=get_node_selector(node.id)).remote()
        for node in get_free_nodes(site_label)
    ]
    versions = sorted(set(ray.get(version_refs, timeout=_VERSION_TIMEOUT_S)))
    if len(versions) > 1:
        raise ClusterError(f"its nodes have sonofleet {' and '.join(versions)}")
    return f"sonofleet {versions[0]} on every node"
