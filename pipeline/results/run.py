"""One screening run: find the files that need screening, and store their results as they arrive."""

import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import DataError, SonofleetError
from pipeline.core.records import FileResult, RunCounts
from pipeline.data.decoders.file_types import FileType, get_file_type_by_suffix
from pipeline.data.reader import build_error_result
from pipeline.data.sources import InputListing, create_input_source
from pipeline.inference.tta import count_parallel_views
from pipeline.results.exams import EXAMS_SCHEMA
from pipeline.results.exams.writer import ExamWriter
from pipeline.results.planning import plan_run, reject_incompatible_models
from pipeline.results.schema import RunConfig
from pipeline.results.store import ResultStore, ResultWriter
from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol
from pipeline.screening.flow import screen_files
from pipeline.screening.interfaces import ReaderPool, Screener
from pipeline.storage.paths import Location, resolve_address
from pipeline.storage.site_log import open_run_log

logger = logging.getLogger(__name__)

_SAVE_INTERVAL_S = 3


class ScreeningRun:
    """The state of one run. Use `open_run` to get one.

    Attributes:
        config: Stored with every row.
        store: The locked results directory.
        source: The input that the files are read from.
        pending_files: The listed files that had no up-to-date result when the run started.
        readable_files: Those of `pending_files` for which the listing reported no error.
        changes_results: Whether the run adds, moves or removes any row. It covers exams after `finalize`.
        exams: After `finalize`, the whole `exams` table.
        updated_studies: After `finalize`, the studies whose row in it is new or changed.
        persistently_failing_sources: The failed files so far that do not fail the job.
        counts: Totals so far.
        store_seconds: Time spent saving results so far.
    """

    def __init__(self, store: ResultWriter, config: RunConfig, listing: InputListing, audit: AuditSettings) -> None:
        self.config = config
        self.store = store
        self.source = listing.source
        self.store_seconds = 0.0
        self.persistently_failing_sources: set[str] = set()
        self.exams = EXAMS_SCHEMA.empty_table()
        self.updated_studies: set[str] = set()
        input_id = hashlib.sha256(ascii(self.source.address).encode()).hexdigest()[:16]
        # Before planning, which may already store rows that refer to the input.
        store.write_run_metadata(config, input_id, self.source.address)

        plan = plan_run(store, config, listing, input_id)
        self.pending_files = plan.pending_files
        self.readable_files = [file for file in self.pending_files if file.error is None]
        self.counts = RunCounts(unchanged=len(listing.files) - len(self.pending_files))
        self.changes_results = bool(
            plan.pending_files or plan.has_relabeled_results or plan.unlisted_error_sources or store.damaged_files
        )
        self._exam_writer = ExamWriter(store, config, audit)
        self._catalog = plan.catalog
        if self._exam_writer.needs_listed_studies:
            self._exam_writer.add_listed_studies(self._find_up_to_date_studies(listing))
            self._exam_writer.save_config()
        self._unlisted_error_sources = plan.unlisted_error_sources
        self._last_saved_at = time.monotonic()

    def _find_up_to_date_studies(self, listing: InputListing) -> list[str | None]:
        """Return the studies of the listed files that are not pending. A pending file may now hold another study."""
        # A renamed file's rows have its new name only after they are saved.
        self._catalog.save()
        sources = {file.source for file in listing.files}.difference(file.source for file in self.pending_files)
        is_listed = pc.field("source").isin(pa.array(sources, pa.string()))
        return list(self.store.get_index().filter(is_listed)["study"].unique().to_pylist())

    @property
    def max_useful_detectors(self) -> int | None:
        """The number of detector actors that the pending files can keep busy. None if their frame count is unknown.

        Each actor takes seconds to start, which a run of a few still images would not recover.
        """
        if any(get_file_type_by_suffix(file.suffix) != FileType.IMAGE for file in self.readable_files):
            return None
        return len(self.readable_files) * count_parallel_views(self.config.settings.views)

    def screen(self, readers: ReaderPool, screener: Screener) -> Iterator[list[FileResult]]:
        """Screen and record all pending files.

        Yields:
            The listing errors, then each batch of results after it is recorded. A batch is empty if no file finished
            within the flow's idle interval.
        """
        yield self.record_listing_errors()
        with closing(screen_files(self.readable_files, readers, screener, self.config.settings)) as batches:
            for file_results in batches:
                self.record_results(file_results)
                yield file_results

    def record_listing_errors(self) -> list[FileResult]:
        """Record and return the results of the pending files that are skipped or failed without being opened."""
        file_results = [build_error_result(file, file.error) for file in self.pending_files if file.error is not None]
        for result in file_results:
            level = logging.WARNING if result.status == "failed" else logging.INFO
            logger.log(level, "%s %r: %s", result.status, result.source, result.reason)
        self.record_results(file_results)
        return file_results

    def record_results(self, file_results: Sequence[FileResult]) -> None:
        """Count and buffer results, and save the buffer if the save interval has elapsed."""
        self._exam_writer.add_listed_studies(result.tags.study for result in file_results)
        for result in file_results:
            if result.status == "ok":
                self._catalog.add_result(result)
            elif self._catalog.add_error(result):
                self.persistently_failing_sources.add(result.source)
                self.counts.persistently_failed[result.reason or ""] += 1
                continue
            self.counts.add(result)
        self.save_if_due()

    def save_if_due(self) -> None:
        """Save the buffered results if the save interval has elapsed."""
        if time.monotonic() - self._last_saved_at >= _SAVE_INTERVAL_S:
            self.save_results()

    def save_results(self) -> None:
        """Commit the buffered results as one part."""
        started_at = time.monotonic()
        self._exam_writer.save_config()
        self._catalog.save()
        self._last_saved_at = time.monotonic()
        self.store_seconds += self._last_saved_at - started_at

    def finalize(self) -> None:
        """Save and compact, so that each frame is stored exactly once, and audit the exams.

        A file that is no longer listed keeps its result, but its error is removed.
        """
        sources_without_rows = self._catalog.remove_errors(self._unlisted_error_sources)
        self.save_results()
        self.store.compact(sources_without_rows)
        update = self._exam_writer.write_exams()
        self.exams = update.exams
        self.updated_studies = update.updated_studies
        self.changes_results |= update.has_changes


