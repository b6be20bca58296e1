"""Schema of a plane classifier's `manifest.json`. This module does not import torch."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from pipeline.core.planes import PLANE_NAMES
from pipeline.core.schema import FrozenModel
from pipeline.models.provenance import CandidateStage, GateDecision, Schedule

CLASSIFIER_KIND = "classifier"

type InputSidePx = Annotated[int, Field(ge=64, le=1024, multiple_of=32)]


class ClassifierArchitecture(FrozenModel):
    """A torchvision backbone for single-channel input, followed by global average pooling and a linear layer."""

    backbone: Literal["resnet18-half", "mobilenet_v3_large", "convnext_tiny"] = "resnet18-half"
    """`resnet18-half` halves the channels of the last stage. Its other stages are those of the detectors."""
    input_hw: tuple[InputSidePx, InputSidePx] = (192, 256)
    """A pane is resized to fit this size in pixels, keeping its aspect ratio, and is centered on black."""
    center_crop_fraction: float = Field(default=1.0, ge=0.5, le=1)
    """At inference, the fraction of each side of a pane that is kept. The margins hold the scanner's presets."""


class ClassifierTrainingRecord(FrozenModel):
    """The data and the settings of the run that produced a classifier."""

    recipe: str
    schedule: Schedule
    pretrained: str
    """Source of the initial backbone weights."""
    image_counts: dict[str, int]
    """Labeled training images by plane, without the synthetic ones."""
    teacher_backbone: str | None = None
    """Backbone of the network that this one was distilled from."""
    command: str | None = None
    """The command line of the run. It names files, so it is recorded only on request."""


class ClassifierAdaptationRecord(FrozenModel):
    """The settings and the result of the adaptation run that produced a classifier."""

    image_count: int
    schedule: Schedule
    stage: CandidateStage
    other_offset: float
    """By how much the log-odds of `other` were lowered. The weights include it."""
    gate: GateDecision


class ClassifierAccuracy(FrozenModel):
    """Metrics on one dataset, from 0 to 1."""

    dataset_name: str
    image_count: int
    accuracy: float
    macro_f1: float


class ClassifierManifest(FrozenModel):
    """Everything about a plane classifier except its weights and its training history."""

    format_version: int = 2
    """Version 1 has detectors only, so a release that reads only version 1 asks for an upgrade."""
    kind: Literal["classifier"] = "classifier"
    architecture: ClassifierArchitecture
    class_names: tuple[str, ...] = PLANE_NAMES
    """Plane names, indexed by class label."""
    temperature: float = Field(default=1.0, gt=0)
    """Divides the logits before the softmax. Fitted on validation images, and 1 without any."""
    parent_id: str | None = None
    """Id of the classifier that this one started from."""
    credit: str = ""
    training: ClassifierTrainingRecord | None = None
    adaptation: Annotated[ClassifierAdaptationRecord | None, Field(exclude_if=lambda value: value is None)] = None
    accuracy: tuple[ClassifierAccuracy, ...] = ()

    def list_hashed_sections(self) -> list[object]:
        """Return the parts of the manifest that `Model.id` covers."""
        return [self.architecture.model_dump(exclude_defaults=True), self.class_names, self.temperature]

    @field_validator("class_names")
    @classmethod
    def _validate_class_names(cls, class_names: tuple[str, ...]) -> tuple[str, ...]:
        if class_names != PLANE_NAMES:
            raise ValueError(f"expected {', '.join(PLANE_NAMES)}, in that order")
        return class_names
