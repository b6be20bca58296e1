"""The rows and cells of the report's exam worklist. exams.js documents and renders them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import stdtrit

from pipeline.results.report.columns import encode_table, join_lists
from pipeline.results.report.frames import compute_latest_run_mask, format_file_names
from pipeline.results.report.latest_run import RunInterval

_UPPER_QUANTILE = 0.975
# With more degrees of freedom, the page uses the last quantile, which is less than 0.3% too large.
_MAX_DEGREES_OF_FREEDOM = 500


def encode_exams(exams: pa.Table, frames: pa.Table, latest_run: RunInterval | None) -> dict[str, Any]:
    """Return the `exams`, `examPlanes` and `tQuantiles` fields of the `Report` type in main.js.

    Args:
        exams: The `exams` table.
        frames: The result of `read_report_frames`.
        latest_run: None if no frame was screened.
    """
    exam_fields = {
        "study": exams["study"],
        "accession": exams["accession"],
        "operator": exams["operator"],
        "scannerId": exams["scanner"],
        "date": exams["date"],
        "type": exams["exam_type"],
        "status": exams["status"],
        "isInLatestRun": compute_latest_run_mask(exams, latest_run),
        "statusReason": exams["status_reason"],
        "unassessedCount": exams["unassessed_count"],
        "planeCount": pc.list_value_length(exams["planes"]),
        "firstRowIndex": pc.index_in(exams["study"], frames["study"].combine_chunks()),
        "rowCount": np.bincount(frames["exam_index"].drop_null().to_numpy(), minlength=len(exams)),
        "imageCount": exams["image_count"],
    }
    planes = pa.Table.from_struct_array(pc.list_flatten(exams["planes"]).combine_chunks())
    plane_fields = {
        "plane": planes["plane"],
        "isRequired": planes["required"],
        "isGraded": planes["graded"],
        "state": planes["state"],
        "quality": planes["quality"],
        "reason": planes["reason"],
        "rowIndex": pc.index_in(planes["frame_id"], frames["frame_id"].combine_chunks()),
    }
    degrees_of_freedom = np.arange(1, _MAX_DEGREES_OF_FREEDOM + 1)
    return {
        "exams": encode_table(pa.table(exam_fields)),
        "examPlanes": encode_table(pa.table(plane_fields)),
        "tQuantiles": stdtrit(degrees_of_freedom, _UPPER_QUANTILE).round(4).tolist(),
    }


def list_exam_file_names(exams: pa.Table, frames: pa.Table) -> list[str]:
    """Return the names of each exam's files among `frames`, one on each line, for the worklist's search."""
    files = pa.table({"exam_index": frames["exam_index"], "name": format_file_names(frames)})
    names = files.group_by("exam_index", use_threads=False).aggregate([("name", "distinct")])
    row_indices = pc.index_in(pa.array(np.arange(len(exams), dtype=np.int32)), names["exam_index"].combine_chunks())
    return list(join_lists(names["name_distinct"].take(row_indices), "\n").to_pylist())
