"""The optimizer, the learning-rate schedule and the exponential moving average (EMA) of the weights."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LambdaLR, LRScheduler, MultiplicativeLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pipeline.models.provenance import Schedule

_SGD_MOMENTUM = 0.9
_WARMUP_FRACTION = 0.04
# The cosine factor falls from 1 to 0.02.
_COSINE_OFFSET = 0.51
_COSINE_AMPLITUDE = 0.49


def create_optimizer(parameters: Sequence[nn.Parameter], schedule: Schedule) -> Optimizer:
    """Create the schedule's optimizer. Biases and normalization parameters get no weight decay."""
    weights = [parameter for parameter in parameters if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in parameters if parameter.ndim <= 1]
    parameter_groups = [
        {"params": weights, "weight_decay": schedule.weight_decay},
        {"params": biases_and_norms, "weight_decay": 0.0},
    ]
    if schedule.optimizer == "sgd":
        return SGD(parameter_groups, schedule.learning_rate, momentum=_SGD_MOMENTUM)
    return AdamW(parameter_groups, schedule.learning_rate, fused=True)


def create_lr_scheduler(optimizer: Optimizer, step_count: int) -> LRScheduler:
    """Create a linear warm-up multiplied by a cosine decay over `step_count` steps."""

    def compute_warmup_factor(step: int) -> float:
        return min(1, (step + 1) / (_WARMUP_FRACTION * step_count))

    def compute_cosine_factor(step: int) -> float:
        return _COSINE_OFFSET + _COSINE_AMPLITUDE * math.cos(math.pi * step / step_count)

    # LambdaLR starts from the base rate at every step, so the cosine factors do not accumulate.
    warmup = LambdaLR(optimizer, compute_warmup_factor)
    decay = MultiplicativeLR(optimizer, compute_cosine_factor)
    return ChainedScheduler([warmup, decay], optimizer)


def compute_ema_decay(schedule: Schedule) -> float:
    """Return the decay whose time constant is `schedule.ema_fraction` of the run, and at least one step."""
    time_constant_steps = max(1, schedule.ema_fraction * schedule.step_count)
    return 1 - 1 / time_constant_steps


def update_ema(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    """Move the teacher's parameters and batch norm statistics toward the student's, in place.

    `swa_utils.AveragedModel` is not used: it would also average integer buffers, and it owns its copy of the network,
    which here belongs to the teacher.
    """
    update_average = get_ema_multi_avg_fn(decay)
    update_average(_list_float_tensors(teacher), _list_float_tensors(student), None)


def _list_float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
