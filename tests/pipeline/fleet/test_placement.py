import pytest

from pipeline.core.errors import UnschedulableError
from pipeline.fleet.placement import Node, Slot, divide_resources, limit_nodes, plan_slots, plan_workers


def test_limit_nodes_allocates_to_highest_capacity_node_first():
    assert limit_nodes([Node(16, 0, "a"), Node(4, 2, "b")], 6, 1) == [Node(4, 1, "b"), Node(2, 0, "a")]


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([Node(2)], {}, [Slot(1, 0)] * 2),
        ([Node(2)], {"max_count": 1}, [Slot(2, 0)]),
        ([Node(2)], {"count": 3}, [Slot(0.5, 0)] * 3),
        ([Node(1)], {"count": 3}, [Slot(0.3333, 0)] * 3),
        ([Node(32)], {}, [Slot(4, 0)] * 8),
        ([Node(0), Node(1), Node(3)], {}, [Slot(1, 0)] * 4),
        ([Node(4), Node(16, gpu_count=2)], {}, [Slot(8, 1)] * 2),
        ([Node(16, gpu_count=1)], {"count": 2}, [Slot(8, 0.5)] * 2),
    ],
)
def test_plan_slots_fits_nodes(nodes, options, expected):
    assert plan_slots(nodes, **options) == expected


def test_plan_slots_rejects_cluster_without_free_core():
    with pytest.raises(UnschedulableError, match="no free core"):
        plan_slots([Node(0, gpu_count=1)])


@pytest.mark.parametrize(
    ("nodes", "worker_count", "expected"),
    [
        ([Node(2), Node(6)], None, (1, Slot(6, 0))),
        ([Node(4)], 2, (2, Slot(2, 0))),
        # Three workers would not divide the batch of eight.
        ([Node(12, gpu_count=3)], None, (2, Slot(6, 1))),
    ],
)
def test_plan_workers_divides_batch_evenly(nodes, worker_count, expected):
    assert plan_workers(nodes, worker_count, batch_size=8) == expected


def test_plan_workers_rejects_more_workers_than_gpus():
    with pytest.raises(UnschedulableError, match="2 workers need a GPU each, and 1 are free"):
        plan_workers([Node(8, gpu_count=1)], 2, batch_size=8)


@pytest.mark.parametrize(
    ("cpu_count", "gpu_count", "site_count", "expected"),
    [(8, 0, 3, (2, 0)), (2, 1, 3, (1, 0.33)), (16, 5, 2, (8, 2))],
)
def test_divide_resources_gives_equal_parts(cpu_count, gpu_count, site_count, expected):
    assert divide_resources(cpu_count, gpu_count, site_count) == expected
