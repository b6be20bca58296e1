"""Export to CSV, escaped so that a spreadsheet never evaluates a cell as a formula."""

import csv
import io
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.planes import STANDARD_PLANES
from pipeline.results.exams import EXAMS_SCHEMA, read_exams
from pipeline.results.export.counts import ExportCounts
from pipeline.results.queries import add_best_of_study_column
from pipeline.results.store import ResultStore
from pipeline.storage.paths import Location, write_bytes

_FRAME_COLUMNS = (
    "source",
    "frame",
    "status",
    "verdict",
    "quality",
    "reason",
    "best",
    "date",
    "study",
    "series",
    "make",
    "scanner_model",
    "station",
    "scanner",
    "model",
)
# These follow `best_of_study`, so that a spreadsheet made for format version 1 finds its columns where they were.
_LATER_FRAME_COLUMNS = (
    "plane",
    "plane_score",
    "best_of_plane",
    "accession",
    "operator",
    "frame_id",
    "reason_codes",
    "error_code",
    "pane_planes",
    "pane_plane_scores",
    "descriptions",
    "unconfirmed_planes",
)
_FRAME_ORDER = ("source", "frame")
_EXAM_ORDER = ("date", "study")
_LIST_SEPARATOR = "; "
# The last four are the full-width forms of the first four.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_CONTROL_PREFIXES = ("\t", "\r", "\n")
_DECIMAL_DIGITS = 4
_ROWS_PER_BATCH = 10_000


def export_frames_csv(store: ResultStore, output_path: Location) -> ExportCounts:
    """Write one row for each screened frame, and one for each file that was skipped or failed."""
    images = add_best_of_study_column(store.read_table("images", (*_FRAME_COLUMNS, *_LATER_FRAME_COLUMNS)))
    return _write_csv(
        images.select([*_FRAME_COLUMNS, "best_of_study", *_LATER_FRAME_COLUMNS]), _FRAME_ORDER, output_path
    )


def export_boxes_csv(store: ResultStore, output_path: Location) -> ExportCounts:
    """Write one row for each stored box."""
    detections = store.read_table("detections").drop_columns("setup")
    return _write_csv(detections, _FRAME_ORDER, output_path)


def export_exams_csv(store: ResultStore, output_path: Location) -> ExportCounts:
    """Write one row for each exam, with a column for each standard plane that holds its state."""
    exams = read_exams(store)
    table = exams.select([name for name in EXAMS_SCHEMA.names if name != "planes"])
    exam_indices = pc.list_parent_indices(exams["planes"])
    planes = pc.list_flatten(exams["planes"])
    for plane in STANDARD_PLANES:
        is_plane = pc.equal(pc.struct_field(planes, "plane"), plane)
        positions = pc.index_in(pa.arange(0, len(exams)), exam_indices.filter(is_plane))
        table = table.append_column(plane, pc.struct_field(planes, "state").filter(is_plane).take(positions))
    return _write_csv(table, _EXAM_ORDER, output_path)


def _write_csv(table: pa.Table, sort_columns: Sequence[str], output_path: Location) -> ExportCounts:
    buffer = io.StringIO()
    # A spreadsheet may split an unquoted string at a semicolon, and evaluate the remainder.
    writer = csv.writer(buffer, quoting=csv.QUOTE_STRINGS)
    writer.writerow(table.column_names)
    sorted_table = table.sort_by([(name, "ascending") for name in sort_columns])
    for batch in sorted_table.to_batches(_ROWS_PER_BATCH):
        formatted_columns = [map(_format_cell, column.to_pylist()) for column in batch.columns]
        writer.writerows(zip(*formatted_columns, strict=True))
    # Without a byte-order mark, Excel decodes the file with the local code page.
    write_bytes(output_path, buffer.getvalue().encode("utf-8-sig"))
    return ExportCounts(written=len(table), total=len(table))


def _format_cell(value: object) -> object:
    if isinstance(value, list):
        value = _LIST_SEPARATOR.join(map(_format_list_item, value))
    if isinstance(value, float):
        return round(value, _DECIMAL_DIGITS)
    if isinstance(value, str) and _needs_escaping(value):
        return f"'{value}"
    return value


def _format_list_item(item: object) -> str:
    """The items of a map are (key, value) tuples."""
    if isinstance(item, tuple):
        return ": ".join(item)
    return str(round(item, _DECIMAL_DIGITS) if isinstance(item, float) else item)


def _needs_escaping(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(_CONTROL_PREFIXES)
