"""Self-training of a plane classifier's bias for `other`.

On an unfamiliar scanner, nearly every error is a plane that drifts to `other`. One offset of that logit corrects the
drift, and cannot change which of the remaining classes is the most probable.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.core.geometry import FloatArray
from pipeline.training.trainer import StepLosses, Trainer

# The targets for the probability of `other`. The first is about that of a plane on a familiar scanner, so a site that
# looks like the training data has nothing to learn. The second is low because that pseudo-label is often wrong.
_PLANE_TARGET = 0.02
_OTHER_TARGET = 0.7


class OffsetNetwork(nn.Module):
    """Subtracts one learned offset from log-odds of `other`."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, log_odds: Tensor) -> Tensor:
        return log_odds - self.offset


@dataclass(frozen=True)
class OtherOffset:
    """The `Trainable` part of a classifier whose other weights are frozen."""

    network: OffsetNetwork


class OtherOffsetObjective:
    """An `Objective`: binary cross-entropy against the teacher's smoothed pseudo-labels, `other` or not.

    Args:
        other_log_odds: The frozen classifier's output for each training image.
        device: The training device.
    """

    def __init__(self, other_log_odds: FloatArray, device: torch.device) -> None:
        self._log_odds = torch.tensor(other_log_odds, dtype=torch.float32, device=device)
        self.auxiliary_modules = nn.Module()

    def __len__(self) -> int:
        return len(self._log_odds)

    def compute_losses(self, trainer: Trainer[OtherOffset]) -> StepLosses:
        """Compute the student's loss on the step's batch."""
        log_odds = self._log_odds[trainer.sampler.get_batch_indices(trainer.step)]
        is_other = trainer.teacher.network(log_odds) > 0
        targets = torch.where(is_other, _OTHER_TARGET, _PLANE_TARGET)
        loss = functional.binary_cross_entropy_with_logits(trainer.student.network(log_odds), targets)
        return StepLosses({"cross_entropy": loss}, {"other_fraction": is_other.float().mean().item()})