@contextmanager
def open_run(
    input_location: Location, output_directory: Location, config: RunConfig, audit: AuditSettings | None = None
) -> Iterator[ScreeningRun]:
    """List the input, lock the results directory and start the run's log.

    Recorded results are saved however the block exits. Only a normal exit compacts them and writes `exams/`.

    Args:
        input_location: A directory or one file.
        output_directory: May be inside the input directory, and is then excluded from the listing.
        config: A stored result is up to date only if it has an equivalent config.
        audit: By default, the bundled exam protocol and no forced exam type.

    Raises:
        DataError: If the two locations are the same, a first run has no supported file, or the directory holds
            foreign files, conflicting results or results of another anatomy.
        StorageError: If either location is inaccessible, or another run holds the lock.
    """
    if resolve_address(input_location) == resolve_address(output_directory):
        raise DataError(
            "--out is the input directory; choose another, so that results and input files stay separate",
            public_message="the results directory is the input directory",
        )
    listing = create_input_source(input_location).list_files(exclude=output_directory)
    store = ResultStore(output_directory)
    # Once there are results, an empty input only means that nothing new has arrived.
    if not store.has_results():
        listing.require_supported_files()

    with store.open_writer() as writer, open_run_log(output_directory):
        reject_incompatible_models(writer, config)
        writer.repair_and_upgrade()
        run = ScreeningRun(writer, config, listing, audit or AuditSettings(load_exam_protocol()))
        logger.info(
            "run started: input %r, model %s, setup %s, %d files pending, %d unchanged",
            run.source.address,
            config.model_id,
            config.id,
            len(run.pending_files),
            run.counts.unchanged,
        )
        try:
            yield run
        except BaseException:
            _save_after_error(run)
            raise
        run.finalize()
        counts = run.counts
        logger.info(
            "run finished: %d files screened, %d skipped, %d failed",
            counts.screened,
            counts.skipped.total(),
            counts.failed.total(),
        )


def _save_after_error(run: ScreeningRun) -> None:
    """A second failure must not hide the error that stopped the run."""
    try:
        run.save_results()
    except SonofleetError:
        logger.warning("the last results could not be saved", exc_info=True)
