"""The stored format: the columns of the `images` and `detections` datasets, and the run config.

The row types are the single definition of the columns. Each field is annotated with its Arrow type, and the Arrow
schemas are derived from them. docs/results.md gives the meaning of each column.

A nullable column can be added without a new format version: readers treat it as null in older files, and the next
writer adds it to them.
"""

import datetime
import hashlib
import operator
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Literal, NamedTuple, Self, TypedDict, get_type_hints

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from pipeline.core.records import FileStatus, Reason, Verdict
from pipeline.core.schema import FrozenModel
from pipeline.core.settings import ScreenSettings
from pipeline.screening.model_set import Grader, ModelSet
from pipeline.screening.protocol import PlaneProtocol

FORMAT_VERSION = 2
FORMAT_VERSION_KEY = b"sonofleet.format_version"
"""The key of `FORMAT_VERSION` in the metadata of every Parquet file."""
ALGORITHM_VERSION = 1
"""Increment it only if stored verdicts must be recomputed: every archive is then screened again."""
FRAME_INDEX_BESIDE_RESULT = -1
"""The `frame` of a skipped or failed file whose earlier result is kept under the same `source`."""
IS_SCREENED = pc.field("status") == "ok"
IS_BEST_OF_PLANE = pc.field("best_of_plane")
"""Selects each file's best frame of each plane, which includes its `best` frame. It is derived for older parts."""
BOX_COLUMNS = ("x0", "y0", "x1", "y1")
UNTAGGED_SCANNER_ID = "untagged"
"""The `scanner` of files whose tags identify no scanner."""

_REASON_SEPARATOR = "; "
_FILE_ID_LENGTH = 16

type DatasetName = Literal["images", "detections"]


class _ImageRowV1(TypedDict, total=False):
    source: Annotated[str, pa.string()]
    frame: Annotated[int, pa.int32()]
    status: Annotated[FileStatus, pa.string()]
    reason: Annotated[str | None, pa.string()]
    verdict: Annotated[Verdict | None, pa.string()]
    quality: Annotated[float | None, pa.float32()]
    missing: Annotated[Sequence[str] | None, pa.list_(pa.string())]
    best: Annotated[bool, pa.bool_()]
    confidence: Annotated[float | None, pa.float32()]
    agreement: Annotated[float | None, pa.float32()]
    brightness: Annotated[float, pa.float32()]
    grain: Annotated[float, pa.float32()]
    frames: Annotated[int, pa.int32()]
    width: Annotated[int, pa.int32()]
    height: Annotated[int, pa.int32()]
    panes: Annotated[Sequence[Sequence[int]], pa.list_(pa.list_(pa.int32()))]
    views: Annotated[Sequence[str], pa.list_(pa.string())]
    heat: Annotated[Sequence[float], pa.list_(pa.float32())]
    date: Annotated[datetime.date | None, pa.date32()]
    study: Annotated[str | None, pa.string()]
    series: Annotated[str | None, pa.string()]
    instance: Annotated[str | None, pa.string()]
    scanner: Annotated[str, pa.string()]
    make: Annotated[str | None, pa.string()]
    scanner_model: Annotated[str | None, pa.string()]
    station: Annotated[str | None, pa.string()]
    spacing_x_mm: Annotated[float | None, pa.float32()]
    spacing_y_mm: Annotated[float | None, pa.float32()]
    model: Annotated[str, pa.string()]
    setup: Annotated[str, pa.string()]
    screened_at: Annotated[datetime.datetime, pa.timestamp("ms", "UTC")]
    input: Annotated[str, pa.string()]
    stamp: Annotated[str, pa.string()]
    digest: Annotated[str, pa.string()]


