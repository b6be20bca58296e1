import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.records import FrameInfo
from pipeline.inference.sharding import merge_shards, plan_shards
from pipeline.inference.views import ViewDetections, build_views, group_views_by_shape
from tests.support.detections import make_detections

PANES = ((0, 0, 320, 480), (320, 0, 640, 480))
FRAMES = [FrameInfo(0, (480, 640), PANES), FrameInfo(1, (480, 640), PANES[:1])]


@given(backlogs=st.lists(st.integers(0, 10**7), min_size=1, max_size=20))
def test_fixed_views_run_once_and_merge_in_order(phantom, backlogs):
    views = build_views("paper", (480, 320), phantom.manifest.preprocessing)
    shards = [shard for shards in plan_shards(FRAMES, "paper", phantom.manifest, backlogs) for shard in shards]
    for batch_index, pane in [(0, PANES[0]), (0, PANES[1]), (1, PANES[0])]:
        pane_shards = [shard for shard in shards if (shard.batch_index, shard.pane) == (batch_index, pane)]
        assert sorted(index for shard in pane_shards for index in shard.views) == list(range(16))
        for group in group_views_by_shape(views):
            assert any(set(group) <= set(shard.views) for shard in pane_shards)
        outputs = []
        for shard in pane_shards:
            detections = [make_detections((0, 0, 1, 1, 1, index)) for index in shard.views]
            outputs.append((shard, ViewDetections(list(shard.views.values()), detections)))
        merged = merge_shards(outputs)
        assert merged.views == views
        assert [detections.labels[0] for detections in merged.detections] == list(range(16))


def test_fixed_views_are_balanced_over_idle_detectors(phantom):
    shards_per_detector = plan_shards(FRAMES, "paper", phantom.manifest, [0, 0, 0])
    loads = [sum(shard.pixel_count for shard in shards) for shards in shards_per_detector]
    assert min(loads) == pytest.approx(max(loads), rel=0.1)


def test_adaptive_policies_go_to_the_least_loaded_detector(phantom):
    shards_per_detector = plan_shards(FRAMES, "fast", phantom.manifest, [5, 1, 3])
    assert [len(shards) for shards in shards_per_detector] == [0, 3, 0]
