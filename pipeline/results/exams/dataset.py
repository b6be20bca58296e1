"""Read the exams of a results directory."""

import logging
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa

from pipeline.core.errors import DataError
from pipeline.results.exams.audit import AUDIT_COLUMNS, IS_AUDIT_ROW, audit_exams
from pipeline.results.exams.cache import compute_fingerprint, read_cached_exams
from pipeline.results.exams.config import AuditConfig, read_audit_config
from pipeline.results.exams.schema import EXAM_STATUSES
from pipeline.results.store import ResultStore

logger = logging.getLogger(__name__)


def read_exams(store: ResultStore) -> pa.Table:
    """Return one row for each study, sorted by study.

    If `exams/` is absent, damaged or stale, the rows are computed from `images`.

    Raises:
        DataError: If a part or the audit config is damaged.
    """
    config = read_audit_config(store) or AuditConfig.from_bundled_protocol()
    cached_exams, fingerprint = read_cached_exams(store)
    if fingerprint is not None:
        signature, config_ids = store.read_signature_and_config_ids()
        if fingerprint == compute_fingerprint(signature, config, list_routed_config_ids(store, config_ids)):
            return cached_exams
    return compute_exams(store, config)


def compute_exams(store: ResultStore, config: AuditConfig) -> pa.Table:
    """Audit every study in `images`, whatever `exams/` holds."""
    images = store.read_table("images", AUDIT_COLUMNS, IS_AUDIT_ROW)
    return audit_exams(images, config, list_routed_config_ids(store, images["setup"].unique().to_pylist()))


def count_exams_by_status(exams: pa.Table) -> Counter[str]:
    """Count the rows of `exams`. Each of `EXAM_STATUSES` is a key, in that order, even if its count is 0."""
    counts = Counter[str](dict.fromkeys(EXAM_STATUSES, 0))
    counts.update(exams["status"].to_pylist())
    return counts


def list_routed_config_ids(store: ResultStore, config_ids: Iterable[str]) -> list[str]:
    """Return those of `config_ids` that belong to routed runs, sorted. An unreadable config does not."""
    routed_ids = []
    for config_id in sorted(config_ids):
        try:
            if store.read_config(config_id).is_routed:
                routed_ids.append(config_id)
        except DataError:
            logger.info("cannot read setup %s, so its frames are not audited", config_id)
    return routed_ids
