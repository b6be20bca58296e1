"""Compute the `exams` table from `images` rows. The result does not depend on the order of the rows."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.planes import STANDARD_PLANES
from pipeline.results.exams.best_frames import FRAME_COLUMNS, select_best_frames
from pipeline.results.exams.config import AuditConfig
from pipeline.results.exams.groups import build_lists
from pipeline.results.exams.schema import EXAM_PLANE_TYPE, EXAMS_SCHEMA, ExamStatus, StatusReason
from pipeline.results.exams.studies import FILE_COLUMNS, match_exam_types, summarize_studies
from pipeline.results.schema import IS_SCREENED

AUDIT_VERSION = 1
"""Increment it if the same rows give another audit: the next run then rebuilds `exams/`."""
AUDIT_COLUMNS = tuple(dict.fromkeys(["study", "setup", "best", *FILE_COLUMNS, *FRAME_COLUMNS]))
IS_AUDIT_ROW = pc.field("study").is_valid() & (pc.field("status") != "skipped")

_NOT_REQUIRED = len(STANDARD_PLANES)


def audit_exams(images: pa.Table, config: AuditConfig, routed_config_ids: Collection[str]) -> pa.Table:
    """Return one row for each study, sorted by study.

    Args:
        images: `AUDIT_COLUMNS` of all rows of the studies that satisfy `IS_AUDIT_ROW`.
        config: The rules, and the forced exam types.
        routed_config_ids: The values of `setup` whose frames went to the model of their own plane.
    """
    if not len(images):
        return EXAMS_SCHEMA.empty_table()
    studies = images["study"].unique().sort()
    images = images.append_column("exam_index", pc.index_in(images["study"], studies))
    images = images.append_column("is_routed", pc.is_in(images["setup"], pa.array(routed_config_ids, pa.string())))
    files = images.select(["exam_index", "is_routed", "best", *FILE_COLUMNS]).filter(pc.field("best") | ~IS_SCREENED)
    summaries = summarize_studies(files, len(studies))
    type_matches = match_exam_types(files, studies.to_pylist(), config)
    exam_types = [next(iter(matches)) if len(matches) == 1 else None for matches in type_matches]

    is_routed = summaries["is_routed"].to_pylist()
    audited_types = [name if routed else None for name, routed in zip(exam_types, is_routed, strict=True)]
    is_routed_frame = pc.and_(images["is_routed"], pc.equal(images["status"], "ok"))
    frames = images.select(["exam_index", *FRAME_COLUMNS]).filter(is_routed_frame)
    grid = _PlaneGrid(select_best_frames(frames, len(studies), config.graded_planes), audited_types, config)

    has_unassessed_images = (summaries["unassessed_count"].to_numpy() > 0).tolist()
    status_inputs = (is_routed, map(len, type_matches), grid.compute_statuses(), has_unassessed_images)
    statuses, status_reasons = zip(*map(_decide_status, *status_inputs), strict=True)
    columns = dict(zip(summaries.column_names, summaries.columns, strict=True))
    columns |= {
        "study": studies,
        "exam_type": exam_types,
        "status": statuses,
        "status_reason": status_reasons,
        "missing_planes": grid.list_plane_names(grid.is_missing),
        "required_planes": grid.list_plane_names(grid.is_required),
        "planes": grid.list_planes(),
    }
    return pa.Table.from_pydict(columns, EXAMS_SCHEMA)


def _decide_status(
    is_routed: bool, type_count: int, plane_status: ExamStatus, has_unassessed_images: bool
) -> tuple[ExamStatus, StatusReason | None]:
    if not is_routed:
        return "not-audited", "not_routed"
    if type_count != 1:
        return "not-audited", "ambiguous_exam_type" if type_count else "unknown_exam_type"
    if plane_status == "incomplete" and has_unassessed_images:
        # One of those images may show the plane.
        return "review", "unassessed_images"
    return plane_status, None


class _PlaneGrid:
    """A row for each exam and a column for each standard plane, with the required planes first, in protocol order.

    Args:
        best_frames: The result of `select_best_frames`.
        exam_types: Each exam's type, or None if it requires no plane.
        config: Defines the types.
    """

    def __init__(self, best_frames: pa.Table, exam_types: Sequence[str | None], config: AuditConfig) -> None:
        ranks_by_type = {name: _rank_planes(rules.required_planes) for name, rules in config.rules.exam_types.items()}
        ranks = np.array([ranks_by_type[name] if name else _rank_planes(()) for name in exam_types])
        plane_order = np.argsort(ranks, axis=1, kind="stable")
        row_offsets = np.arange(len(exam_types))[:, None] * len(STANDARD_PLANES)
        self.is_required = np.take_along_axis(ranks, plane_order, axis=1) != _NOT_REQUIRED
        cells = best_frames.take((row_offsets + plane_order).ravel())
        self._cells = cells.append_column("required", pa.array(self.is_required.ravel()))
        self.is_missing = self.is_required & ~self._has_state("present")

    def compute_statuses(self) -> list[ExamStatus]:
        """Return the status that the required planes alone give each exam."""
        is_incomplete = (self.is_missing & ~self._has_state("review")).any(axis=1)
        conditions = [is_incomplete, self.is_missing.any(axis=1)]
        return list(np.select(conditions, ["incomplete", "review"], "complete").tolist())

    def list_plane_names(self, mask: np.ndarray) -> pa.ListArray:
        """Return, for each exam, the names of the planes that `mask` selects."""
        return build_lists(self._cells["plane"].filter(mask.ravel()).combine_chunks(), mask.sum(axis=1))

    def list_planes(self) -> pa.ListArray:
        """Return the `planes` column."""
        mask = self.is_required | ~self._has_state("absent")
        cells = self._cells.select(EXAM_PLANE_TYPE.names).filter(mask.ravel())
        fields = [column.combine_chunks() for column in cells.columns]
        return build_lists(pa.StructArray.from_arrays(fields, fields=list(EXAM_PLANE_TYPE)), mask.sum(axis=1))

    def _has_state(self, state: str) -> np.ndarray:
        return np.reshape(pc.equal(self._cells["state"], state).to_numpy(), self.is_required.shape)


def _rank_planes(required_planes: Sequence[str]) -> list[int]:
    return [required_planes.index(plane) if plane in required_planes else _NOT_REQUIRED for plane in STANDARD_PLANES]
