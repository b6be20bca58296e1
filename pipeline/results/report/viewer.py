"""The boxes and heatmaps of the report's frame viewer. viewer.js documents and renders them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.core.geometry import compute_containment_mask
from pipeline.results.report.bundle import ReportBundle
from pipeline.results.report.columns import encode_table, join_lists
from pipeline.results.report.frames import select_frame_fields
from pipeline.results.schema import BOX_COLUMNS, RunConfig
from pipeline.results.store import ResultStore
from pipeline.screening.protocol import StructureRequirement

FRAMES_PER_DETAIL_SCRIPT = 500

# A box with a lower score is displayed only if it counts for the verdict.
_MIN_DISPLAY_SCORE = 0.15
_STRUCTURE_SCHEMA = pa.schema(
    {
        "setup": pa.string(),
        "structure": pa.string(),
        "label": pa.int32(),
        "min_score": pa.float32(),
        "max_count": pa.int32(),
    }
)


def describe_config(config: RunConfig) -> dict[str, Any]:
    """Return the `Config` type of viewer.js."""
    structures = []
    for name in config.classes:
        requirement = _get_requirement(config, name)
        display_name = requirement.display_name if requirement else None
        structures.append({"name": name, "displayName": display_name or name, "isRequired": requirement is not None})
    return {
        "plane": config.plane or "",
        "title": config.protocol.title if config.protocol else "",
        "structures": structures,
    }


def write_detail_scripts(
    bundle: ReportBundle,
    store: ResultStore,
    frames: pa.Table,
    thumbnail_urls: Sequence[str | None],
    configs: Mapping[str, RunConfig],
) -> list[str]:
    """Write the `FrameDetails` of viewer.js, in scripts that the page loads on demand.

    Returns:
        The URL of the script for each run of `FRAMES_PER_DETAIL_SCRIPT` consecutive rows of `frames`.
    """
    boxes = _read_displayed_boxes(store, frames, configs)
    script_urls = []
    for start in range(0, len(frames), FRAMES_PER_DETAIL_SCRIPT):
        end = start + FRAMES_PER_DETAIL_SCRIPT
        rows = frames[start:end]
        fields = select_frame_fields(rows) | {
            "width": rows["width"],
            "height": rows["height"],
            "panes": rows["panes"],
            "panePlanes": join_lists(rows["pane_planes"], "\n"),
            "planeScore": rows["plane_score"],
            "thumbnailUrl": pa.array(thumbnail_urls[start:end], pa.string()),
            "boxes": join_lists(boxes[start:end], ","),
            "heatmap": join_lists(rows["heat"], ","),
            "viewCount": pc.list_value_length(rows["views"]),
            "descriptions": _join_descriptions(rows["descriptions"]),
        }
        script_urls.append(bundle.add_data_script("registerData", encode_table(pa.table(fields))))
    return script_urls


def _get_requirement(config: RunConfig, class_name: str) -> StructureRequirement | None:
    return config.protocol.get_requirement(class_name) if config.protocol else None


def _join_descriptions(column: pa.ChunkedArray) -> pa.Array:
    descriptions = column.combine_chunks()
    return join_lists(pa.ListArray.from_arrays(descriptions.offsets, descriptions.items), "\n")


def _build_structure_table(configs: Mapping[str, RunConfig]) -> pa.Table:
    """Return a row for each class of each config, since two models can use one name for different structures."""
    rows = [
        {
            "setup": config_id,
            "structure": name,
            "label": label,
            "min_score": (_get_requirement(config, name) or StructureRequirement()).min_score,
            "max_count": config.max_per_class[label],
        }
        for config_id, config in configs.items()
        for label, name in enumerate(config.classes)
    ]
    return pa.Table.from_pylist(rows, _STRUCTURE_SCHEMA)


def _read_displayed_boxes(store: ResultStore, frames: pa.Table, configs: Mapping[str, RunConfig]) -> pa.ListArray:
    """Return the top boxes of each class in each pane of each frame, as the flattened `Box` values of viewer.js.

    The selection is vectorized over all frames, of which a report can hold several hundred thousand.
    """
    structures = _build_structure_table(configs)
    lowest_score = min([_MIN_DISPLAY_SCORE, *structures["min_score"].to_pylist()])
    is_candidate = pc.field("source").isin(frames["source"].unique()) & (pc.field("score") >= lowest_score)
    boxes = store.read_table("detections", ["source", "frame", "structure", "score", *BOX_COLUMNS], is_candidate)
    frame_keys = frames.select(["source", "frame", "setup"]).append_column("row", pa.array(np.arange(len(frames))))
    boxes = boxes.join(frame_keys, ["source", "frame"], join_type="inner", use_threads=False).drop_columns("source")
    boxes = boxes.join(structures, ["setup", "structure"], join_type="inner", use_threads=False)
    boxes = boxes.drop_columns(["setup", "structure"])
    boxes = boxes.filter(pc.field("score") >= pc.min_element_wise(pc.field("min_score"), _MIN_DISPLAY_SCORE))
    boxes = boxes.sort_by("row")
    boxes = boxes.append_column("pane", pa.array(_compute_pane_indices(boxes, frames["panes"])))
    group_names = ("row", "label", "pane")
    boxes = boxes.sort_by([*((name, "ascending") for name in group_names), ("score", "descending")])
    ranks = _compute_ranks_in_groups(np.column_stack([boxes[name] for name in group_names]))
    boxes = boxes.filter(ranks < boxes["max_count"].to_numpy())

    scores = boxes["score"].to_numpy()
    values = [
        *(boxes[name].to_numpy().round() for name in BOX_COLUMNS),
        # Truncated, so that a score below a protocol's threshold is never displayed as reaching it.
        np.floor(100 * scores),
        boxes["label"].to_numpy(),
        scores >= boxes["min_score"].to_numpy(),
    ]
    offsets = len(values) * np.searchsorted(boxes["row"].to_numpy(), np.arange(len(frames) + 1))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), np.column_stack(values).astype(np.int32).ravel())


def _compute_pane_indices(boxes: pa.Table, panes: pa.ChunkedArray) -> NDArray[np.int32]:
    """Return the pane that contains each box's center. `boxes` is sorted by `row`, which indexes `panes`."""
    pane_indices = np.zeros(len(boxes), np.int32)
    row_indices = boxes["row"].to_numpy()
    x0, y0, x1, y1 = (boxes[name].to_numpy() for name in BOX_COLUMNS)
    centers_xy = np.column_stack([x0 + x1, y0 + y1]) / 2
    for row_index in np.flatnonzero(pc.list_value_length(panes).to_numpy() > 1).tolist():
        frame_boxes = slice(*np.searchsorted(row_indices, [row_index, row_index + 1]))
        for pane_index, pane in enumerate(panes[row_index].as_py()):
            pane_indices[frame_boxes][compute_containment_mask(centers_xy[frame_boxes], pane)] = pane_index
    return pane_indices


def _compute_ranks_in_groups(sorted_keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each row's zero-based index among the consecutive rows of `sorted_keys`, (N, K), that equal it."""
    row_indices = np.arange(len(sorted_keys))
    is_group_start = np.diff(sorted_keys, axis=0, prepend=-1).any(axis=1)
    return row_indices - np.maximum.accumulate(np.where(is_group_start, row_indices, 0))
