"""The frames that a report holds, and the rows of its image list. frames.js documents and renders them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.queries import add_best_of_study_column
from pipeline.results.report.columns import EncodedTable, encode_table, join_lists
from pipeline.results.report.latest_run import RunInterval
from pipeline.results.schema import IS_SCREENED
from pipeline.results.source_frames import SOURCE_FRAME_COLUMNS
from pipeline.results.store import ResultStore

MAX_RECENT_FRAMES = 60_000
"""Of older frames, a report holds only the best of each exam's planes. Totals and drift detection use all frames."""

_COLUMNS = (
    *SOURCE_FRAME_COLUMNS,
    *("frame_id", "frames", "status", "screened_at", "setup", "best", "best_of_plane", "width", "height"),
    *("plane", "plane_score", "pane_planes", "verdict", "quality", "reason", "missing", "heat", "views"),
    *("date", "study", "scanner", "accession", "operator", "descriptions"),
)


def read_report_frames(store: ResultStore, screening_times: pa.ChunkedArray, exams: pa.Table) -> pa.Table:
    """Read the `images` rows of the most recent frames, and of the best frame of each plane of each exam.

    An exam's frames are consecutive. The oldest come first, so that a new run changes few of the detail scripts.

    Args:
        store: The results.
        screening_times: The `screened_at` of all screened frames. It lets older rows be dropped while reading.
        exams: The `exams` table.

    Returns:
        The rows, with the added columns `is_recent`, `best_of_exam_plane` and `exam_index` (a row of `exams`, or null).
    """
    best_frame_ids = pc.struct_field(pc.list_flatten(exams["planes"]), "frame_id").drop_null().combine_chunks()
    is_best_of_exam_plane = pc.field("frame_id").isin(best_frame_ids)
    recent_times = screening_times.sort("descending").slice(0, MAX_RECENT_FRAMES)
    is_recent = pc.field("screened_at") >= recent_times[-1] if len(recent_times) else pc.scalar(False)
    frames = store.read_table(
        "images", list(dict.fromkeys(_COLUMNS)), IS_SCREENED & (is_recent | is_best_of_exam_plane)
    )

    # Rows that tie with the oldest recent time can exceed the limit.
    age_ranks = pc.rank(frames["screened_at"].combine_chunks(), sort_keys="descending").to_numpy()
    exam_indices = pc.index_in(frames["study"], exams["study"].combine_chunks())
    frames = frames.append_column("is_recent", pa.array(age_ranks <= MAX_RECENT_FRAMES))
    frames = frames.append_column("best_of_exam_plane", pc.is_in(frames["frame_id"], best_frame_ids))
    frames = frames.append_column("exam_index", exam_indices)
    frames = frames.append_column("time", pc.coalesce(exams["screened_at"].take(exam_indices), frames["screened_at"]))
    frames = frames.filter(pc.field("is_recent") | pc.field("best_of_exam_plane"))
    return frames.sort_by([(name, "ascending") for name in ("time", "study", "source", "frame")]).drop_columns("time")


def select_frame_fields(frames: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Return the columns of the `Frame` type of frames.js."""
    return {
        "id": frames["frame_id"],
        "fileName": format_file_names(frames),
        "frameIndex": frames["frame"],
        "frameCount": frames["frames"],
        "configId": frames["setup"],
        "plane": frames["plane"],
        "verdict": frames["verdict"],
        "quality": frames["quality"],
        "reason": frames["reason"],
        "missingStructures": join_lists(frames["missing"], "\n"),
        "date": frames["date"],
        "scannerId": frames["scanner"],
        "isBestOfFile": frames["best_of_plane"],
    }


def encode_frame_list(frames: pa.Table, latest_run: RunInterval | None) -> EncodedTable:
    """Return the recent rows of `frames` as the `ListedFrame` type of frames.js."""
    frames = frames.append_column("row_index", pa.array(np.arange(len(frames))))
    frames = add_best_of_study_column(frames.drop_columns("heat").filter(pc.field("is_recent")))
    fields = select_frame_fields(frames) | {
        "rowIndex": frames["row_index"],
        "examIndex": frames["exam_index"],
        "accession": frames["accession"],
        "operator": frames["operator"],
        "isBestOfStudy": pc.or_(frames["best_of_study"], frames["best_of_exam_plane"]),
        "isInLatestRun": compute_latest_run_mask(frames, latest_run),
    }
    return encode_table(pa.table(fields))


def compute_latest_run_mask(table: pa.Table, latest_run: RunInterval | None) -> pa.ChunkedArray:
    """Return whether each row's `screened_at` is within `latest_run`."""
    start = pa.scalar(latest_run.start if latest_run else None, table["screened_at"].type)
    return pc.greater_equal(table["screened_at"], start)


def format_file_names(frames: pa.Table) -> pa.ChunkedArray:
    """Return each row's display name. The suffix of a displaced result's `source` would mean nothing to a reader."""
    displaced_names = pc.binary_join_element_wise(frames["path"], "(earlier file of this name)", " ")
    return pc.if_else(pc.equal(frames["source"], frames["path"]), frames["source"], displaced_names)
