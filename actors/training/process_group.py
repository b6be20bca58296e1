"""The training workers' process group, set up through a file instead of a TCP store.

Ray Train's own set-up uses torch's TCP store, which listens on every interface without authentication.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray.train
import torch
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig


class _DeferredBackend(Backend):
    """Starts no process group. NCCL needs each worker to see the other GPUs of its node."""

    share_cuda_visible_devices = True


@dataclass
class DeferredTorchConfig(TorchConfig):
    """Selects each worker's GPU like `TorchConfig`, but leaves the process group to `join_process_group`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _DeferredBackend


@contextmanager
def join_process_group(shared_directory: Path, device: torch.device) -> Iterator[None]:
    """Join the other workers until exit. A single worker needs no group, and opens no socket.

    Args:
        shared_directory: A private directory that all workers see.
        device: This worker's device, which selects NCCL or Gloo.
    """
    context = ray.train.get_context()
    world_size = context.get_world_size()
    if world_size == 1:
        yield
        return
    if context.get_local_world_size() == world_size:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # A restarted group must not read the store of its predecessor.
    store_name = broadcast_from_rank_zero(f"process-group-{uuid.uuid4().hex}")
    torch.distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=torch.distributed.FileStore(str(shared_directory / store_name), world_size),
        rank=context.get_world_rank(),
        world_size=world_size,
    )
    yield
    # Not after an exception: destroying the group can block on a worker that has died.
    torch.distributed.destroy_process_group()
