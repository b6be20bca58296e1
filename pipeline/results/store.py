"""The results directory, on disk or in S3. A crash at any point leaves it readable.

Rows are stored in numbered parts. A part is one Parquet file in `images/` and one of the same name in `detections/`.

- The `images` file is the commit marker: it is written last and removed first.
- All rows of a source (an input file) are in one part.
- If two parts hold the same source or the same file id, the higher-numbered one supersedes the other. So one part
  can replace a result, or move it to another source, atomically.
"""

import logging
import re
import secrets
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import DataError, ErrorCode
from pipeline.results.part_files import DamagedPartError, PartFile, encode_part_file, get_stored_checksum
from pipeline.results.schema import (
    IS_BEST_OF_PLANE,
    IS_SCREENED,
    SCHEMAS,
    DatasetName,
    ResultTables,
    RunConfig,
    get_file_ids,
    replace_columns,
)
from pipeline.storage.local import PARTIAL_SUFFIX
from pipeline.storage.lock import WriteLock, acquire_write_lock
from pipeline.storage.paths import (
    Location,
    create_directory,
    has_file,
    is_local,
    list_names,
    parse_location,
    read_bytes,
    translate_io_errors,
)
from pipeline.storage.s3 import retry_s3_request

logger = logging.getLogger(__name__)

_EXAMS_SUBDIRECTORY = "exams"
_EXAMS_NAME = "exams.parquet"
EXAMS_FILENAME = f"{_EXAMS_SUBDIRECTORY}/{_EXAMS_NAME}"
_DAMAGED_SUBDIRECTORY = "damaged"

_PART_NAME_PATTERN = re.compile(r"part-(\d+)\.parquet")
_FILE_PATTERNS_BY_SUBDIRECTORY = {
    "images": _PART_NAME_PATTERN,
    "detections": _PART_NAME_PATTERN,
    _EXAMS_SUBDIRECTORY: re.compile(re.escape(_EXAMS_NAME)),
}
# Parquet readers ignore files whose names start with these.
_IGNORED_NAME_PREFIXES = (".", "_")
# Smaller parts are merged up to this size, which bounds both the file count and the memory of a merge.
_MIN_ROWS_PER_PART = 8000
_KEY_COLUMNS = ("source", "frame_id")
_INDEX_COLUMNS = (
    *_KEY_COLUMNS,
    *("frame", "path", "status", "reason", "error_code", "failure_days", "best", "best_of_plane", "study", "instance"),
    *("model", "setup", "screened_at", "input", "stamp", "digest"),
)
_SALT_FILENAME = "salt"
_SALT_BYTES = 16
_READ_ACTION = "read the results"
_WRITE_ACTION = "write results to"


