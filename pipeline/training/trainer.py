"""The training loop. It optimizes a student and maintains its EMA, the teacher, whose weights are the result.

The loop knows nothing about detection: an `Objective` loads the data and computes the losses.
"""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pipeline.core.errors import ConfigError
from pipeline.models.provenance import Schedule
from pipeline.training import distributed
from pipeline.training.optimization import compute_ema_decay, create_lr_scheduler, create_optimizer, update_ema
from pipeline.training.progress import NOT_FINITE_KEY, STEP_KEY, StepMetrics
from pipeline.training.sampler import StepSampler

logger = logging.getLogger(__name__)

_MAX_GRADIENT_NORM = 10.0
_MAX_CONSECUTIVE_SKIPPED_STEPS = 5


class Trainable(Protocol):
    """A model that the trainer can optimize, such as a `Detector`. It must support `copy.deepcopy`."""

    @property
    def network(self) -> nn.Module:
        """The module that holds all of the model's parameters and buffers."""


@dataclass(frozen=True)
class StepLosses:
    """The output of one forward pass."""

    terms: dict[str, Tensor]
    """Weighted scalar losses. Their sum is minimized."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Other values to average over the workers and record in the history."""


class Objective[ModelT: Trainable](Protocol):
    """The data and the losses of a run."""

    @property
    def auxiliary_modules(self) -> nn.Module:
        """Modules that are optimized and checkpointed with the student, but are not part of the saved model."""

    def __len__(self) -> int:
        """Return the number of training images."""

    def compute_losses(self, trainer: "Trainer[ModelT]") -> StepLosses:
        """Run the forward pass of step `trainer.step`, on the batch that `trainer.sampler` selects."""


class Trainer[ModelT: Trainable]:
    """A data-parallel training loop with exact resume.

    Attributes:
        student: The model that is optimized, in place.
        teacher: The EMA of the student. It stays in evaluation mode.
        history: The metrics of each completed step, including skipped ones.
    """

    def __init__(self, student: ModelT, objective: Objective[ModelT], schedule: Schedule) -> None:
        self.student = student
        self.objective = objective
        self.schedule = schedule
        self.sampler = StepSampler(
            schedule.seed, schedule.batch_size, len(objective), distributed.get_rank(), distributed.get_world_size()
        )
        self.teacher = copy.deepcopy(student)
        self.teacher.network.eval().requires_grad_(False)
        self.history: list[StepMetrics] = []

        all_parameters = (*student.network.parameters(), *objective.auxiliary_modules.parameters())
        self._parameters = [parameter for parameter in all_parameters if parameter.requires_grad]
        self._optimizer = create_optimizer(self._parameters, schedule)
        self._lr_scheduler = create_lr_scheduler(self._optimizer, schedule.step_count)
        self._ema_decay = compute_ema_decay(schedule)
        self._consecutive_skipped_steps = 0

    @property
    def step(self) -> int:
        """The number of completed steps, which is also the index of the next one."""
        return len(self.history)

    def run_steps(self) -> Iterator[StepMetrics]:
        """Run the remaining steps, and yield each one's entry in `history`. The caller may add metrics to it.

        Raises:
            ConfigError: The loss or the gradient was not finite on too many consecutive steps.
        """
        while self.step < self.schedule.step_count:
            metrics = self._run_step()
            self.history.append({STEP_KEY: self.step + 1, **metrics})
            yield self.history[-1]

    def state_dict(self) -> dict[str, Any]:
        """Return the state for an exact resume. Random state is not included, because it derives from the step."""
        state = {name: component.state_dict() for name, component in self._get_stateful_components().items()}
        return {**state, "history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`. Call it before the first step."""
        for name, component in self._get_stateful_components().items():
            component.load_state_dict(state[name])
        self.history = state["history"]

    def _get_stateful_components(self) -> dict[str, nn.Module | Optimizer | LRScheduler]:
        return {
            "student": self.student.network,
            "teacher": self.teacher.network,
            "auxiliary_modules": self.objective.auxiliary_modules,
            "optimizer": self._optimizer,
            "lr_scheduler": self._lr_scheduler,
        }

    def _run_step(self) -> StepMetrics:
        torch.manual_seed(self.sampler.get_torch_seed(self.step))
        network = self.student.network.train()
        buffers = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        previous_buffers = [buffer.clone() for buffer in buffers]

        losses = self.objective.compute_losses(self)
        loss_terms = torch.stack(list(losses.terms.values()))
        self._optimizer.zero_grad()
        loss_terms.sum().backward()

        metric_values = torch.cat([loss_terms.detach(), loss_terms.new_tensor(list(losses.metrics.values()))])
        gradients = [_materialize_gradient(parameter) for parameter in self._parameters]
        # Averaging the batch norm statistics too keeps the students, and so the teachers, identical on all workers.
        distributed.all_reduce_mean([*gradients, *buffers, metric_values])
        gradient_norm = nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)

        if not (metric_values.sum() + gradient_norm).isfinite():
            # The forward pass has already updated the batch norm statistics.
            for buffer, previous in zip(buffers, previous_buffers, strict=True):
                buffer.copy_(previous)
            self._skip_update()
            return {NOT_FINITE_KEY: 1}

        self._apply_update()
        metric_names = [*losses.terms, *losses.metrics]
        return dict(zip(metric_names, metric_values.tolist(), strict=True))

    def _apply_update(self) -> None:
        self._consecutive_skipped_steps = 0
        self._optimizer.step()
        self._lr_scheduler.step()
        update_ema(self.teacher.network, self.student.network, self._ema_decay)

    def _skip_update(self) -> None:
        """Advance the learning-rate schedule without changing the weights or the optimizer state."""
        logger.warning("Skipping step %d: the loss or the gradient is not finite", self.step + 1)
        self._consecutive_skipped_steps += 1
        if self._consecutive_skipped_steps >= _MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise ConfigError(
                f"training stopped: the loss was not finite for {self._consecutive_skipped_steps} consecutive steps"
            )
        # Without gradients the optimizer step is a no-op. The scheduler expects it to precede its own step.
        self._optimizer.zero_grad(set_to_none=True)
        self._optimizer.step()
        self._lr_scheduler.step()


def _materialize_gradient(parameter: nn.Parameter) -> Tensor:
    """Return the gradient, as zeros if this step did not use the parameter. Another worker may have used it."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
