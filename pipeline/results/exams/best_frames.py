"""The state and the best frame of each standard plane in each exam."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.planes import STANDARD_PLANES
from pipeline.core.records import Verdict
from pipeline.results.exams.groups import flatten_lists, take_first_by_group
from pipeline.results.exams.schema import PLANE_STATES_BEST_FIRST, PlaneState
from pipeline.results.schema import replace_columns

FRAME_COLUMNS = (
    *("source", "frame", "frame_id", "verdict", "quality", "reason"),
    *("plane", "plane_score", "pane_planes", "pane_plane_scores", "unconfirmed_planes"),
)
UNGRADED_PANE_REASON = "not graded: it shares a split screen with another graded plane"
UNCONFIRMED_PLANE_REASON = "uncertain: recognized only briefly in a clip"

_STATES_BY_VERDICT: dict[Verdict, PlaneState] = {"standard": "present", "review": "review", "non-standard": "poor"}
# The source and frame break ties, so that the order of arrival does not matter.
_BEST_FIRST = (
    ("state_rank", "ascending"),
    ("quality", "descending"),
    ("plane_score", "descending"),
    ("source", "ascending"),
    ("frame", "ascending"),
)


def select_best_frames(frames: pa.Table, exam_count: int, graded_planes: Sequence[str]) -> pa.Table:
    """Return the columns of `ExamPlane` other than `required`, for each exam and then each of `STANDARD_PLANES`.

    Args:
        frames: The routed frames, with `FRAME_COLUMNS` and `exam_index`.
        exam_count: The number of exams.
        graded_planes: The planes that have a model.
    """
    graded_array = pa.array(graded_planes, pa.string())
    candidates = pa.concat_tables([_list_primary_planes(frames), _list_secondary_planes(frames, graded_array)])
    candidates = _flag_unconfirmed_planes(candidates)
    plane_indices = pc.index_in(candidates["plane"], pa.array(STANDARD_PLANES))
    cell_indices = pc.add(pc.multiply(candidates["exam_index"], len(STANDARD_PLANES)), plane_indices)
    state_ranks = pc.index_in(candidates["state"], pa.array(PLANE_STATES_BEST_FIRST))
    candidates = candidates.append_column("cell_index", cell_indices).append_column("state_rank", state_ranks)
    standard_candidates = candidates.filter(plane_indices.is_valid())
    best = take_first_by_group(standard_candidates, "cell_index", exam_count * len(STANDARD_PLANES), _BEST_FIRST)

    planes = pa.array(STANDARD_PLANES * exam_count, pa.string())
    columns = dict(zip(best.column_names, best.columns, strict=True))
    columns["plane"] = planes
    columns["state"] = best["state"].fill_null("absent")
    columns["graded"] = pc.coalesce(best["graded"], pc.is_in(planes, graded_array))
    return pa.table(columns).drop_columns(["exam_index", "cell_index", "state_rank"])


def _flag_unconfirmed_planes(candidates: pa.Table) -> pa.Table:
    """Give the state `review` to each candidate whose plane is among its frame's `unconfirmed_planes`."""
    row_indices, planes = flatten_lists(candidates["unconfirmed_planes"])
    is_own_plane = pc.equal(planes, candidates["plane"].take(row_indices))
    is_unconfirmed = np.zeros(len(candidates), bool)
    is_unconfirmed[row_indices.filter(is_own_plane).to_numpy()] = True
    return replace_columns(
        candidates.drop_columns("unconfirmed_planes"),
        state=pc.if_else(is_unconfirmed, "review", candidates["state"]),
        reason=pc.if_else(is_unconfirmed, UNCONFIRMED_PLANE_REASON, candidates["reason"]),
    )


def _list_primary_planes(frames: pa.Table) -> pa.Table:
    """A frame without a verdict is present, even if its plane has since got a model and its file is gone."""
    verdict_indices = pc.index_in(frames["verdict"], pa.array(list(_STATES_BY_VERDICT)))
    states = pc.take(pa.array(list(_STATES_BY_VERDICT.values())), verdict_indices).fill_null("present")
    candidates = frames.drop_columns(["pane_planes", "pane_plane_scores"])
    return candidates.append_column("state", states).append_column("graded", frames["verdict"].is_valid())


def _list_secondary_planes(frames: pa.Table, graded_planes: pa.Array) -> pa.Table:
    """List the panes of split screens that show another plane than the frame's. The verdict is not about them."""
    split_frames = frames.filter(pc.list_value_length(pc.field("pane_planes")) > 1)
    row_indices, planes = flatten_lists(split_frames["pane_planes"])
    panes = split_frames.take(row_indices)
    # A frame has a verdict if any of its panes had a model when it was screened.
    needs_grading = pc.and_(pc.is_in(planes, graded_planes), panes["verdict"].is_valid())
    columns = dict(zip(panes.column_names, panes.columns, strict=True))
    columns |= {
        "plane": planes,
        "plane_score": pc.list_flatten(split_frames["pane_plane_scores"]),
        "verdict": pa.nulls(len(panes), pa.string()),
        "quality": pa.nulls(len(panes), pa.float32()),
        "reason": pc.if_else(needs_grading, UNGRADED_PANE_REASON, None),
        "state": pc.if_else(needs_grading, "review", "present"),
        "graded": needs_grading,
    }
    candidates = pa.table(columns).drop_columns(["pane_planes", "pane_plane_scores"])
    return candidates.filter(pc.not_equal(planes, panes["plane"]))
