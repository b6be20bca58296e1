"""Build the report of each exam in a results directory, and write the reports as files."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import InputError
from pipeline.results.exams import ExamRow, read_exams
from pipeline.results.export.counts import ExportCounts
from pipeline.results.export.dicom_sr.content import build_content
from pipeline.results.export.dicom_sr.document import build_document, encode_document
from pipeline.results.export.dicom_sr.observations import OBSERVATION_COLUMNS, list_observations
from pipeline.results.export.dicom_sr.study_files import STUDY_FILE_COLUMNS, read_study_files, translate_dicom_errors
from pipeline.results.queries import read_accepted_detections, read_configs
from pipeline.results.schema import IS_SCREENED, ImageRow
from pipeline.results.source_frames import SourceFrameReader
from pipeline.results.store import ResultStore
from pipeline.storage.paths import Location, write_bytes

logger = logging.getLogger(__name__)

_HAS_STUDY = pc.field("study").is_valid()
_EXAMS_PER_BATCH = 1000
# File names come last, so that renaming a file does not change its report.
_FRAME_ORDER = [(column, "ascending") for column in ("study", "instance", "frame", "digest", "source")]


class ExamReport(NamedTuple):
    """An encoded report. `unreadable_file_count` of its images are referenced by their stored UIDs."""

    sop_instance_uid: str
    content: bytes
    unreadable_file_count: int


class ExamReportBuilder:
    """Builds the reports of one results directory, whose rows it reads once."""

    def __init__(self, store: ResultStore, frame_reader: SourceFrameReader) -> None:
        self._frame_reader = frame_reader
        self._exams = read_exams(store)
        images = store.read_table("images", ["status", *STUDY_FILE_COLUMNS, *OBSERVATION_COLUMNS], IS_SCREENED)
        is_dicom_without_study = pc.field("instance").is_valid() & ~_HAS_STUDY
        self.sources_without_study: list[str] = images.filter(is_dicom_without_study)["source"].unique().to_pylist()
        self._images = images.filter(_HAS_STUDY).sort_by(_FRAME_ORDER)
        self._configs = read_configs(store, self._images["setup"].unique().to_pylist())
        is_graded_in_study = _HAS_STUDY & pc.field("verdict").is_valid()
        self._accepted = read_accepted_detections(store, ["study", "verdict"], is_graded_in_study)

    def iter_exams(self) -> Iterator[tuple[ExamRow, list[ImageRow]]]:
        """Yield each exam with its screened frames."""
        row_ranges = _find_study_row_ranges(self._images)
        for batch in self._exams.to_batches(_EXAMS_PER_BATCH):
            for exam in batch.to_pylist():
                # A run that is still writing may have removed the exam's rows between the two reads.
                if exam["study"] in row_ranges:
                    yield exam, self._images[row_ranges[exam["study"]]].to_pylist()

    def build_report(self, exam: ExamRow, rows: Sequence[ImageRow]) -> ExamReport:
        """Build the report of an item of `iter_exams`. Raises `InputError` if its files allow no valid report."""
        files = read_study_files(rows, self._frame_reader)
        observations = list_observations(exam, rows, self._configs)
        with translate_dicom_errors():
            content = build_content(exam, observations, files.instances_by_source, self._accepted)
            report = build_document(exam["study"], files, content, exam["screened_at"])
            return ExamReport(report.SOPInstanceUID, encode_document(report), files.unreadable_count)


def export_structured_reports(
    store: ResultStore, frame_reader: SourceFrameReader, output_directory: Location
) -> ExportCounts:
    """Write `SOP_INSTANCE_UID.dcm` for each exam.

    Returns:
        Counts of reports, and the reason for each omitted one, under the name of one of its files.
    """
    builder = ExamReportBuilder(store, frame_reader)
    omission_reasons = dict.fromkeys(builder.sources_without_study, "the DICOM header has no StudyInstanceUID")
    written_count = 0
    unreadable_file_count = 0
    for exam, rows in builder.iter_exams():
        try:
            report = builder.build_report(exam, rows)
        except InputError as error:
            source = rows[0]["source"]
            omission_reasons[source] = str(error)
            logger.warning("cannot export a structured report for the study of %r", source, exc_info=True)
            continue
        write_bytes(output_directory / f"{report.sop_instance_uid}.dcm", report.content)
        written_count += 1
        unreadable_file_count += report.unreadable_file_count
    total_count = written_count + len(omission_reasons)
    return ExportCounts(written_count, total_count, omission_reasons, unreadable_file_count=unreadable_file_count)


def _find_study_row_ranges(images: pa.Table) -> dict[str, slice]:
    """Return the rows of each study in a table that is sorted by `study`."""
    row_ranges = {}
    start = 0
    for item in sorted(images["study"].value_counts().to_pylist(), key=lambda item: item["values"]):
        row_ranges[item["values"]] = slice(start, start + item["counts"])
        start += item["counts"]
    return row_ranges