class ResultStore:
    """Read access to a results directory, which need not exist yet.

    Methods raise `StorageError` if the disk or S3 fails, and `DataError` if a stored file is missing or corrupt.
    """

    def __init__(self, directory: Location) -> None:
        self.directory = directory

    def list_parts(self, dataset: DatasetName = "images") -> list[int]:
        """Return the ids of a dataset's parts, oldest first."""
        matches = (_PART_NAME_PATTERN.fullmatch(name) for name in self._list_names(dataset))
        return sorted(int(match[1]) for match in matches if match)

    def has_results(self) -> bool:
        """Whether at least one part is committed."""
        return bool(self.list_parts())

    def require_results(self) -> None:
        """Raise `DataError` unless at least one part is committed."""
        if not self.has_results():
            raise DataError(f"{self.directory} holds no results; pass the --out directory of `sonofleet screen`")

    def read_table(
        self, dataset: DatasetName, columns: Sequence[str] | None = None, where: pc.Expression | None = None
    ) -> pa.Table:
        """Read the rows of a dataset that no later part supersedes.

        Args:
            dataset: The dataset's name.
            columns: Defaults to all. Must include `source`, and every column that `where` uses.
            where: A row filter. It is applied to each part in turn, which limits memory.
        """
        keys_by_part = {}
        tables_by_part = {}
        for part_id in self.list_parts():
            images_file = self._open_part_file("images", part_id)
            keys_by_part[part_id] = images_file.read_columns(_KEY_COLUMNS)
            part_file = images_file if dataset == "images" else self._open_part_file(dataset, part_id)
            table = part_file.read_columns(columns)
            tables_by_part[part_id] = table if where is None else table.filter(where)
        schema = SCHEMAS[dataset]
        empty_table = schema.empty_table().select(columns or schema.names)
        return _concatenate_current_rows(tables_by_part, _find_superseded_sources(keys_by_part), empty_table)

    def read_signature_and_config_ids(self) -> tuple[str, set[str]]:
        """Return what `ResultWriter.compute_signature` and `get_config_ids` would, without the lock or the index."""
        checksums_by_part = {}
        config_ids = set()
        for part_id in self.list_parts():
            images_file = self._open_part_file("images", part_id)
            checksums_by_part[part_id] = images_file.checksum
            config_ids.update(images_file.read_columns(["setup"])["setup"].unique().to_pylist())
        return _format_signature(checksums_by_part), config_ids

    def read_config(self, config_id: str) -> RunConfig:
        """Read the config that a value of the `setup` column refers to."""
        path = self._get_config_path(config_id)
        try:
            return RunConfig.model_validate_json(self._read_file(path) or b"")
        except ValueError as error:
            raise DataError(f"{path} is missing or damaged; rerun the same screen command to restore it") from error

    def read_input_location(self, input_id: str) -> Location | None:
        """Read the directory that a value of the `input` column refers to. Returns None if it is not recorded."""
        content = self._read_file(self._get_input_address_path(input_id))
        if content is None:
            return None
        address = content.decode(errors="surrogateescape")
        if "://" in address and not is_local(self.directory):
            # Reuse the endpoint and credentials of the results.
            return self.directory.with_segments(address)
        return parse_location(address)

    def read_root_file(self, filename: str) -> bytes | None:
        """Read a file by its path relative to the results directory. Returns None if it does not exist."""
        return self._read_file(self.directory / filename)

    @contextmanager
    def open_writer(self) -> Iterator["ResultWriter"]:
        """Lock the directory for one run, and verify its parts.

        Raises:
            DataError: If a dataset's directory holds other files, or the results have a later format version.
            StorageError: If another run holds the lock.
        """
        for subdirectory, pattern in _FILE_PATTERNS_BY_SUBDIRECTORY.items():
            self._reject_foreign_files(subdirectory, pattern)
        with acquire_write_lock(self.directory) as lock:
            yield ResultWriter(self.directory, lock)

    def _reject_foreign_files(self, subdirectory: str, pattern: re.Pattern[str]) -> None:
        for name in self._list_names(subdirectory):
            if not name.startswith(_IGNORED_NAME_PREFIXES) and not pattern.fullmatch(name):
                raise DataError(
                    f"{self.directory / subdirectory} holds files that are not results;"
                    " move them, or choose another --out",
                    public_message="the results directory holds other files",
                )

    def _open_part_file(self, dataset: DatasetName, part_id: int) -> PartFile:
        path = self._get_part_path(dataset, part_id)
        content = self._read_file(path)
        if content is None:
            raise DamagedPartError(str(path))
        return PartFile(dataset, content, str(path))

    def _read_file(self, path: Location) -> bytes | None:
        """Return None if the file does not exist."""
        with translate_io_errors(path, _READ_ACTION):
            try:
                return retry_s3_request(lambda: read_bytes(path))
            except FileNotFoundError:
                return None
            except PermissionError:
                # Under an IAM policy that is limited to a prefix, this is also the response for a missing key.
                if has_file(path):
                    raise
                return None

    def _list_names(self, subdirectory: str) -> list[str]:
        with translate_io_errors(self.directory, _READ_ACTION):
            return list_names(self.directory / subdirectory)

    def _get_part_path(self, dataset: DatasetName, part_id: int) -> Location:
        return self.directory / dataset / f"part-{part_id:08}.parquet"

    def _get_config_path(self, config_id: str) -> Location:
        return self.directory / "setups" / f"{config_id}.json"

    def _get_input_address_path(self, input_id: str) -> Location:
        return self.directory / "inputs" / input_id


