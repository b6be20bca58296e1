"""Select what an exam's report states about each plane and frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.results.exams import ExamRow
from pipeline.results.model_groups import is_graded_as_shown
from pipeline.results.schema import ImageRow, RunConfig

OBSERVATION_COLUMNS = (
    "frame_id",
    "setup",
    "plane",
    "plane_score",
    "verdict",
    "quality",
    "reason",
    "reason_codes",
)
"""The `images` columns that observations are made of."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A plane of the exam with its best frame, or a further frame.

    Attributes:
        plane: None if the frame was screened without a classifier.
        plane_score: The classifier's probability of `plane`.
        row: The frame. None if the plane is absent.
        grader: The config whose verdict and boxes apply to `plane` in this frame. None if it is not graded.
        state: The plane's state in the exam. None for a further frame.
        is_required: Whether the exam's type requires the plane.
        note: The audit's reason for `state`, if no verdict gives it.
    """

    plane: str | None
    plane_score: float | None
    row: ImageRow | None
    grader: RunConfig | None
    state: str | None = None
    is_required: bool = False
    note: str | None = None


def list_observations(exam: ExamRow, rows: Sequence[ImageRow], configs: Mapping[str, RunConfig]) -> list[Observation]:
    """Return the exam's planes, and then each other one of `rows` that has a verdict.

    Args:
        exam: The exam.
        rows: Its screened frames, in the order in which they are to be reported.
        configs: By the `setup` of `rows`.
    """

    def get_grader(row: ImageRow | None, plane: str | None) -> RunConfig | None:
        # A split screen is the best frame of two planes, but its verdict concerns one of them.
        return configs[row["setup"]] if row and row["plane"] == plane and is_graded_as_shown(row) else None

    rows_by_frame_id = {row["frame_id"]: row for row in rows}
    observations = []
    for entry in exam["planes"]:
        best_row = rows_by_frame_id.get(entry["frame_id"]) if entry["frame_id"] else None
        observation = Observation(
            plane=entry["plane"],
            plane_score=entry["plane_score"],
            row=best_row,
            grader=get_grader(best_row, entry["plane"]),
            state=entry["state"],
            is_required=entry["required"],
            note=None if entry["verdict"] else entry["reason"],
        )
        observations.append(observation)

    reported_keys = {_get_content_key(item.row, item.plane) for item in observations if item.row}
    for row in rows:
        plane = row["plane"]
        key = _get_content_key(row, plane)
        if row["verdict"] and key not in reported_keys:
            reported_keys.add(key)
            observations.append(
                Observation(plane=plane, plane_score=row["plane_score"], row=row, grader=get_grader(row, plane))
            )
    return observations


def _get_content_key(row: ImageRow, plane: str | None) -> tuple[object, ...]:
    """Copies of a file have the same key, unless different configs screened them."""
    return row["digest"], row["frame"], row["setup"], plane
