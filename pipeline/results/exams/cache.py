"""The one file of `exams/`, which records a fingerprint of everything that it was computed from."""

import hashlib
import logging
from collections.abc import Collection

import pyarrow as pa

from pipeline.results.exams.audit import AUDIT_VERSION
from pipeline.results.exams.config import AuditConfig
from pipeline.results.exams.schema import EXAMS_SCHEMA
from pipeline.results.part_files import DamagedPartError, decode_table, encode_part_file
from pipeline.results.store import EXAMS_FILENAME, ResultStore, ResultWriter

logger = logging.getLogger(__name__)

_FINGERPRINT_KEY = b"sonofleet.audit_fingerprint"


def compute_fingerprint(parts_signature: str, config: AuditConfig, routed_config_ids: Collection[str]) -> bytes:
    """Hash the inputs of an audit."""
    inputs = (AUDIT_VERSION, parts_signature, config.model_dump_json(), routed_config_ids)
    return hashlib.sha256(repr(inputs).encode()).hexdigest().encode()


def read_cached_exams(store: ResultStore) -> tuple[pa.Table, bytes | None]:
    """Return the rows and their fingerprint, or neither if the file is absent or damaged, or has other columns."""
    content = store.read_root_file(EXAMS_FILENAME)
    try:
        table = decode_table(content, EXAMS_FILENAME) if content is not None else None
    except DamagedPartError:
        logger.warning("%s is damaged, so the exams are audited again", EXAMS_FILENAME)
        table = None
    if table is None or not table.schema.equals(EXAMS_SCHEMA):
        return EXAMS_SCHEMA.empty_table(), None
    return table.cast(EXAMS_SCHEMA), (table.schema.metadata or {}).get(_FINGERPRINT_KEY)


def write_cached_exams(store: ResultWriter, exams: pa.Table, fingerprint: bytes) -> None:
    """Replace the file atomically."""
    metadata = EXAMS_SCHEMA.metadata | {_FINGERPRINT_KEY: fingerprint}
    store.write_root_file(EXAMS_FILENAME, encode_part_file(exams.replace_schema_metadata(metadata)))
