"""Collective operations for data-parallel training. They also work without a process group."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed


def get_rank() -> int:
    """Return this worker's rank, or 0 without a process group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of workers, or 1 without a process group."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def synchronize_workers() -> None:
    """Block until every worker has reached this barrier."""
    if get_world_size() > 1:
        distributed.barrier()


@torch.no_grad()
def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor, in place, with its mean over the workers. Uses a single all-reduce."""
    world_size = get_world_size()
    if world_size == 1:
        return
    flattened = torch.cat([tensor.reshape(-1) for tensor in tensors])
    distributed.all_reduce(flattened)
    means = (flattened / world_size).split([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view(tensor.shape))
