"""Schema of `manifest.json`, the metadata stored beside a model's weights.

Aliases are the keys of manifest format version 1. `Model.id` and `Manifest.anatomy_hash` hash those keys, so changing
one makes model stores reject their models and invalidates stored results.
"""

import hashlib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from pipeline.core.planes import StandardPlane
from pipeline.core.schema import FrozenModel
from pipeline.models.provenance import AdaptationRecord, TrainingRecord

FORMAT_VERSION = 2
_PLANELESS_FORMAT_VERSION = 1
HASH_HEX_DIGITS = 16
MIN_SHORT_SIDE_PX = 32
MAX_SHORT_SIDE_PX = 2000
MAX_LONG_SIDE_PX = 10_000


class TorchvisionArchitecture(FrozenModel):
    """A Faster R-CNN with a feature pyramid network (FPN), for single-channel input."""

    framework: Literal["torchvision"] = "torchvision"
    backbone: Literal["resnet18-slim", "resnet18", "resnet34", "resnet50"] = "resnet18-slim"
    """`resnet18-slim` replaces the last stage, three quarters of the weights, with a 128-channel stage."""
    pyramid_channels: int = Field(default=64, ge=8, le=1024)
    head_width: int = Field(default=256, ge=8, le=4096)
    """Output features of the box head's fully connected layers."""
    anchor_sizes: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]] = (
        (13, 20, 32),
        (48, 72, 104),
        (144, 208, 320),
    )
    """Square roots of the anchor areas in pixels, at strides 8, 16 and 32."""
    anchor_ratios: tuple[PositiveFloat, ...] = (0.14, 0.35, 1.0, 2.5)
    """Anchor height divided by width."""
    proposal_count: Annotated[int, Field(alias="proposals", ge=1, le=4000)] = 64
    """Proposals per view that the ROI heads classify at inference."""

    supports_test_time_norm: ClassVar[bool] = True


class OneStageArchitecture(FrozenModel):
    """A dense, anchor-free detector with one feature map at stride 8, for single-channel input."""

    framework: Literal["one-stage"] = "one-stage"
    backbone: Literal["mobilenetv4_conv_small"] = "mobilenetv4_conv_small"
    pyramid_channels: int = Field(default=64, ge=8, le=1024)

    supports_test_time_norm: ClassVar[bool] = True


class Detectron2Architecture(FrozenModel):
    """A detectron2 `GeneralizedRCNN` without mask or keypoint heads."""

    framework: Literal["detectron2"] = "detectron2"
    backbone: str
    """Display name only; `config` defines the network."""
    config: dict[str, JsonValue]
    """Overrides of detectron2's default config, by dotted key."""

    # Most of its norm layers are frozen at ImageNet statistics, which do not describe the source scanner.
    supports_test_time_norm: ClassVar[bool] = False


type Architecture = Annotated[
    TorchvisionArchitecture | OneStageArchitecture | Detectron2Architecture, Field(discriminator="framework")
]


class Preprocessing(FrozenModel):
    """Size of the base view. Pixels are grayscale in [0, 255]; the network normalizes them."""

    short_side_px: Annotated[int, Field(alias="short_side", ge=MIN_SHORT_SIDE_PX, le=MAX_SHORT_SIDE_PX)]
    max_long_side_px: Annotated[int, Field(alias="max_long_side", ge=32, le=MAX_LONG_SIDE_PX)]


class Structure(FrozenModel):
    """An object class, with its statistics in the training annotations."""

    name: str
    max_per_image: int = Field(ge=0)
    presence: float | None = Field(default=None, ge=0, le=1)
    """Fraction of the images that contain the class. None for a model imported without annotations."""
    median_wh: tuple[float, float] | None = None
    """Median box size in pixels of the base view. None for a model imported without annotations."""


class LayoutPrior(FrozenModel):
    """Distribution of the distances between structures, invariant to scale, rotation and reflection.

    Both matrices have shape (classes, classes).
    """

    log_distance_mean: Annotated[tuple[tuple[float, ...], ...], Field(alias="log_distance")]
    """Expected log distance between two classes, relative to the other distances in the image."""
    log_distance_std: Annotated[tuple[tuple[PositiveFloat, ...], ...], Field(alias="spread")]


