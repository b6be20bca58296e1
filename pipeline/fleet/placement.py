"""Plan how many detector actors or training workers to start, and the resources that each reserves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.errors import UnschedulableError

# Single-threaded detectors have the highest throughput per core, but each holds its own copy of torch in memory.
MAX_CPU_SLOTS_PER_NODE = 8
# Ray accounts for fractional resources in units of 1/10,000.
_RAY_RESOURCE_SCALE = 10_000


@dataclass(frozen=True)
class Node:
    """The free resources of one Ray node."""

    cpu_count: int
    gpu_count: int = 0
    id: str = ""


@dataclass(frozen=True)
class Slot:
    """The resources that one actor reserves. Each amount is an integer or a fraction below one."""

    cpus: float
    gpus: float

    @property
    def thread_count(self) -> int:
        """The number of torch threads for the actor."""
        return max(1, int(self.cpus))


def plan_slots(nodes: Sequence[Node], count: int | None = None, max_count: int | None = None) -> list[Slot]:
    """Plan one slot per free GPU or, if there is none, one per free core.

    Args:
        nodes: The nodes that may be used.
        count: The exact number of slots. Slots share cores and GPUs if it exceeds the capacity.
        max_count: An upper limit on the default number of slots. Ignored if `count` is set.

    Returns:
        The slots, in the order of their nodes. A node's resources are divided equally among its slots.

    Raises:
        UnschedulableError: No node has a free core.
    """
    use_gpus = any(node.gpu_count and node.cpu_count for node in nodes)
    capacities = [_get_slot_capacity(node, use_gpus) for node in nodes]
    total_capacity = sum(capacities)
    if not total_capacity:
        raise UnschedulableError("the Ray cluster has no free core")
    if not count:
        count = min(total_capacity, max_count or total_capacity)

    slots = []
    for node, slot_count in zip(nodes, _distribute_slots(count, capacities), strict=True):
        if not slot_count:
            continue
        cpus = _divide_resource(node.cpu_count, slot_count)
        gpus = min(1, _divide_resource(node.gpu_count, slot_count)) if use_gpus else 0
        slots.extend([Slot(cpus, gpus)] * slot_count)
    return slots


def plan_workers(nodes: Sequence[Node], worker_count: int | None, batch_size: int) -> tuple[int, Slot]:
    """Plan data-parallel training workers, which Ray Train requires to reserve identical resources.

    Args:
        nodes: The nodes that may be used.
        worker_count: The number of workers. By default, the largest number of free GPUs that divides `batch_size`;
            without GPUs, one worker on the node with the most cores.
        batch_size: The global batch size.

    Returns:
        The number of workers, and the slot that each reserves.

    Raises:
        UnschedulableError: No core is free, or GPUs are free but fewer than `worker_count`.
    """
    gpu_count = sum(node.gpu_count for node in nodes if node.cpu_count)
    if not worker_count:
        divisors = [count for count in range(1, gpu_count + 1) if batch_size % count == 0]
        worker_count = max(divisors, default=1)
    elif 0 < gpu_count < worker_count:
        raise UnschedulableError(f"{worker_count} workers need a GPU each, and {gpu_count} are free")
    largest_first = sorted(nodes, key=lambda node: -node.cpu_count)
    slots = plan_slots(largest_first, worker_count)
    return worker_count, min(slots, key=lambda slot: slot.cpus)


def limit_nodes(nodes: Sequence[Node], max_cpus: int | None, max_gpus: float | None) -> list[Node]:
    """Reduce the nodes' resources to a total budget, which is allocated to the highest-capacity nodes first.

    Args:
        nodes: The nodes' free resources.
        max_cpus: The total number of cores, or None for no limit.
        max_gpus: The total number of GPUs, rounded up, or None for no limit.
    """
    remaining_cpus = math.inf if max_cpus is None else max_cpus
    remaining_gpus = math.inf if max_gpus is None else math.ceil(max_gpus)
    limited_nodes = []
    for node in sort_nodes_by_capacity(nodes):
        cpu_count = int(min(node.cpu_count, remaining_cpus))
        gpu_count = int(min(node.gpu_count, remaining_gpus))
        limited_nodes.append(Node(cpu_count, gpu_count, node.id))
        remaining_cpus -= cpu_count
        remaining_gpus -= gpu_count
    return limited_nodes


def divide_resources(cpu_count: int, gpu_count: float, site_count: int) -> tuple[int, float]:
    """Return the cores and GPUs for each of `site_count` sites that share one machine equally.

    Every site gets at least one core. With fewer GPUs than sites, each gets a fraction, rounded down to a percent.
    """
    cpus = max(1, cpu_count // site_count)
    if gpu_count >= site_count:
        return cpus, gpu_count // site_count
    return cpus, int(100 * gpu_count / site_count) / 100


def sort_nodes_by_capacity(nodes: Sequence[Node]) -> list[Node]:
    """Sort by free GPUs, then by free cores, in descending order. Nodes without a free core come last."""
    return sorted(nodes, key=lambda node: (not node.cpu_count, -node.gpu_count, -node.cpu_count))


def _get_slot_capacity(node: Node, use_gpus: bool) -> int:
    if not node.cpu_count:
        return 0
    return node.gpu_count if use_gpus else min(node.cpu_count, MAX_CPU_SLOTS_PER_NODE)


def _distribute_slots(count: int, capacities: Sequence[int]) -> list[int]:
    """Return each node's number of slots. Each slot goes to the node whose utilization is then the lowest."""
    slot_counts = [0] * len(capacities)
    usable_indices = [index for index, capacity in enumerate(capacities) if capacity]
    for _ in range(count):
        node_index = min(usable_indices, key=lambda index: (slot_counts[index] + 1) / capacities[index])
        slot_counts[node_index] += 1
    return slot_counts


def _divide_resource(unit_count: int, slot_count: int) -> float:
    """Return the amount for each slot. Ray grants either whole units or a fraction of a single unit."""
    if unit_count >= slot_count:
        return unit_count // slot_count
    slots_per_unit = math.ceil(slot_count / unit_count)
    return (_RAY_RESOURCE_SCALE // slots_per_unit) / _RAY_RESOURCE_SCALE
