"""The exam audit: one row for each DICOM study, derived from the `images` dataset."""

from pipeline.results.exams.dataset import count_exams_by_status, read_exams
from pipeline.results.exams.schema import (
    EXAM_STATUSES,
    EXAMS_SCHEMA,
    ExamPlane,
    ExamRow,
    ExamStatus,
    PlaneState,
    StatusReason,
)

__all__ = [
    "EXAMS_SCHEMA",
    "EXAM_STATUSES",
    "ExamPlane",
    "ExamRow",
    "ExamStatus",
    "PlaneState",
    "StatusReason",
    "count_exams_by_status",
    "read_exams",
]
