"""The encoding of one Parquet file of the results: checksums, format versions and absent columns."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import DataError, ErrorCode
from pipeline.core.records import ReasonCode
from pipeline.results.schema import (
    FORMAT_VERSION,
    FORMAT_VERSION_KEY,
    REQUIRED_COLUMNS,
    SCHEMAS,
    DatasetName,
    compute_file_id,
    decode_reasons,
    format_frame_id,
)

# Page checksums cover neither the page headers nor the footer, so the footer also holds a CRC of the whole file.
_CHECKSUM_KEY = "sonofleet.checksum"
_CHECKSUM_PREFIX = b"sonofleet-crc32:"
_CHECKSUM_LENGTH = 8
_READABLE_VERSIONS = {str(version).encode() for version in range(1, FORMAT_VERSION + 1)}
# Rows from before the `reason_codes` column have only these reasons.
_REASON_CODES_BY_SUFFIX = {
    " of its structures are seen": ReasonCode.FEW_STRUCTURES,
    " not seen": ReasonCode.STRUCTURE_MISSING,
    " not clear": ReasonCode.STRUCTURE_UNCLEAR,
    "the views disagree": ReasonCode.VIEWS_DISAGREE,
    " in an unusual place": ReasonCode.UNUSUAL_LAYOUT,
}


class DamagedPartError(DataError):
    """A Parquet file of the results is missing, truncated or corrupt."""

    def __init__(self, address: str) -> None:
        super().__init__(
            f"{address} is missing or damaged. Unless a run is compacting the results right now,"
            " rerun `sonofleet screen` to screen its files again",
            public_message="a part of the results is missing or damaged; rerun screen to repair it",
        )


def encode_part_file(table: pa.Table) -> bytes:
    """Encode a table as Parquet, with a checksum for each page and one for the whole file."""
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        # Unlike schema metadata, this is not copied when a user rewrites the table with pyarrow.
        writer.add_key_value_metadata({_CHECKSUM_KEY: _CHECKSUM_PREFIX + b"0" * _CHECKSUM_LENGTH})
    content = bytearray(buffer.getvalue())
    start = content.rindex(_CHECKSUM_PREFIX) + len(_CHECKSUM_PREFIX)
    content[start : start + _CHECKSUM_LENGTH] = _compute_checksum(content, start)
    return bytes(content)


def decode_table(content: bytes, address: str) -> pa.Table:
    """Decode the result of `encode_part_file` as it is. Raises `DamagedPartError` for any other content."""
    if not _verify_checksum(content, address):
        raise DamagedPartError(address)
    with _translate_decoding_errors(address):
        return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def get_stored_checksum(content: bytes) -> bytes:
    """Return the checksum that a file declares. It is empty in format version 1."""
    start = _find_checksum_offset(content)
    return b"" if start is None else content[start : start + _CHECKSUM_LENGTH]


def _find_checksum_offset(content: bytes) -> int | None:
    prefix_offset = content.rfind(_CHECKSUM_PREFIX)
    return None if prefix_offset < 0 else prefix_offset + len(_CHECKSUM_PREFIX)


def _verify_checksum(content: bytes, address: str) -> bool:
    """Return whether the file has a checksum, and raise `DamagedPartError` if it differs."""
    start = _find_checksum_offset(content)
    if start is not None and get_stored_checksum(content) != _compute_checksum(content, start):
        raise DamagedPartError(address)
    return start is not None


@contextmanager
def _translate_decoding_errors(address: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        # pyarrow's subclass is also an ArrowException, but the file is not at fault.
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        # The content is in memory, so an OSError is pyarrow's report of a corrupt page or footer.
        raise DamagedPartError(address) from error


def _compute_checksum(content: bytes | bytearray, checksum_offset: int) -> bytes:
    """Return the hexadecimal CRC-32 of every byte other than the stored checksum."""
    view = memoryview(content)
    crc = zlib.crc32(view[:checksum_offset])
    crc = zlib.crc32(view[checksum_offset + _CHECKSUM_LENGTH :], crc)
    return f"{crc:0{_CHECKSUM_LENGTH}x}".encode()


class PartFile:
    """A verified Parquet file of any readable format version, which is read in the current schema.

    Args:
        dataset: The dataset that the file belongs to.
        content: The whole file.
        address: Names the file in error messages.

    Raises:
        DamagedPartError: From every method, if the checksum differs or the content cannot be decoded.
        DataError: If the format version is unknown.
    """

    def __init__(self, dataset: DatasetName, content: bytes, address: str) -> None:
        self._schema = SCHEMAS[dataset]
        self._dataset = dataset
        self._address = address
        self._has_checksum = _verify_checksum(content, address)
        self.checksum = get_stored_checksum(content)
        with _translate_decoding_errors(self._address):
            self._file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            self._stored_schema = self._file.schema_arrow
            self._stored_names = set(self._stored_schema.names)
        self._version = (self._stored_schema.metadata or {}).get(FORMAT_VERSION_KEY, b"unknown")
        if self._version not in _READABLE_VERSIONS:
            raise DataError(
                f"{address} has result format {self._version.decode(errors='replace')};"
                f" this sonofleet reads 1 to {FORMAT_VERSION}",
                public_message="the results have another format version",
                code=ErrorCode.UNSUPPORTED_FORMAT_VERSION,
            )
        if not REQUIRED_COLUMNS[dataset] <= self._stored_names:
            raise DamagedPartError(address)

    @property
    def needs_upgrade(self) -> bool:
        """Whether the file lacks the checksum, or a column of the current schema."""
        return not self._has_checksum or not self._stored_names.issuperset(self._schema.names)

    def read_columns(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Read `columns`, by default all. A column that is newer than the file is derived if possible, or null."""
        names = self._schema.names if columns is None else columns
        schema = pa.schema([self._schema.field(name) for name in names], self._schema.metadata)
        with _translate_decoding_errors(self._address):
            stored = self._file.read([name for name in names if name in self._stored_names], use_threads=False)
            # Without a checksum, corrupt offsets and invalid UTF-8 would otherwise fail later.
            stored.validate(full=not self._has_checksum)
            arrays = [stored[name] if name in self._stored_names else self._derive_column(name) for name in names]
            return pa.Table.from_arrays(arrays, schema=schema)

    def _derive_column(self, name: str) -> pa.Array | pa.ChunkedArray:
        if self._dataset == "images" and name == "path":
            return self.read_columns(["source"])["source"]
        if self._dataset == "images" and name == "frame_id":
            return _derive_frame_ids(self.read_columns(["source", "frame", "status", "digest"]))
        if self._dataset == "images" and name == "best_of_plane":
            return self.read_columns(["best"])["best"]
        if self._dataset == "images" and name == "reason_codes":
            return _derive_reason_codes(self.read_columns(["status", "reason"]))
        return pa.nulls(self._file.metadata.num_rows, self._schema.field(name).type)


def _derive_frame_ids(rows: pa.Table) -> pa.Array:
    """Give version 1 rows the ids that they would have received when they were screened."""
    frame_ids = [
        format_frame_id(compute_file_id(source, digest), frame_index) if status == "ok" else None
        for source, frame_index, status, digest in zip(*rows.to_pydict().values(), strict=True)
    ]
    return pa.array(frame_ids, pa.string())


def _derive_reason_codes(rows: pa.Table) -> pa.Array:
    """Give earlier rows the codes of their reasons."""
    reason_codes = [
        _parse_reason_codes(reason) if status == "ok" else None
        for status, reason in zip(*rows.to_pydict().values(), strict=True)
    ]
    return pa.array(reason_codes, pa.list_(pa.string()))


def _parse_reason_codes(reason: str | None) -> list[str]:
    texts = decode_reasons(reason)
    return [code.value for text in texts for suffix, code in _REASON_CODES_BY_SUFFIX.items() if text.endswith(suffix)]
