"""Schemas of the manifest's `training` and `adaptation` sections: how a model's weights were produced.

Aliases are the keys of manifest format version 1.
"""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from pipeline.core.schema import FrozenModel

type CandidateStage = Literal["self-trained", "calibrated only"]


class Schedule(FrozenModel):
    """Length and optimizer settings of a training run."""

    step_count: Annotated[int, Field(alias="steps", ge=1)]
    batch_size: Annotated[int, Field(alias="batch", ge=1)]
    """Images per step, summed over all workers."""
    optimizer: Annotated[Literal["adamw", "sgd"], Field(alias="optimiser")] = "adamw"
    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    ema_fraction: Annotated[float, Field(alias="average_over", gt=0)] = 0.05
    """Time constant of the exponential moving average (EMA) of the weights, as a fraction of `step_count`."""
    seed: int = Field(default=0, ge=0)


class TrainingRecord(FrozenModel):
    """Settings of the supervised training run. An imported model has an empty record."""

    # Format version 1 accepts any key in this section, so unknown keys are preserved.
    model_config = ConfigDict(extra="allow")

    image_count: Annotated[int | None, Field(alias="images")] = None
    pretrained: str | None = None
    """Source of the initial backbone weights."""
    schedule: Schedule | None = None
    canvas_hw: tuple[int, int] | None = None
    """Size of the training crops in pixels. None means whole images."""
    zoom_range: tuple[float, float] = (0.6, 1.3)
    """Scale range of the training crops, relative to the base view."""
    max_rotation_degrees: Annotated[float, Field(alias="most_degrees")] = 12
    free_rotation_probability: Annotated[float, Field(exclude_if=lambda value: not value)] = 0
    """Probability that a training crop was turned by any angle."""
    degradation_probability: Annotated[float, Field(alias="poor_share")] = 0
    """Probability that a training crop was degraded to simulate a low-quality scanner."""
    occlusion_probability: Annotated[float, Field(alias="omitted_share")] = 0
    """Probability that structures in a training crop were occluded."""
    command: str | None = None
    """A command line that reproduces the model."""

    @model_serializer(mode="wrap")
    def _omit_unset_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Keep a rewritten manifest from claiming settings that its training run did not record."""
        serialized: dict[str, Any] = serialize(self)
        for name, field in type(self).model_fields.items():
            if name not in self.model_fields_set:
                serialized.pop(field.alias or name, None)
        return serialized


class AdaptationConfig(FrozenModel):
    """Settings of source-free adaptation by teacher-student self-training."""

    schedule: Schedule
    use_usr: Annotated[bool, Field(alias="usr")] = True
    """Whether to add the USR loss."""
    use_gma: Annotated[bool, Field(alias="gma")] = True
    """Whether to add the GMA losses."""
    calibrate: bool = True
    """Whether to fit the input size and the batch norm statistics to the site before self-training."""
    trainable_layers: Annotated[Literal["early", "all"], Field(alias="learning")] = "early"
    """`early` freezes the later layers, which encode anatomy and would learn the pseudo-labels' errors."""
    pseudo_labels: Literal["fused", "weak-view"] = "fused"
    """The teacher's detections fused by T³A over several views, or its detections on the step's weak view."""
    score_threshold: Annotated[float, Field(alias="threshold", gt=0, le=1)] = 0.35
    """The score that a pseudo-label must exceed."""
    strong_view: Literal["ultrasound", "paper"] = "ultrasound"
    """The strong augmentation that is applied to the student's input."""
    box_weight: float = Field(default=1, ge=0)
    usr_weight: float = Field(default=1, ge=0)
    node_weight: float = Field(default=0.1, ge=0)
    alignment_weight: float = Field(default=0.1, ge=0)


class GateDecision(FrozenModel):
    """Whether an adapted candidate may replace its parent model."""

    accepted: bool
    reason: str
    metrics: Annotated[dict[str, tuple[float, float]], Field(alias="figures")]
    """(parent value, candidate value) by metric name."""


class AdaptationRecord(FrozenModel):
    """Settings and result of the adaptation run that produced a model."""

    image_count: Annotated[int, Field(alias="images")]
    """Number of site images used for self-training."""
    held_out_count: Annotated[int, Field(alias="held_out")]
    """Number of images on which the gate compared the models."""
    config: Annotated[AdaptationConfig, Field(alias="settings")]
    stage: CandidateStage
    gate: GateDecision