class ResultWriter(ResultStore):
    """Write access to a locked results directory. Use `ResultStore.open_writer` to get one.

    No stored row changes before `repair_and_upgrade`, so a run can still be refused until it calls that.

    Attributes:
        salt: The directory's secret key for scanner ids.
        damaged_files: The Parquet files that were missing or corrupt, as `DATASET/part-N.parquet`.
        initial_signature: `compute_signature` when the directory was locked.
        changed_studies: The studies that have a row in any part that was since written or removed.
    """

    def __init__(self, directory: Location, lock: WriteLock) -> None:
        super().__init__(directory)
        self.damaged_files: list[str] = []
        self.changed_studies: set[str] = set()
        self._lock = lock
        self._checksums_by_part: dict[int, bytes] = {}
        self._indexes_by_part: dict[int, pa.Table] = {}
        self._superseded_sources: dict[int, list[str]] | None = None
        self._outdated_part_files: list[tuple[int, DatasetName]] = []
        self._damaged_part_files: list[tuple[int, DatasetName]] = []

        committed_ids = self.list_parts("images")
        self._uncommitted_ids = set(self.list_parts("detections")).difference(committed_ids)
        self._next_part_id = max([*committed_ids, *self._uncommitted_ids], default=0) + 1
        for part_id in committed_ids:
            self._inspect_part(part_id)
        self.initial_signature = self.compute_signature()
        with translate_io_errors(directory, _WRITE_ACTION):
            # Readers can then open both datasets even after a crash before the first part.
            for dataset in SCHEMAS:
                create_directory(directory / dataset)
        self.salt = self._load_or_create_salt()

    def get_index(self) -> pa.Table:
        """Return the identifying columns of each file's best frame of each plane, and of each unscreened file."""
        empty_table = SCHEMAS["images"].empty_table().select(_INDEX_COLUMNS)
        rows = _concatenate_current_rows(self._indexes_by_part, self._get_superseded_sources(), empty_table)
        return rows.filter(IS_BEST_OF_PLANE | ~IS_SCREENED)

    def get_config_ids(self) -> set[str]:
        """Return the values of the `setup` column, including those of superseded rows."""
        return {value for index in self._indexes_by_part.values() for value in index["setup"].unique().to_pylist()}

    def compute_signature(self) -> str:
        """Return a text that changes whenever the content of `images/` does."""
        return _format_signature(self._checksums_by_part)

    def read_indexed_rows(self, columns: Sequence[str], where: pc.Expression) -> pa.Table:
        """Like `read_table` for `images`, but open only the parts with a match. `where` must use indexed columns."""
        tables_by_part = {
            part_id: self._open_part_file("images", part_id).read_columns(columns).filter(where)
            for part_id, index in self._indexes_by_part.items()
            if len(index.filter(where))
        }
        empty_table = SCHEMAS["images"].empty_table().select(columns)
        if not tables_by_part:
            return empty_table
        return _concatenate_current_rows(tables_by_part, self._get_superseded_sources(), empty_table)

    def write_root_file(self, filename: str, content: bytes) -> None:
        """Write a file atomically, by its path relative to the results directory."""
        self._write_file(self.directory / filename, content)

    def repair_and_upgrade(self) -> None:
        """Remove what an interrupted run left incomplete, repair damaged parts, and migrate older formats.

        Each step replaces or removes one file atomically, and the next writer continues after a crash.
        """
        self._remove_incomplete_files()
        # Newest first. DuckDB takes the schema of the first file, and requires its columns in all the others.
        for part_id, dataset in sorted({*self._outdated_part_files, *self._damaged_part_files}, reverse=True):
            if (part_id, dataset) in self._damaged_part_files:
                self._repair_part(part_id, dataset)
            else:
                self._write_part_file(dataset, part_id, self._open_part_file(dataset, part_id).read_columns())
        if self._outdated_part_files:
            logger.info("migrated %d Parquet files to the current format", len(self._outdated_part_files))

    def write_run_metadata(self, config: RunConfig, input_id: str, address: str) -> None:
        """Store what the `setup` and `input` columns of a run's rows refer to."""
        for row_config in config.list_configs():
            self._write_file(self._get_config_path(row_config.id), row_config.model_dump_json(indent=2).encode())
        self._write_file(self._get_input_address_path(input_id), address.encode(errors="surrogateescape"))

    def read_results(self, sources: Collection[str]) -> ResultTables:
        """Read the screened frames of `sources`, with their boxes. Only the parts that hold them are opened."""
        images = [SCHEMAS["images"].empty_table()]
        detections = [SCHEMAS["detections"].empty_table()]
        remaining_sources = pa.array(list(sources), pa.string())
        for part_id, index in reversed(self._indexes_by_part.items()):
            if not len(remaining_sources):
                break
            is_requested = pc.field("source").isin(remaining_sources)
            part_sources = index.select(["source"]).filter(is_requested)["source"].unique()
            if len(part_sources):
                images.append(self._open_part_file("images", part_id).read_columns().filter(is_requested & IS_SCREENED))
                detections.append(self._open_part_file("detections", part_id).read_columns().filter(is_requested))
                remaining_sources = remaining_sources.filter(pc.invert(pc.is_in(remaining_sources, part_sources)))
        return ResultTables(pa.concat_tables(images), pa.concat_tables(detections))

    def append_part(self, images: pa.Table, detections: pa.Table) -> None:
        """Commit a new part, which supersedes earlier rows of its sources. It must hold all rows of each source."""
        part_id = self._next_part_id
        self._next_part_id += 1
        self._write_part_file("detections", part_id, detections)
        self._write_part_file("images", part_id, images)

    def compact(self, sources_to_remove: Collection[str] = ()) -> None:
        """Delete superseded rows and all rows of `sources_to_remove`, and merge small parts."""
        superseded_sources = self._get_superseded_sources()
        removed_sources = pa.array(list(sources_to_remove), pa.string())
        group: dict[int, set[str]] = {}
        group_row_count = 0
        # Oldest first, so that a crash cannot make a removed source's superseded rows current again.
        for part_id, index in list(self._indexes_by_part.items()):
            obsolete_sources = set(index["source"].filter(pc.is_in(index["source"], removed_sources)).to_pylist())
            obsolete_sources.update(superseded_sources.get(part_id, ()))
            if obsolete_sources or len(index) < _MIN_ROWS_PER_PART:
                group[part_id] = obsolete_sources
                group_row_count += len(index)
            if group_row_count >= _MIN_ROWS_PER_PART:
                self._merge_parts(group)
                group = {}
                group_row_count = 0
        if len(group) > 1 or any(group.values()):
            self._merge_parts(group)

    def _get_superseded_sources(self) -> dict[int, list[str]]:
        if self._superseded_sources is None:
            self._superseded_sources = _find_superseded_sources(self._indexes_by_part)
        return self._superseded_sources

    def _merge_parts(self, obsolete_sources_by_part: Mapping[int, Collection[str]]) -> None:
        def read_current_rows(dataset: DatasetName) -> pa.Table:
            tables = {part_id: self._open_part_file(dataset, part_id).read_columns() for part_id in part_ids}
            return _concatenate_current_rows(tables, obsolete_sources_by_part, SCHEMAS[dataset].empty_table())

        part_ids = list(obsolete_sources_by_part)
        images = read_current_rows("images")
        if len(images):
            self.append_part(images, read_current_rows("detections"))
        for part_id in part_ids:
            self._remove_part(part_id)
        logger.info("compacted %d parts into %d rows", len(part_ids), len(images))

    def _inspect_part(self, part_id: int) -> None:
        """Index a part, and record whether it needs a repair or an upgrade."""
        for dataset in ("images", "detections"):
            try:
                part_file = self._open_part_file(dataset, part_id)
                if part_file.needs_upgrade:
                    # A file without a checksum is verified by decoding it.
                    part_file.read_columns()
                    self._outdated_part_files.append((part_id, dataset))
                if dataset == "images":
                    self._indexes_by_part[part_id] = part_file.read_columns(_INDEX_COLUMNS)
                    self._checksums_by_part[part_id] = part_file.checksum
            except DamagedPartError:
                self._damaged_part_files.append((part_id, dataset))
                return

    def _repair_part(self, part_id: int, damaged_dataset: DatasetName) -> None:
        """Move what cannot be read to `damaged/`, and make the part's files due for screening."""
        name = f"{damaged_dataset}/{self._get_part_path(damaged_dataset, part_id).name}"
        logger.warning("%s is missing or damaged; its files are screened again if they are still in the input", name)
        self.damaged_files.append(name)
        self._copy_to_quarantine("detections", part_id)
        if damaged_dataset == "images":
            self._copy_to_quarantine("images", part_id)
            self._remove_part(part_id)
            return
        # The verdicts are intact, and are all that remains of a file that has left the input.
        images = self._open_part_file("images", part_id).read_columns()
        is_screened = pc.equal(images["status"], "ok")
        error_codes = pc.if_else(is_screened, ErrorCode.DETECTIONS_LOST.value, images["error_code"])
        self._write_part_file("images", part_id, replace_columns(images, error_code=error_codes))
        self._write_part_file("detections", part_id, SCHEMAS["detections"].empty_table())

    def _copy_to_quarantine(self, dataset: DatasetName, part_id: int) -> None:
        content = self._read_file(self._get_part_path(dataset, part_id))
        if content is not None:
            # The CRC keeps two damaged files with the same part id apart.
            name = f"{dataset}-part-{part_id:08}-{zlib.crc32(content):08x}.parquet"
            self._write_file(self.directory / _DAMAGED_SUBDIRECTORY / name, content)

    def _remove_incomplete_files(self) -> None:
        paths = [self._get_part_path("detections", part_id) for part_id in self._uncommitted_ids]
        for subdirectory in _FILE_PATTERNS_BY_SUBDIRECTORY:
            partial_names = [name for name in self._list_names(subdirectory) if name.endswith(PARTIAL_SUFFIX)]
            paths += [self.directory / subdirectory / name for name in partial_names]
        for path in paths:
            self._remove_file(path)

    def _load_or_create_salt(self) -> bytes:
        path = self.directory / _SALT_FILENAME
        salt = self._read_file(path)
        if salt is None:
            salt = secrets.token_hex(_SALT_BYTES).encode()
            self._write_file(path, salt)
        return salt

    def _write_part_file(self, dataset: DatasetName, part_id: int, table: pa.Table) -> None:
        content = encode_part_file(table)
        self._write_file(self._get_part_path(dataset, part_id), content)
        if dataset == "images":
            self._indexes_by_part[part_id] = table.select(_INDEX_COLUMNS)
            self._checksums_by_part[part_id] = get_stored_checksum(content)
            self._record_change(table)

    def _remove_part(self, part_id: int) -> None:
        self._remove_file(self._get_part_path("images", part_id))
        if part_id in self._indexes_by_part:
            del self._checksums_by_part[part_id]
            self._record_change(self._indexes_by_part.pop(part_id))
        self._remove_file(self._get_part_path("detections", part_id))

    def _record_change(self, images: pa.Table) -> None:
        self.changed_studies.update(images["study"].unique().drop_null().to_pylist())
        self._superseded_sources = None

    def _write_file(self, path: Location, content: bytes) -> None:
        with translate_io_errors(self.directory, _WRITE_ACTION):
            self._lock.write_file(path, content)

    def _remove_file(self, path: Location) -> None:
        with translate_io_errors(self.directory, _WRITE_ACTION):
            self._lock.remove_file(path)


