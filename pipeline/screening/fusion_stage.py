"""The fusion stage: reduce the detectors' shards of a batch to one result for each frame. It needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pipeline.core.errors import InputError, SonofleetError, create_internal_input_error
from pipeline.core.records import FrameInfo, FrameResult
from pipeline.core.settings import FusionName
from pipeline.inference.sharding import Shard, merge_shards
from pipeline.inference.views import ViewDetections
from pipeline.screening.frame import FrameAssessor

type ShardOutput = tuple[Shard, ViewDetections | InputError]


def assess_batch(
    assessor: FrameAssessor, frames: Sequence[FrameInfo], shard_outputs: Iterable[ShardOutput], fusion: FusionName
) -> list[FrameResult | InputError]:
    """Fuse and assess each of `frames`. A frame with a failed shard gets that shard's error instead."""
    outputs_by_frame = defaultdict(list)
    for shard, output in shard_outputs:
        outputs_by_frame[shard.batch_index].append((shard, output))
    return [_assess_frame(assessor, frame, outputs_by_frame[index], fusion) for index, frame in enumerate(frames)]


def _assess_frame(
    assessor: FrameAssessor, frame: FrameInfo, shard_outputs: Sequence[ShardOutput], fusion: FusionName
) -> FrameResult | InputError:
    outputs_by_pane = defaultdict(list)
    for shard, output in shard_outputs:
        if isinstance(output, InputError):
            return output
        outputs_by_pane[shard.pane].append((shard, output))
    pane_outputs = [merge_shards(outputs_by_pane[pane]) for pane in frame.panes]
    try:
        return assessor.assess_frame(frame, pane_outputs, fusion).to_stored_pixels()
    except SonofleetError:
        raise
    except Exception as error:
        return create_internal_input_error("fusion", error)
