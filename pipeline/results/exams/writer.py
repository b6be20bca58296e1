"""Keep `exams/` and `audit.json` up to date during a run.

If the fingerprint of `exams/` matches the directory as a run finds it, the run audits only the studies that it changes.
"""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import DataError
from pipeline.results.exams.audit import AUDIT_COLUMNS, IS_AUDIT_ROW, audit_exams
from pipeline.results.exams.cache import compute_fingerprint, read_cached_exams, write_cached_exams
from pipeline.results.exams.config import AUDIT_CONFIG_FILENAME, AuditConfig, read_audit_config
from pipeline.results.exams.dataset import list_routed_config_ids
from pipeline.results.schema import RunConfig
from pipeline.results.store import ResultWriter
from pipeline.screening.exam_protocol import AuditSettings

logger = logging.getLogger(__name__)


class ExamUpdate(NamedTuple):
    """All exams after a run, the studies whose row is new or changed, and whether any row changed or was removed."""

    exams: pa.Table
    updated_studies: set[str]
    has_changes: bool


class ExamWriter:
    """The audit of one run. Construction stores the run's rules, so that `read_exams` applies them after a crash."""

    def __init__(self, store: ResultWriter, run_config: RunConfig, settings: AuditSettings) -> None:
        self._store = store
        self._exam_type = settings.exam_type
        self._listed_studies: set[str] = set()
        self._initial_config = _read_intact_config(store)
        self._initial_routed_ids = list_routed_config_ids(store, store.get_config_ids())
        self._stored_config = self._initial_config
        self._config = AuditConfig(
            rules=settings.protocol.rules,
            graded_planes=tuple(sorted(run_config.graders)),
            forced_types=self._initial_config.forced_types if self._initial_config else {},
            fallback_types=self._initial_config.fallback_types if self._initial_config else {},
        )
        self.save_config()

    @property
    def needs_listed_studies(self) -> bool:
        """Whether the studies in the run's input can change their exam type by being listed."""
        return self._exam_type is not None or bool(self._config.forced_types)

    def add_listed_studies(self, studies: Iterable[str | None]) -> None:
        """Record that the run's input has files of `studies`."""
        if self.needs_listed_studies:
            self._listed_studies.update(filter(None, studies))

    def save_config(self) -> None:
        """Store the exam types of the listed studies. Call it before their rows are committed."""
        if self._listed_studies:
            self._config = self._config.assign_exam_type(self._listed_studies, self._exam_type)
            self._listed_studies.clear()
        if self._stored_config is None or self._config != self._stored_config:
            self._store.write_root_file(AUDIT_CONFIG_FILENAME, self._config.model_dump_json(indent=2).encode())
            self._stored_config = self._config
        # Equal configs can differ in the order of their keys, and so in their fingerprint.
        self._config = self._stored_config

    def write_exams(self) -> ExamUpdate:
        """Bring `exams/` up to date with the compacted store."""
        stored_exams, stored_fingerprint = read_cached_exams(self._store)
        routed_ids = list_routed_config_ids(self._store, self._store.get_config_ids())
        stale_studies = self._find_stale_studies(stored_fingerprint)
        if stale_studies is None:
            is_stale = pc.scalar(True)
        else:
            is_stale = pc.field("study").isin(pa.array(stale_studies, pa.string()))
        images = self._store.read_indexed_rows(AUDIT_COLUMNS, IS_AUDIT_ROW & is_stale)
        new_rows = audit_exams(images, self._config, routed_ids)
        old_rows = stored_exams.filter(is_stale)
        exams = pa.concat_tables([stored_exams.filter(~is_stale), new_rows]).sort_by("study")

        fingerprint = compute_fingerprint(self._store.compute_signature(), self._config, routed_ids)
        if fingerprint != stored_fingerprint:
            write_cached_exams(self._store, exams, fingerprint)
        updated_studies = _find_updated_studies(old_rows, new_rows)
        return ExamUpdate(exams, updated_studies, has_changes=bool(updated_studies) or len(old_rows) != len(new_rows))

    def _find_stale_studies(self, stored_fingerprint: bytes | None) -> set[str] | None:
        """Return the studies whose stored row may be out of date, or None if any may be."""
        initial = self._initial_config
        current = self._config
        if initial is None or (initial.rules, initial.graded_planes) != (current.rules, current.graded_planes):
            return None
        if stored_fingerprint != compute_fingerprint(self._store.initial_signature, initial, self._initial_routed_ids):
            return None
        changed_types = initial.forced_types.items() ^ current.forced_types.items()
        return self._store.changed_studies | {study for study, _ in changed_types}


def _read_intact_config(store: ResultWriter) -> AuditConfig | None:
    try:
        return read_audit_config(store)
    except DataError:
        logger.warning("%s is damaged, so the exam types of earlier --exam-type runs are lost", AUDIT_CONFIG_FILENAME)
        return None


def _find_updated_studies(old_rows: pa.Table, new_rows: pa.Table) -> set[str]:
    """Return the studies of `new_rows` that `old_rows` lacks, or holds with other values."""
    old_indices = pc.index_in(new_rows["study"], old_rows["study"].combine_chunks())
    # Struct scalars are compared in C++, without converting their nested lists.
    row_pairs = zip(new_rows.to_struct_array(), old_rows.take(old_indices).to_struct_array(), strict=True)
    return {new_row["study"].as_py() for new_row, old_row in row_pairs if not new_row.equals(old_row)}
