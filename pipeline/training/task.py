"""The interface between a kind of training run and the worker loop that executes it."""

from typing import Any, Protocol

import torch

from pipeline.models.artifact import Model
from pipeline.models.provenance import Schedule
from pipeline.training.checkpoint_directory import InitialState
from pipeline.training.progress import StepMetrics
from pipeline.training.trainer import Trainable, Trainer


class TrainingTask[ModelT: Trainable](Protocol):
    """A picklable description of a run, such as `SupervisedTask`, `ClassificationTask` or `AdaptationTask`.

    A method may raise `SonofleetError` to end the run without a retry.
    """

    @property
    def schedule(self) -> Schedule: ...

    @property
    def fingerprint(self) -> str:
        """A hash of the settings and the data. It is equal for two tasks only if one may resume the other."""

    def prepare_initial_state(self, device: torch.device) -> InitialState[Any]:
        """Build the model to start from. Runs once, on rank 0, and not again on resume."""

    def create_trainer(self, initial_state: InitialState[Any], device: torch.device) -> Trainer[ModelT]:
        """Create the trainer at step 0. Runs on every worker."""

    def compute_validation_metrics(self, initial_state: InitialState[Any], trainer: Trainer[ModelT]) -> StepMetrics:
        """Return extra metrics for the step that just finished, or an empty dict. Runs on rank 0."""

    def finalize_model(self, initial_state: InitialState[Any], trainer: Trainer[ModelT]) -> Model[Any]:
        """Build the resulting model after the last step. Runs on rank 0."""
