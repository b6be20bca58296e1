"""What the files of each study say about it: its tags, its image counts and its exam type."""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.exams.config import AuditConfig
from pipeline.results.exams.groups import flatten_lists, take_first_by_group
from pipeline.results.schema import UNTAGGED_SCANNER_ID
from pipeline.screening.exam_recognition import ExamTypeRecognizer

FILE_COLUMNS = (
    *("source", "status", "instance", "digest", "screened_at"),
    *("accession", "operator", "scanner", "date", "descriptions"),
)

_DESCRIPTIONS_TYPE = pa.list_(pa.struct([("key", pa.string()), ("value", pa.string())]))


def summarize_studies(files: pa.Table, exam_count: int) -> pa.Table:
    """Return each exam's tags and counts, and `is_routed`: whether the audit applies to it.

    Args:
        files: One row for each screened or failed file, with `FILE_COLUMNS`, `exam_index` and `is_routed`.
        exam_count: The number of exams, each of which has a file.
    """
    images = _merge_copies(files)
    aggregations = [
        ("is_screened", "sum"),
        ("is_assessed", "sum"),
        ("is_routed", "any"),
        ("date", "min"),
        ("screened_at", "max"),
        ("attempted_at", "max"),
        ([], "count_all"),
    ]
    totals = images.group_by("exam_index", use_threads=False).aggregate(aggregations).sort_by("exam_index")
    has_only_failures = pc.equal(totals["is_screened_sum"], 0)
    is_routed = pc.if_else(has_only_failures, totals["is_routed_any"], pc.greater(totals["is_assessed_sum"], 0))
    unassessed_counts = pc.subtract(totals["count_all"], totals["is_assessed_sum"].cast(pa.int64()))
    columns = {
        "accession": _select_most_common(images, "accession", exam_count),
        "operator": _select_most_common(images, "operator", exam_count),
        "scanner": _select_most_common(images, "scanner", exam_count).fill_null(UNTAGGED_SCANNER_ID),
        "date": totals["date_min"],
        "image_count": totals["is_screened_sum"],
        "unassessed_count": unassessed_counts,
        # A failed file is retried by every run, which is no change to its exam.
        "screened_at": pc.coalesce(totals["screened_at_max"], totals["attempted_at_max"]),
        "is_routed": is_routed,
    }
    return pa.table(columns)


def _merge_copies(files: pa.Table) -> pa.Table:
    """Return one row for each SOP instance. A failed or unrouted file does not matter if a copy was assessed."""
    is_screened = pc.equal(files["status"], "ok")
    content_keys = pc.if_else(is_screened, files["digest"], files["source"])
    is_tagged = pc.not_equal(files["scanner"], UNTAGGED_SCANNER_ID)
    keys = {"exam_index": files["exam_index"], "image_key": pc.coalesce(files["instance"], content_keys)}
    values = {
        "is_screened": (is_screened, "any"),
        "is_routed": (files["is_routed"], "any"),
        "is_assessed": (pc.and_(is_screened, files["is_routed"]), "any"),
        "screened_at": (pc.if_else(is_screened, files["screened_at"], None), "max"),
        "attempted_at": (files["screened_at"], "max"),
        "date": (files["date"], "min"),
        "accession": (files["accession"], "min"),
        "operator": (files["operator"], "min"),
        "scanner": (pc.if_else(is_tagged, files["scanner"], None), "min"),
    }
    table = pa.table(keys | {name: column for name, (column, _) in values.items()})
    aggregations = [(name, function) for name, (_, function) in values.items()]
    images = table.group_by(list(keys), use_threads=False).aggregate(aggregations)
    return images.rename_columns({f"{name}_{function}": name for name, function in aggregations})


def _select_most_common(images: pa.Table, column: str, exam_count: int) -> pa.ChunkedArray:
    """Return each exam's most common value, the alphabetically first of a tie, or null if it has none."""
    values = images.select(["exam_index", column]).drop_null()
    counts = values.group_by(values.column_names, use_threads=False).aggregate([([], "count_all")])
    most_common_first = [("count_all", "descending"), (column, "ascending")]
    return take_first_by_group(counts, "exam_index", exam_count, most_common_first)[column]


def match_exam_types(files: pa.Table, studies: Sequence[str], config: AuditConfig) -> list[set[str]]:
    """Return the types that fit each study. It is audited only if there is exactly one.

    Args:
        files: Has the columns `exam_index` and `descriptions`.
        studies: What `exam_index` indexes.
        config: A forced type that its rules no longer define is ignored.
    """
    recognizer = ExamTypeRecognizer(config.rules)
    descriptions_by_exam = _group_descriptions(files)
    matches = []
    for exam_index, study in enumerate(studies):
        forced_type = config.forced_types.get(study, "")
        if forced_type in config.rules.exam_types:
            matches.append({forced_type})
            continue
        exam_types = recognizer.match_exam_types(descriptions_by_exam[exam_index])
        fallback_type = config.fallback_types.get(study, "")
        if len(exam_types) != 1 and fallback_type in config.rules.exam_types:
            exam_types = {fallback_type}
        matches.append(exam_types)
    return matches


def _group_descriptions(files: pa.Table) -> dict[int, list[tuple[str, str]]]:
    row_indices, entries = flatten_lists(files["descriptions"].cast(_DESCRIPTIONS_TYPE))
    keywords, texts = entries.flatten()
    table = pa.table({"exam_index": files["exam_index"].take(row_indices), "keyword": keywords, "text": texts})
    distinct_rows = table.group_by(table.column_names, use_threads=False).aggregate([])
    descriptions_by_exam = defaultdict(list)
    for exam_index, keyword, text in zip(*distinct_rows.to_pydict().values(), strict=True):
        descriptions_by_exam[exam_index].append((keyword, text))
    return descriptions_by_exam
