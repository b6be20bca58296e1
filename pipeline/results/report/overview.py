"""The report's aggregates over all stored rows. main.js and overview.js document them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.planes import BRAIN_PLANES, PLANE_NAMES, STANDARD_PLANES
from pipeline.results.schema import IS_BEST_OF_PLANE, IS_SCREENED, UNTAGGED_SCANNER_ID, ImageRow, RunConfig

_SCANNER_NAME_COLUMNS = ("make", "scanner_model", "station")
OVERVIEW_COLUMNS = (
    *_SCANNER_NAME_COLUMNS,
    *("source", "status", "reason", "verdict", "setup", "screened_at", "best", "best_of_plane"),
    *("scanner", "date", "study", "plane", "operator"),
)
"""The `images` columns that `build_overview` needs."""

_MAX_LISTED_FAILURES = 2000
_MAX_TREND_DATES = 120
# From the head down, as guidelines list them.
_PLANE_ORDER = sorted(STANDARD_PLANES, key=lambda plane: plane not in ("mid-sagittal", *BRAIN_PLANES))


def build_overview(images: pa.Table, configs: Mapping[str, RunConfig]) -> dict[str, Any]:
    """Return the filters' options, and the trend, model and failure fields of the `Report` type in main.js.

    Args:
        images: All rows, with `OVERVIEW_COLUMNS`.
        configs: The configs of the screened rows, by id.
    """
    screened = images.filter(IS_SCREENED)
    shown_planes = screened["plane"].unique().to_pylist()
    return {
        "planeOrder": _PLANE_ORDER,
        "planes": [plane for plane in PLANE_NAMES if plane in shown_planes],
        "months": pc.strftime(images["date"].unique().drop_null(), "%Y-%m").unique().sort().to_pylist(),
        "operators": images.filter(IS_SCREENED | pc.field("study").is_valid())["operator"].unique().to_pylist(),
        "scannerNames": _build_scanner_names(screened),
        "untaggedFileCount": len(screened.filter(pc.field("best") & pc.field("study").is_null())),
        "trends": _build_trends(screened),
        "models": _build_model_usage(screened, configs),
        "unscreenedFiles": _summarize_unscreened_files(images),
    }


def _build_scanner_names(screened: pa.Table) -> dict[str, str]:
    """Return display names by scanner id."""
    scanners = screened.group_by(["scanner", *_SCANNER_NAME_COLUMNS]).aggregate([])
    return {row["scanner"]: _format_scanner_name(row) for row in scanners.sort_by("scanner").to_pylist()}


def _format_scanner_name(row: ImageRow) -> str:
    if row["scanner"] == UNTAGGED_SCANNER_ID:
        return "Scanner not recorded"
    device = " ".join(filter(None, (row["make"], row["scanner_model"])))
    station = row["station"]
    if station and device:
        return f"{station} ({device})"
    return station or device


def _build_trends(screened: pa.Table) -> dict[str, list[tuple[str, int, int]]]:
    """Return each scanner's (date, graded image count, standard image count), oldest first."""
    best_frames = screened.select(["scanner", "date", "verdict", "best_of_plane"])
    best_frames = best_frames.filter(IS_BEST_OF_PLANE & pc.field("verdict").is_valid())
    best_frames = best_frames.append_column("standard", pc.equal(best_frames["verdict"], "standard"))
    daily_counts = best_frames.group_by(["scanner", "date"]).aggregate([("standard", "count"), ("standard", "sum")])
    trends = defaultdict(list)
    for row in daily_counts.sort_by("date").to_pylist():
        trends[row["scanner"]].append((str(row["date"]), row["standard_count"], row["standard_sum"]))
    return {scanner_id: trend[-_MAX_TREND_DATES:] for scanner_id, trend in trends.items()}


def _build_model_usage(screened: pa.Table, configs: Mapping[str, RunConfig]) -> list[dict[str, Any]]:
    """Return one record per model, most recently used first. A classifier counts every frame that it has seen."""
    usage_by_config = screened.group_by("setup").aggregate([("screened_at", name) for name in ("min", "max", "count")])
    rows_by_model = defaultdict(list)
    for row in usage_by_config.sort_by([("screened_at_max", "descending"), ("setup", "ascending")]).to_pylist():
        config = configs[row["setup"]]
        if config.protocol is not None:
            rows_by_model[config.model_id, config.parent_model_id, f"Grading: {config.protocol.title}"].append(row)
        if config.classifier_id is not None:
            rows_by_model[config.classifier_id, None, "Recognizing planes"].append(row)
    return [
        {
            "id": model_id,
            "parentId": parent_id,
            "purpose": purpose,
            "firstUsed": f"{min(row['screened_at_min'] for row in rows):%Y-%m-%d}",
            "lastUsed": f"{rows[0]['screened_at_max']:%Y-%m-%d}",
            "frameCount": sum(row["screened_at_count"] for row in rows),
        }
        for (model_id, parent_id, purpose), rows in rows_by_model.items()
    ]


def _summarize_unscreened_files(images: pa.Table) -> dict[str, Any]:
    failed = images.filter(pc.field("status") == "failed").select(["source", "reason"])
    skip_reasons = images.filter(pc.field("status") == "skipped")["reason"]
    return {
        "failedCount": len(failed),
        "failedFiles": failed.sort_by("source").slice(0, _MAX_LISTED_FAILURES).to_pylist(),
        "skippedCounts": [(entry["values"], entry["counts"]) for entry in skip_reasons.value_counts().to_pylist()],
    }