class ImageRow(_ImageRowV1, total=False):
    """One screened frame, or one file that was skipped or failed.

    A key is absent if a query did not select it. In the row of an unscreened file, the frame's columns are null.
    In that of a frame which no model grades, the verdict's columns are.
    """

    frame_id: Annotated[str | None, pa.string()]
    path: Annotated[str, pa.string()]
    error_code: Annotated[str | None, pa.string()]
    failure_days: Annotated[int | None, pa.int32()]
    plane: Annotated[str | None, pa.string()]
    plane_score: Annotated[float | None, pa.float32()]
    pane_planes: Annotated[Sequence[str] | None, pa.list_(pa.string())]
    pane_plane_scores: Annotated[Sequence[float] | None, pa.list_(pa.float32())]
    best_of_plane: Annotated[bool | None, pa.bool_()]
    reason_codes: Annotated[Sequence[str] | None, pa.list_(pa.string())]
    accession: Annotated[str | None, pa.string()]
    operator: Annotated[str | None, pa.string()]
    descriptions: Annotated[Sequence[tuple[str, str]] | None, pa.map_(pa.string(), pa.string())]
    unconfirmed_planes: Annotated[Sequence[str] | None, pa.list_(pa.string())]


class _DetectionRowV1(TypedDict, total=False):
    source: Annotated[str, pa.string()]
    frame: Annotated[int, pa.int32()]
    structure: Annotated[str, pa.string()]
    score: Annotated[float, pa.float32()]
    x0: Annotated[float, pa.float32()]
    y0: Annotated[float, pa.float32()]
    x1: Annotated[float, pa.float32()]
    y1: Annotated[float, pa.float32()]
    spacing_x_mm: Annotated[float | None, pa.float32()]
    spacing_y_mm: Annotated[float | None, pa.float32()]
    model: Annotated[str, pa.string()]
    setup: Annotated[str, pa.string()]


class DetectionRow(_DetectionRowV1, total=False):
    """One box, in pixels of the whole frame."""

    plane: Annotated[str | None, pa.string()]


class ResultTables(NamedTuple):
    """The rows of the same files in both datasets."""

    images: pa.Table
    detections: pa.Table


def build_arrow_schema(row_type: type) -> pa.Schema:
    """Return the schema of a `TypedDict` whose fields are annotated with Arrow types."""
    annotations = get_type_hints(row_type, include_extras=True)
    arrow_types = {name: annotation.__metadata__[0] for name, annotation in annotations.items()}
    return pa.schema(arrow_types, metadata={FORMAT_VERSION_KEY: str(FORMAT_VERSION)})


IMAGES_SCHEMA = build_arrow_schema(ImageRow)
DETECTIONS_SCHEMA = build_arrow_schema(DetectionRow)
SCHEMAS: dict[DatasetName, pa.Schema] = {"images": IMAGES_SCHEMA, "detections": DETECTIONS_SCHEMA}

REQUIRED_COLUMNS: dict[DatasetName, frozenset[str]] = {
    "images": frozenset(get_type_hints(_ImageRowV1)),
    "detections": frozenset(get_type_hints(_DetectionRowV1)),
}
"""The columns of format version 1, without which a file is damaged."""


