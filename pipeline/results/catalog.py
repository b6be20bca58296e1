"""Which stored result belongs to which input file.

A *result* is all rows of one screened file. It is identified by its file id, and recognized by its content digest.
Its `source` is its path, until a different file takes that path: it is then *displaced* to `PATH#FILE_ID`. A result is
*detached* if no listed file is known to have its content, and only a detached result can move to another path.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.records import FileResult
from pipeline.data.sources import InputFile
from pipeline.results.schema import (
    FRAME_INDEX_BESIDE_RESULT,
    IMAGES_SCHEMA,
    IS_SCREENED,
    ImageRow,
    ResultTables,
    RunConfig,
    compute_file_id,
    format_displaced_source,
    get_file_ids,
    replace_columns,
)
from pipeline.results.serialization import build_error_row, build_run_columns, build_tables
from pipeline.results.store import ResultWriter

MAX_FAILURE_DAYS = 3
"""After failing in the same way on this many days, a file no longer fails the job."""

# Bounds the memory that is needed to rewrite an archive whose signatures have all changed.
_MAX_RELABELED_FILES_PER_PART = 8000


@dataclass(eq=False, slots=True)
class StoredResult:
    """The identity of one screened file's rows.

    Attributes:
        file_id: The prefix of its frames' `frame_id`.
        source: Its unique name in the results.
        path: Where the file was last seen, relative to the input directory.
        input_id: The id of that directory.
        signature: The file's signature at that time.
        digest: The hash of the screened content.
        study: The DICOM StudyInstanceUID, if any.
        instance: The DICOM SOPInstanceUID, if any.
        is_current: Whether screening the same content again would give the same rows.
        rows: The `source` under which its rows are stored, or the result itself until it is saved.
        is_detached: Whether the file is no longer at `path`.
    """

    file_id: str
    source: str
    path: str
    input_id: str
    signature: str
    digest: str
    study: str | None
    instance: str | None
    is_current: bool
    rows: str | FileResult
    is_detached: bool = False


class ResultCatalog:
    """The stored results and errors that a run may change, and its unsaved changes to them.

    Every method leaves a consistent state, and `save` commits all changes so far as one part.

    Args:
        store: The locked results directory.
        config: Stored with new rows.
        input_id: The id of the run's input directory.
        index: The rows of `store.get_index()`, with one for each result.
    """

    def __init__(self, store: ResultWriter, config: RunConfig, input_id: str, index: pa.Table) -> None:
        self._store = store
        self._config = config
        self._input_id = input_id
        self._index = index
        # Errors have the run's start time, so a run that passes midnight counts as one day.
        self._error_run_columns = build_run_columns(config, input_id, datetime.now(UTC))
        self._results_by_source: dict[str, StoredResult] = {}
        self._results_by_digest: dict[str, list[StoredResult]] = defaultdict(list)
        self._results_by_instance: dict[tuple[str, str | None, str | None], list[StoredResult]] = defaultdict(list)
        self._errors_by_source: dict[str, ImageRow] = {}
        self._changed_sources: set[str] = set()

    def load_rows(self, where: pc.Expression, is_current: pc.Expression) -> list[StoredResult]:
        """Load the index rows that the run may change, and return the results among them in stored order.

        An archive may hold millions of other rows, which are never converted to Python objects.

        Args:
            where: Selects the rows.
            is_current: Selects the results that screening would not change.
        """
        rows = self._index.filter(where)
        self._errors_by_source = {row["source"]: row for row in rows.filter(~IS_SCREENED).to_pylist()}
        screened = rows.filter(IS_SCREENED)
        columns = [
            get_file_ids(screened["frame_id"]),
            *screened.select(["source", "path", "input", "stamp", "digest", "study", "instance"]).columns,
            pc.is_in(screened["source"], screened.filter(is_current)["source"]),
            screened["source"],
        ]
        results = [StoredResult(*values) for values in zip(*(column.to_pylist() for column in columns), strict=True)]
        for result in results:
            self._register_result(result)
        return results

    def get_result(self, source: str) -> StoredResult | None:
        """Return the result that has this `source`."""
        return self._results_by_source.get(source)

    def find_result_by_content(self, digest: str, path: str) -> StoredResult | None:
        """Return the result that a file at `path` with this digest continues: its own, or else a detached one."""
        occupant = self._results_by_source.get(path)
        if occupant and occupant.digest == digest:
            return occupant
        candidates = self._results_by_digest.get(digest, ())
        detached_results = (result for result in candidates if result.is_detached)
        return max(detached_results, key=lambda result: result.path == path, default=None)

    def attach_result(self, result: StoredResult, file: InputFile) -> None:
        """Record that `file` has the content of `result`."""
        if result.is_current:
            self.remove_errors([file.source])
        elif (result.source, result.input_id, result.signature) == (file.source, self._input_id, file.signature):
            # After a change of model, this spares rewriting the whole archive before it is screened.
            return
        self._move_result(result, file.source)
        result.input_id = self._input_id
        result.signature = file.signature
        if len(self._changed_sources) >= _MAX_RELABELED_FILES_PER_PART:
            self.save()

    def add_result(self, file_result: FileResult) -> None:
        """Add a screened file. It replaces an earlier result only of the same content or DICOM instance."""
        source = file_result.source
        previous = self.find_result_by_content(file_result.digest, source) or self._find_same_instance(file_result)
        result = StoredResult(
            file_id=previous.file_id if previous else self._allocate_file_id(file_result),
            source=source,
            path=source,
            input_id=self._input_id,
            signature=file_result.signature,
            digest=file_result.digest,
            study=file_result.tags.study,
            instance=file_result.tags.instance,
            is_current=True,
            rows=file_result,
        )
        if previous:
            self._move_result(previous, source)
        else:
            self._displace_result(source)
        self._register_result(result)
        self.remove_errors([source])

    def add_error(self, file_result: FileResult) -> bool:
        """List a skipped or failed file, beside any result that has its `source`.

        Returns:
            Whether it had already failed in the same way on `MAX_FAILURE_DAYS` days.
        """
        row = build_error_row(file_result, self._error_run_columns)
        previous_row = self._errors_by_source.get(file_result.source)
        previous_day_count = 0
        if previous_row and _is_same_failure(previous_row, row):
            # Format version 1 did not count days.
            previous_day_count = previous_row["failure_days"] or 1
            is_new_day = row["screened_at"].date() != previous_row["screened_at"].date()
            row["failure_days"] = previous_day_count + is_new_day
        self._errors_by_source[file_result.source] = row
        self._changed_sources.add(file_result.source)
        return previous_day_count >= MAX_FAILURE_DAYS

    def remove_errors(self, sources: Collection[str]) -> list[str]:
        """Stop listing the errors of `sources`, and return those that have no result, for `ResultWriter.compact`."""
        for source in sources:
            self._errors_by_source.pop(source, None)
        self._changed_sources.update(sources)
        return [source for source in sources if source not in self._results_by_source]

    def save(self) -> None:
        """Commit all rows of each changed source as one part."""
        # Cleared first, so that a failed write is not repeated while the run is stopping.
        sources = sorted(self._changed_sources)
        self._changed_sources = set()
        results = [self._results_by_source[source] for source in sources if source in self._results_by_source]
        error_rows = [self._build_error_row(source) for source in sources if source in self._errors_by_source]
        if not results and not error_rows:
            return
        new_tables = self._build_new_tables(results)
        relabeled_tables = self._relabel_stored_rows(results)
        errors = pa.Table.from_pylist(error_rows, IMAGES_SCHEMA)
        images = pa.concat_tables([new_tables.images, relabeled_tables.images, errors])
        self._store.append_part(
            images.sort_by([("source", "ascending"), ("frame", "ascending")]),
            pa.concat_tables([new_tables.detections, relabeled_tables.detections]),
        )
        for result in results:
            result.rows = result.source

    def _move_result(self, result: StoredResult, path: str) -> None:
        if result.source != path:
            self._displace_result(path)
            self._rename_result(result, path)
        result.path = path
        result.is_detached = False
        self._changed_sources.add(path)

    def _displace_result(self, source: str) -> None:
        occupant = self._results_by_source.get(source)
        if occupant:
            self._rename_result(occupant, format_displaced_source(source, occupant.file_id))
            occupant.is_detached = True

    def _rename_result(self, result: StoredResult, source: str) -> None:
        previous_source = result.source
        self._changed_sources.update((previous_source, source))
        result.source = source
        self._results_by_source[source] = result
        del self._results_by_source[previous_source]

    def _register_result(self, result: StoredResult) -> None:
        self._results_by_source[result.source] = result
        self._results_by_digest[result.digest].append(result)
        if result.instance:
            self._results_by_instance[result.path, result.study, result.instance].append(result)

    def _find_same_instance(self, file_result: FileResult) -> StoredResult | None:
        """Return the result of which `file_result` is a corrected copy.

        Some anonymizers give one SOPInstanceUID to many files, so the path and the study must also be equal.
        """
        path = file_result.source
        candidates = self._results_by_instance.get((path, file_result.tags.study, file_result.tags.instance), ())
        for result in candidates:
            # This run may have moved or replaced it since it was registered.
            if result.path == path and self._results_by_source.get(result.source) is result:
                return result
        return None

    @cached_property
    def _file_ids(self) -> set[str]:
        return set(get_file_ids(self._index["frame_id"]).drop_null().to_pylist())

    def _allocate_file_id(self, file_result: FileResult) -> str:
        """The first choice is taken if a file with this path and content has since been renamed or corrected."""
        file_id = compute_file_id(file_result.source, file_result.digest)
        while file_id in self._file_ids:
            file_id = compute_file_id(file_result.source, file_id)
        self._file_ids.add(file_id)
        return file_id

    def _build_error_row(self, source: str) -> ImageRow:
        frame_index = FRAME_INDEX_BESIDE_RESULT if source in self._results_by_source else 0
        return self._errors_by_source[source] | ImageRow(frame=frame_index)

    def _build_new_tables(self, results: Sequence[StoredResult]) -> ResultTables:
        file_results = []
        identities = {}
        for result in results:
            if isinstance(result.rows, FileResult):
                file_results.append(replace(result.rows, source=result.source))
                identities[result.source] = (result.file_id, result.path)
        return build_tables(file_results, self._config, self._input_id, self._store.salt, identities=identities)

    def _relabel_stored_rows(self, results: Sequence[StoredResult]) -> ResultTables:
        """Read the saved results among `results`, with their present source, path, input and signature."""
        results_by_stored_source = {result.rows: result for result in results if isinstance(result.rows, str)}
        images, detections = self._store.read_results(results_by_stored_source)
        stored_sources = pa.array(list(results_by_stored_source), pa.string())

        def get_row_values(table: pa.Table, attribute: str) -> pa.ChunkedArray:
            values = [getattr(result, attribute) for result in results_by_stored_source.values()]
            return pc.take(pa.array(values, pa.string()), pc.index_in(table["source"], stored_sources))

        relabeled_images = replace_columns(
            images,
            source=get_row_values(images, "source"),
            path=get_row_values(images, "path"),
            input=get_row_values(images, "input_id"),
            stamp=get_row_values(images, "signature"),
        )
        return ResultTables(relabeled_images, replace_columns(detections, source=get_row_values(detections, "source")))


def _is_same_failure(previous_row: ImageRow, row: ImageRow) -> bool:
    def get_failure_key(failure: ImageRow) -> tuple[object, ...]:
        # The size, and the modification time or ETag. `chmod` changes only the third field.
        return failure["status"], failure["reason"], failure["input"], failure["stamp"].split(":")[:2]

    return row["status"] == "failed" and get_failure_key(previous_row) == get_failure_key(row)