def _format_signature(checksums_by_part: Mapping[int, bytes]) -> str:
    return repr(sorted(checksums_by_part.items()))


def _find_superseded_sources(keys_by_part: Mapping[int, pa.Table]) -> dict[int, list[str]]:
    """Return, by part id, the sources whose name or file id also occurs in a later part.

    Args:
        keys_by_part: `_KEY_COLUMNS` of each part's `images` rows.
    """
    if len(keys_by_part) <= 1:
        return {}
    keys = pa.concat_tables(table.select(_KEY_COLUMNS) for table in keys_by_part.values())
    part_ids = np.repeat(list(keys_by_part), [len(table) for table in keys_by_part.values()])
    is_superseded = np.zeros(len(keys), bool)
    # Vectorized: a store may hold millions of sources, of which few are superseded.
    for column in (keys["source"], get_file_ids(keys["frame_id"])):
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        key_indices = encoded.indices.to_numpy()
        latest_part_ids = np.zeros(len(encoded.dictionary), part_ids.dtype)
        np.maximum.at(latest_part_ids, key_indices, part_ids)
        is_superseded |= (part_ids < latest_part_ids[key_indices]) & column.is_valid().to_numpy()

    sources_by_part: dict[int, list[str]] = {}
    superseded_sources = keys["source"].filter(is_superseded).to_pylist()
    for part_id, source in zip(part_ids[is_superseded].tolist(), superseded_sources, strict=True):
        sources_by_part.setdefault(part_id, []).append(source)
    return sources_by_part


def _concatenate_current_rows(
    tables_by_part: Mapping[int, pa.Table],
    obsolete_sources_by_part: Mapping[int, Collection[str]],
    empty_table: pa.Table,
) -> pa.Table:
    tables = []
    for part_id, table in tables_by_part.items():
        obsolete_sources = obsolete_sources_by_part.get(part_id)
        tables.append(table.filter(~pc.field("source").isin(list(obsolete_sources))) if obsolete_sources else table)
    return pa.concat_tables([*tables, empty_table])
