"""The settings that determine a screening run's results."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from pipeline.core.errors import ConfigError

ViewSetName = Literal["fast", "paper", "single"]
FusionName = Literal["t3a", "t3a-paper", "nms", "wbf"]
Precision = Literal["auto", "float32"]
FrameSelection = Literal["best", "all"]

GPU_BATCH_SIZE = 8
"""Maximum number of views in one forward pass on a GPU."""


def get_frame_batch_size(*, on_gpu: bool) -> int:
    """Return how many frames one detector advances in step.

    Adaptive views vary in shape, so a GPU needs more frames than `GPU_BATCH_SIZE` to fill its forward passes. A CPU
    gains nothing from batching across frames, and single frames balance its detectors best.
    """
    return 2 * GPU_BATCH_SIZE if on_gpu else 1


@dataclass(frozen=True)
class ScreenSettings:
    """Each field is a flag of `sonofleet screen` and a site key of `fleet.yaml`.

    Attributes:
        views: The test-time augmentation (TTA) policy.
        fusion: How the detections of the views are merged.
        precision: `auto` runs the convolutions in bfloat16 or int8, whichever the hardware supports.
        frames: Whether a long clip is reduced to its keyframes.

    Raises:
        ConfigError: If a value is not one of its field's choices.
    """

    views: ViewSetName = "fast"
    fusion: FusionName = "t3a"
    precision: Precision = "auto"
    frames: FrameSelection = "best"

    def __post_init__(self) -> None:
        for field in fields(self):
            choices = get_args(field.type)
            value = getattr(self, field.name)
            if value not in choices:
                raise ConfigError(f"{field.name} must be one of {', '.join(choices)}, got {value!r}")

    def resolve_precision(self, framework: str) -> Precision:
        """Return the precision for a model. One view of a detectron2 model must equal its `DefaultPredictor`."""
        if framework == "detectron2" and self.views == "single":
            return "float32"
        return self.precision