def replace_columns(table: pa.Table, **columns: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return `table` with new values in existing columns."""
    return pa.Table.from_arrays([columns.get(name, table[name]) for name in table.column_names], schema=table.schema)


def compute_file_id(source: str, digest: str) -> str:
    """Return the id of a file that is screened for the first time. It is then kept through renames and corrections."""
    return hashlib.sha256(f"{digest}:{source}".encode()).hexdigest()[:_FILE_ID_LENGTH]


def format_frame_id(file_id: str, frame_index: int) -> str:
    """Return the value of the `frame_id` column."""
    return f"{file_id}-{frame_index}"


def get_file_ids(frame_ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Extract the file id from each value of the `frame_id` column."""
    return pc.utf8_slice_codeunits(frame_ids, 0, _FILE_ID_LENGTH)


def format_displaced_source(path: str, file_id: str) -> str:
    """Return the `source` of a result whose path has been reused for a different file."""
    return f"{path}#{file_id}"


def encode_reasons(reasons: Sequence[Reason]) -> str | None:
    """Convert an assessment's reasons to the value of the `reason` column."""
    return _REASON_SEPARATOR.join(reason.text for reason in reasons) or None


def decode_reasons(value: str | None) -> list[str]:
    """Return the texts that `encode_reasons` joined."""
    return [reason for reason in (value or "").split(_REASON_SEPARATOR) if reason]


class RunConfig(FrozenModel):
    """Everything other than the image that determines a result. It is stored as `setups/ID.json`.

    A run that routes frames has several. Its own describes the classifier, and is the `setup` of the frames that no
    model grades. Those in `graders` describe the others, so that a new model rescreens only the frames of its plane.

    The id hashes the JSON form. Changing a key, or the order of the fields, changes the id of every stored config.

    Attributes:
        format_version: Of the stored results.
        package_version: Of sonofleet.
        model_id: `Model.id`.
        parent_model_id: The model that it was adapted from, if any.
        anatomy_hash: Hash of the model's structure and layout statistics, which `model_id` excludes.
        classes: Class names, in label order.
        max_per_class: Maximum number of instances of each class in one pane.
        settings: Views, fusion, precision and frame selection.
        protocol: The rules that give the verdicts. None for a classifier.
        algorithm_version: `ALGORITHM_VERSION`. The JSON form omits version 1, as format version 1 did.
        plane: The plane that the model grades, if it is known. The JSON form omits this and the later fields if unset.
        classifier_id: The model that recognizes planes, if any.
        is_routed: Whether the classifier chooses each frame's model.
        graders: By plane, in the config of a routed run itself.
    """

    format_version: int = FORMAT_VERSION
    package_version: Annotated[str, Field(alias="sonofleet")]
    model_id: Annotated[str, Field(alias="model")]
    parent_model_id: Annotated[str | None, Field(alias="parent")] = None
    anatomy_hash: Annotated[str, Field(alias="anatomy")] = ""
    classes: tuple[str, ...]
    max_per_class: Annotated[tuple[int, ...], Field(alias="limits")]
    settings: ScreenSettings
    protocol: PlaneProtocol | None
    algorithm_version: Annotated[int, Field(alias="algorithm", exclude_if=lambda value: value == 1)] = 1
    plane: Annotated[str | None, Field(exclude_if=operator.not_)] = None
    classifier_id: Annotated[str | None, Field(alias="classifier", exclude_if=operator.not_)] = None
    is_routed: Annotated[bool, Field(alias="routed", exclude_if=operator.not_)] = False
    graders: dict[str, "RunConfig"] = Field(default_factory=dict, exclude_if=operator.not_)

    @classmethod
    def from_models(cls, models: ModelSet, settings: ScreenSettings) -> Self:
        """Describe a run of `models` with the installed version of sonofleet."""
        base_config = cls(
            package_version=version("sonofleet"),
            model_id=models.classifier.id if models.classifier else "",
            classes=(),
            max_per_class=(),
            settings=settings,
            protocol=None,
            algorithm_version=ALGORITHM_VERSION,
            classifier_id=models.classifier.id if models.classifier else None,
            is_routed=models.is_routed,
        )
        graders = {plane: base_config._with_grader(plane, grader) for plane, grader in models.graders.items()}
        if models.is_routed:
            return base_config.model_copy(update={"graders": dict(sorted(graders.items()))})
        [config] = graders.values()
        return config

    def _with_grader(self, plane: str | None, grader: Grader) -> Self:
        manifest = grader.model.manifest
        fields = {
            "model_id": grader.model.id,
            "parent_model_id": manifest.parent_id,
            "anatomy_hash": manifest.anatomy_hash,
            "classes": manifest.class_names,
            "max_per_class": manifest.max_per_class,
            "protocol": grader.protocol,
            "plane": plane,
        }
        return self.model_copy(update=fields)

    def list_configs(self) -> list["RunConfig"]:
        """Return every config that a row of this run can have."""
        return [self, *self.graders.values()]

    def get_frame_config(self, plane: str | None) -> "RunConfig":
        """Return the config of this run's frames that show `plane`."""
        return self.graders.get(plane, self) if plane else self

    def is_equivalent(self, other: "RunConfig") -> bool:
        """Whether a result of `other` is up to date for this config. Fields that only record provenance may differ."""
        # A frame that no model graded depends on which planes are graded, but not on their models.
        ignored_fields = {"format_version", "package_version", "parent_model_id", "graders"}
        has_same_fields = self.model_dump(exclude=ignored_fields) == other.model_dump(exclude=ignored_fields)
        return has_same_fields and self.graders.keys() == other.graders.keys()

    @property
    def id(self) -> str:
        """The value of the `setup` column."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]
