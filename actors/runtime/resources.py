"""Node labels and free resources, and placing actors by them."""

import math
import uuid
from typing import Any

import ray

from actors.runtime.private_api import get_available_resources_per_node
from pipeline.core.errors import ConfigError, UnschedulableError
from pipeline.fleet.placement import Node

SITE_LABEL = "site"
_NODE_ID_LABEL = "ray.io/node-id"


def get_site_selector(site_label: str | None) -> dict[str, str] | None:
    """Return the `label_selector` for a site's nodes, or None for any node."""
    return {SITE_LABEL: site_label} if site_label else None


def get_node_selector(node_id: str | None = None) -> dict[str, str]:
    """Return the `label_selector` for one node, by default the current one."""
    return {_NODE_ID_LABEL: node_id or get_current_node_id()}


def get_current_node_id() -> str:
    """Return the id of the node that this process runs on."""
    return str(ray.get_runtime_context().get_node_id())


def get_node_sites() -> dict[str, str | None]:
    """Return the site label of each live node, by node id."""
    return {node["NodeID"]: node["Labels"].get(SITE_LABEL) for node in ray.nodes() if node["Alive"]}


def get_free_nodes(site_label: str | None, *, shared_gpus: bool = False) -> list[Node]:
    """Return the unreserved resources of a site's nodes.

    Args:
        site_label: None on a cluster that has no site labels.
        shared_gpus: Whether a partly reserved GPU counts as free.

    Raises:
        ConfigError: If `site_label` is None but the cluster has sites.
        UnschedulableError: If no node has `site_label`. Ray would wait for one indefinitely.
    """
    node_sites = get_node_sites()
    site_names = sorted({name for name in node_sites.values() if name})
    site_list = ", ".join(site_names)
    if site_label is None and site_names:
        raise ConfigError(f"this cluster has sites ({site_list}); give --site, so that images stay at their site")
    if site_label is not None and site_label not in site_names:
        raise UnschedulableError(
            f"no node has the label {SITE_LABEL}={site_label}; the sites are: {site_list or 'none'}"
        )

    available_resources = get_available_resources_per_node()
    round_gpus = math.ceil if shared_gpus else math.floor
    nodes = []
    for node_id, node_site in node_sites.items():
        if node_site == site_label:
            resources = available_resources.get(node_id, {})
            nodes.append(Node(int(resources.get("CPU", 0)), round_gpus(resources.get("GPU", 0)), node_id))
    return nodes


def require_node_at_site(site_label: str | None) -> None:
    """Raise `ConfigError` unless this process runs on a node of the site, since it will handle the site's images."""
    get_free_nodes(site_label)
    if get_node_sites()[get_current_node_id()] != site_label:
        raise ConfigError(f"this command reads the images, so it must itself run on a node of site {site_label}")


def configure_actor(actor_class: type, name: str, **options: Any) -> Any:
    """Return `actor_class` with Ray options applied; call `.remote()` on it.

    Each actor gets a namespace of its own, so `name`, which the dashboard shows, need not be unique.
    """
    remote_class: Any = ray.remote(actor_class)
    return remote_class.options(name=name, namespace=uuid.uuid4().hex, **options)
