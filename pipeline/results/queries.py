"""Queries on stored results that evaluation, exports and the report share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.detections import Detections
from pipeline.core.geometry import Window
from pipeline.core.records import VERDICTS_WORST_FIRST
from pipeline.inference.selection import select_detections
from pipeline.results.schema import BOX_COLUMNS, IS_SCREENED, ImageRow, RunConfig
from pipeline.results.store import ResultStore
from pipeline.screening.protocol import StructureRequirement

HAS_DETECTIONS = IS_SCREENED & pc.field("error_code").is_null()
"""Selects the screened frames, other than those whose boxes were in a damaged file."""

type FrameKey = tuple[str, int]
"""The `source` and `frame` columns, which identify a frame in both datasets."""


@dataclass(frozen=True)
class AcceptedDetections:
    """The boxes on which the verdicts are based, without the lower-scoring ones that `detections` also stores.

    Attributes:
        class_names: What the labels index. See `merge_class_names`.
        rows: The `images` row of each screened frame.
        detections_by_frame: Has a key for every row.
    """

    class_names: list[str]
    rows: list[ImageRow]
    detections_by_frame: dict[FrameKey, Detections]


def get_frame_key(row: ImageRow) -> FrameKey:
    """Return the key of an `images` row."""
    return row["source"], row["frame"]


def get_panes(row: ImageRow) -> list[Window]:
    """Return the `panes` column as windows."""
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in row["panes"]]


def group_rows_by_source(rows: Iterable[ImageRow]) -> dict[str, list[ImageRow]]:
    """Group `images` rows by file, with each file's rows in frame order."""
    rows_by_source = defaultdict(list)
    for row in rows:
        rows_by_source[row["source"]].append(row)
    return {source: sorted(file_rows, key=get_frame_key) for source, file_rows in rows_by_source.items()}


def read_configs(store: ResultStore, config_ids: Iterable[str]) -> dict[str, RunConfig]:
    """Read each distinct config once. The result is sorted by id."""
    return {config_id: store.read_config(config_id) for config_id in sorted(set(config_ids))}


def merge_class_names(configs: Iterable[RunConfig]) -> list[str]:
    """Return the union of the configs' classes, in order of first occurrence.

    Models of different planes may use one name for different structures. A label then identifies a structure only
    together with its frame's config, so group the configs by plane before aggregating over frames.
    """
    return list(dict.fromkeys(name for config in configs for name in config.classes))


def get_max_per_class(config: RunConfig, class_names: Sequence[str]) -> list[int]:
    """Reindex `config.max_per_class` by `class_names`. A class that the model lacks gets 0."""
    max_counts = dict(zip(config.classes, config.max_per_class, strict=True))
    return [max_counts.get(name, 0) for name in class_names]


def read_detections_by_frame(
    store: ResultStore, class_names: Sequence[str], where: pc.Expression | None = None
) -> dict[FrameKey, Detections]:
    """Read stored boxes. A frame without boxes has no key.

    Args:
        store: The results.
        class_names: What the labels are to index. A structure that is not among them gets label -1.
        where: A filter on `source`, `frame`, `structure`, `score` or the coordinates.
    """
    table = store.read_table("detections", ["source", "frame", "structure", "score", *BOX_COLUMNS], where)
    labels_by_name = {name: label for label, name in enumerate(class_names)}
    labels = [labels_by_name.get(name, -1) for name in table["structure"].to_pylist()]
    boxes_xyxy = np.column_stack([table[name] for name in BOX_COLUMNS])
    detections = Detections.from_arrays(boxes_xyxy, table["score"], labels)

    row_indices_by_frame = defaultdict(list)
    frame_keys = zip(table["source"].to_pylist(), table["frame"].to_pylist(), strict=True)
    for row_index, frame_key in enumerate(frame_keys):
        row_indices_by_frame[frame_key].append(row_index)
    return {frame_key: detections[np.array(indices)] for frame_key, indices in row_indices_by_frame.items()}


def read_accepted_detections(
    store: ResultStore, columns: Sequence[str], where: pc.Expression | None = None
) -> AcceptedDetections:
    """Read each screened frame's boxes that reach the protocol's minimum score, up to each class's limit per pane.

    Args:
        store: The results.
        columns: The `images` columns that the caller needs in `AcceptedDetections.rows`.
        where: A filter on those columns, `source`, `frame` or `setup`.
    """
    all_columns = list(dict.fromkeys(["source", "frame", "status", "error_code", "setup", "panes", *columns]))
    images = store.read_table("images", all_columns, HAS_DETECTIONS if where is None else HAS_DETECTIONS & where)
    rows: list[ImageRow] = images.to_pylist()
    configs = read_configs(store, (row["setup"] for row in rows))
    class_names = merge_class_names(configs.values())
    min_scores = {config_id: _get_min_scores(config, class_names) for config_id, config in configs.items()}
    max_per_class = {config_id: get_max_per_class(config, class_names) for config_id, config in configs.items()}

    is_selected = None if where is None else pc.field("source").isin(images["source"].unique())
    stored_detections = read_detections_by_frame(store, class_names, is_selected)
    accepted_detections = {}
    for row in rows:
        frame_key = get_frame_key(row)
        accepted_detections[frame_key] = select_detections(
            stored_detections.get(frame_key, Detections.empty()),
            max_per_class[row["setup"]],
            min_scores=min_scores[row["setup"]],
            panes=get_panes(row),
        )
    return AcceptedDetections(class_names, rows, accepted_detections)


def _get_min_scores(config: RunConfig, class_names: Sequence[str]) -> list[float]:
    """A class that the protocol does not require gets the default threshold."""
    requirements = [config.protocol.get_requirement(name) if config.protocol else None for name in class_names]
    return [(requirement or StructureRequirement()).min_score for requirement in requirements]


def get_latest_value(images: pa.Table, column: str) -> str:
    """Return a string column's value in the most recently screened row. `images` must not be empty."""
    latest_index = pc.index(images["screened_at"], pc.max(images["screened_at"])).as_py()
    return str(images[column][latest_index].as_py())


def get_study_keys(images: pa.Table) -> pa.ChunkedArray:
    """Return each row's `study`. A file without one is a study of its own, keyed by its `source`."""
    return pc.coalesce(images["study"], images["source"])


def add_best_of_study_column(images: pa.Table) -> pa.Table:
    """Append `best_of_study`, which is true for each study's frame with the best verdict and then the best quality.

    It is computed on reading, because the files of one study can arrive in different runs. A study that has no
    graded frame has no best one.

    Args:
        images: Has the columns `source`, `study`, `verdict` and `quality`.
    """
    verdict_ranks = pc.index_in(images["verdict"], pa.array(VERDICTS_WORST_FIRST)).fill_null(-1).to_numpy()
    qualities = images["quality"].fill_null(0).to_numpy()
    best_first_order = np.lexsort((-qualities, -verdict_ranks))
    study_indices = get_study_keys(images).combine_chunks().dictionary_encode().indices.to_numpy()
    _, first_occurrences = np.unique(study_indices[best_first_order], return_index=True)
    is_best = np.zeros(len(images), bool)
    is_best[best_first_order[first_occurrences]] = True
    has_verdict = verdict_ranks >= 0
    return images.append_column("best_of_study", pa.array(is_best & has_verdict))