class QualityModel(FrozenModel):
    """A logistic regression from a frame's quality features to the probability of a standard plane."""

    weights: dict[str, float]
    bias: float
    feature_means: Annotated[dict[str, float], Field(alias="typical")]
    """Imputed for features that a frame lacks, such as view agreement when there is a single view."""
    image_count: Annotated[int, Field(alias="images")]


class Accuracy(FrozenModel):
    """Average precision on one dataset, from 0 to 100."""

    dataset_name: Annotated[str, Field(alias="data")]
    image_count: Annotated[int, Field(alias="images")]
    view_set: Annotated[str, Field(alias="views")]
    ap50: float
    ap: float


class Manifest(FrozenModel):
    """Everything about a detector except its weights and its training history."""

    format_version: int = FORMAT_VERSION
    """Version 2 adds `plane`. A manifest without one has version 1, so that older releases still read it."""
    architecture: Architecture
    preprocessing: Preprocessing
    plane: Annotated[StandardPlane | None, Field(exclude_if=lambda value: value is None)] = None
    """The plane that the model grades. If it is named, a frame of another plane is never standard."""
    structures: Annotated[tuple[Structure, ...], Field(min_length=1)]
    layout: LayoutPrior | None = None
    quality: QualityModel | None = None
    parent_id: Annotated[str | None, Field(alias="parent")] = None
    """Id of the model that this model was adapted from."""
    credit: str = ""
    training: TrainingRecord = TrainingRecord()
    adaptation: AdaptationRecord | None = None
    """None, stored as `{}`, for a model that was not adapted."""
    accuracy: tuple[Accuracy, ...] = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        """Structure names, indexed by class label."""
        return tuple(structure.name for structure in self.structures)

    @property
    def max_per_class(self) -> tuple[int, ...]:
        """Maximum number of instances in one image, indexed by class label."""
        return tuple(structure.max_per_image for structure in self.structures)

    @property
    def is_freely_rotated(self) -> bool:
        """Whether the model was trained at any angle, so that a structure's position in the image says nothing."""
        return self.training.free_rotation_probability > 0

    @property
    def anatomy_hash(self) -> str:
        """Hash of the structure statistics and the layout prior, which affect results but not `Model.id`."""
        anatomy_json = self.model_dump_json(include={"structures", "layout"})
        return hashlib.sha256(anatomy_json.encode()).hexdigest()[:HASH_HEX_DIGITS]

    def with_plane(self, plane: str) -> Self:
        """Return a copy that names `plane`. The model's id does not change."""
        return self.model_copy(update={"plane": plane, "format_version": FORMAT_VERSION})

    def list_hashed_sections(self) -> list[object]:
        """Return the parts of the manifest that `Model.id` covers."""
        return [
            # Defaults are excluded, so that adding a field with a default leaves stored ids valid.
            self.architecture.model_dump(exclude_defaults=True),
            self.preprocessing.model_dump(exclude_defaults=True),
            self.class_names,
            self.quality.model_dump() if self.quality else None,
        ]

    @model_validator(mode="before")
    @classmethod
    def _set_format_version(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return fields | {"format_version": FORMAT_VERSION if fields.get("plane") else _PLANELESS_FORMAT_VERSION}

    @field_validator("adaptation", mode="before")
    @classmethod
    def _parse_empty_adaptation(cls, value: Any) -> Any:
        # In format version 1, the initial model of an unfinished adaptation may hold only a "usable" index list.
        if isinstance(value, dict) and value.keys() <= {"usable"}:
            return None
        return value

    @field_serializer("adaptation", mode="wrap")
    def _serialize_adaptation(self, record: AdaptationRecord | None, serialize: SerializerFunctionWrapHandler) -> Any:
        return {} if record is None else serialize(record)

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        class_count = len(self.structures)
        if len(set(self.class_names)) < class_count:
            raise ValueError("two structures have the same name")
        if self.layout is None:
            return self
        for matrix in (self.layout.log_distance_mean, self.layout.log_distance_std):
            if len(matrix) != class_count or any(len(row) != class_count for row in matrix):
                raise ValueError(f"the layout needs a row and a column for each of the {class_count} structures")
        return self
