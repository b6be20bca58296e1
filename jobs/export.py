"""`sonofleet export`: write results as CSV, COCO or DICOM Structured Reports.

The exporters are imported in the functions that use them, to keep `--help` fast.
"""

import argparse
from collections import Counter
from typing import TYPE_CHECKING

from jobs.common.arguments import add_moved_input_argument, parse_location_argument
from jobs.common.entry_point import run_as_module
from jobs.common.models import add_model_group_argument
from jobs.common.terminal import ExitStatus, escape_text, format_count, is_ray_job
from pipeline.core.errors import DataError
from pipeline.storage.paths import Location, list_names, translate_io_errors

if TYPE_CHECKING:
    from pipeline.results.export.counts import ExportCounts
    from pipeline.results.store import ResultStore

_ITEM_NOUNS_BY_FORMAT = {"csv": "row", "csv-boxes": "row", "csv-exams": "row", "coco": "frame", "sr": "report"}
_SINGLE_FILE_FORMATS = ("csv", "csv-boxes", "csv-exams")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("directory", type=parse_location_argument, metavar="DIR", help="the --out directory of screen")
    parser.add_argument(
        "--format",
        choices=tuple(_ITEM_NOUNS_BY_FORMAT),
        required=True,
        help="a row per frame, box or exam; a dataset to correct and train on; or a DICOM structured report per exam",
    )
    parser.add_argument(
        "--out", type=parse_location_argument, required=True, help="a new file for CSV, otherwise a new directory"
    )
    add_model_group_argument(parser, "for coco: the plane to export, if several were graded")
    add_moved_input_argument(parser)


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Export the results. The status is `PARTIAL_FAILURE` if any item had to be omitted."""
    if options.plane and options.format != "coco":
        raise argparse.ArgumentTypeError("--plane applies only to --format coco")

    from pipeline.results.store import ResultStore

    store = ResultStore(options.directory)
    store.require_results()
    with translate_io_errors(options.out, "export to"):
        _reject_existing_output(options.out, is_single_file=options.format in _SINGLE_FILE_FORMATS)
        counts = _export_results(store, options)

    written_items = format_count(counts.written, _ITEM_NOUNS_BY_FORMAT[options.format])
    print(escape_text(f"Wrote {written_items} to {options.out}"))
    if counts.excluded:
        print(f"Not exported: {format_count(counts.excluded, 'frame')} not graded as this plane")
    if counts.unreadable_file_count:
        file_count = format_count(counts.unreadable_file_count, "file")
        print(f"Referenced by stored UIDs: {file_count} that moved or changed (see --input)")
    if counts.omitted:
        _print_omissions(counts)
        return ExitStatus.PARTIAL_FAILURE
    return ExitStatus.SUCCESS


def _print_omissions(counts: "ExportCounts") -> None:
    # The output of a Ray job leaves the site, so it must not name files.
    if is_ray_job():
        reasons = Counter(counts.omission_reasons.values()).items()
        lines = [f"  {count:,}: {reason}" for reason, count in reasons]
    else:
        lines = [f"  {source}: {reason}" for source, reason in counts.omission_reasons.items()]
    summary = "" if lines else " the scan moved or changed (see --input)"
    print(f"Left out {counts.omitted:,}:{summary}", *map(escape_text, lines), sep="\n")


def _reject_existing_output(output: Location, *, is_single_file: bool) -> None:
    """An earlier export may hold a user's corrections. An empty directory is accepted."""
    if not output.exists():
        return
    if is_single_file:
        raise DataError(f"{output} exists already; pass a new file as --out")
    if output.is_file() or list_names(output):
        raise DataError(f"{output} exists already; pass a new directory as --out")


def _export_results(store: "ResultStore", options: argparse.Namespace) -> "ExportCounts":
    from pipeline.results.export.coco import export_coco
    from pipeline.results.export.csv_tables import export_boxes_csv, export_exams_csv, export_frames_csv
    from pipeline.results.source_frames import SourceFrameReader

    csv_exporters = {"csv": export_frames_csv, "csv-boxes": export_boxes_csv, "csv-exams": export_exams_csv}
    if options.format in csv_exporters:
        return csv_exporters[options.format](store, options.out)
    if options.format == "coco":
        return export_coco(store, options.out, options.input, options.plane)

    # Only this format needs highdicom.
    from pipeline.results.export.dicom_sr.reports import export_structured_reports

    counts = export_structured_reports(store, SourceFrameReader(store, options.input), options.out)
    if not counts.total:
        raise DataError("no DICOM file was screened, and a structured report must refer to one")
    return counts


if __name__ == "__main__":
    run_as_module("export")
