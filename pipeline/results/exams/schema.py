"""The columns of the `exams` dataset. docs/results.md gives the meaning of each."""

import datetime
from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

import pyarrow as pa

from pipeline.core.records import Verdict
from pipeline.results.schema import build_arrow_schema

type ExamStatus = Literal["complete", "incomplete", "review", "not-audited"]
type PlaneState = Literal["present", "review", "poor", "absent"]
type StatusReason = Literal["unknown_exam_type", "ambiguous_exam_type", "not_routed", "unassessed_images"]

EXAM_STATUSES: tuple[ExamStatus, ...] = ("complete", "incomplete", "review", "not-audited")
PLANE_STATES_BEST_FIRST: tuple[PlaneState, ...] = ("present", "review", "poor", "absent")


class ExamPlane(TypedDict):
    """A plane that an exam requires or shows. The columns after `state` are its best frame's, or null if absent."""

    plane: Annotated[str, pa.string()]
    required: Annotated[bool, pa.bool_()]
    graded: Annotated[bool, pa.bool_()]
    state: Annotated[PlaneState, pa.string()]
    frame_id: Annotated[str | None, pa.string()]
    source: Annotated[str | None, pa.string()]
    frame: Annotated[int | None, pa.int32()]
    plane_score: Annotated[float | None, pa.float32()]
    verdict: Annotated[Verdict | None, pa.string()]
    quality: Annotated[float | None, pa.float32()]
    reason: Annotated[str | None, pa.string()]


EXAM_PLANE_TYPE = pa.struct(build_arrow_schema(ExamPlane))


class ExamRow(TypedDict, total=False):
    """One DICOM study. A key is absent if a query did not select it."""

    study: Annotated[str, pa.string()]
    accession: Annotated[str | None, pa.string()]
    operator: Annotated[str | None, pa.string()]
    scanner: Annotated[str, pa.string()]
    date: Annotated[datetime.date | None, pa.date32()]
    exam_type: Annotated[str | None, pa.string()]
    status: Annotated[ExamStatus, pa.string()]
    missing_planes: Annotated[Sequence[str], pa.list_(pa.string())]
    required_planes: Annotated[Sequence[str], pa.list_(pa.string())]
    status_reason: Annotated[StatusReason | None, pa.string()]
    image_count: Annotated[int, pa.int32()]
    unassessed_count: Annotated[int, pa.int32()]
    screened_at: Annotated[datetime.datetime, pa.timestamp("ms", "UTC")]
    planes: Annotated[Sequence[ExamPlane], pa.list_(EXAM_PLANE_TYPE)]


EXAMS_SCHEMA = build_arrow_schema(ExamRow)
