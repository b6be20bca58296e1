"""The models of one screening run. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pipeline.core.settings import Precision, ScreenSettings
from pipeline.models.artifact import ClassifierModel, Model
from pipeline.models.registry import BUNDLED_DIRECTORY, open_classifier
from pipeline.screening.exam_protocol import DEFAULT_CLASSIFIER_NAME
from pipeline.screening.frame import FrameAssessor
from pipeline.screening.protocol import PlaneProtocol, resolve_protocol
from pipeline.screening.routing import Router


@dataclass(frozen=True)
class Grader:
    """A detector, and the protocol that turns its boxes into verdicts."""

    model: Model
    protocol: PlaneProtocol


@dataclass(frozen=True)
class ModelSet:
    """The detectors that each detector actor holds, and the classifier that chooses among them.

    Attributes:
        graders: By the plane that each grades. The key is None for a single model that names no plane.
        classifier: None only for such a model.
        is_routed: Whether a frame reaches only the detector of its plane. Otherwise one model grades every frame.
    """

    graders: Mapping[str | None, Grader]
    classifier: ClassifierModel | None
    is_routed: bool

    @classmethod
    def from_model(
        cls, model: Model, protocol: PlaneProtocol | None = None, classifier: ClassifierModel | None = None
    ) -> Self:
        """Grade every frame with `model`, as `--model` does.

        Args:
            model: The detector.
            protocol: By default, the one that fits its classes.
            classifier: Rejects frames of other planes, if `model` names its plane. By default, the bundled one.
        """
        plane = model.manifest.plane
        graders = {plane: Grader(model, protocol or resolve_protocol(None, model.manifest))}
        if plane is None:
            return cls(graders, None, is_routed=False)
        return cls(graders, classifier or open_classifier(BUNDLED_DIRECTORY / DEFAULT_CLASSIFIER_NAME), is_routed=False)

    @property
    def router(self) -> Router | None:
        """None if there is no classifier."""
        if self.classifier is None:
            return None
        return Router(tuple(plane for plane in self.graders if plane), grades_every_frame=not self.is_routed)

    def get_grader(self, plane: str | None) -> Grader | None:
        """Return the grader of a frame that shows `plane`, if any."""
        return self.graders.get(plane) if self.is_routed else next(iter(self.graders.values()))

    def create_assessors(self) -> dict[str | None, FrameAssessor]:
        """Return what the fusion stage needs of each grader, which excludes the weights."""
        return {plane: FrameAssessor(grader.model.manifest, grader.protocol) for plane, grader in self.graders.items()}

    def resolve_precision(self, settings: ScreenSettings) -> Precision:
        """Return the precision of all networks: float32 if any detector needs it."""
        frameworks = [grader.model.manifest.architecture.framework for grader in self.graders.values()]
        precisions = {settings.resolve_precision(framework) for framework in frameworks}
        return "float32" if "float32" in precisions else settings.precision
