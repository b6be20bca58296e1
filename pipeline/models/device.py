"""Select the device and the inference dtype, and configure the process for CPU inference."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.models.torch_internals import has_cpu_bfloat16, has_cpu_int8

ONEDNN_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_ONEDNN_CACHE_CAPACITY = 4096

# Parameter numbers of glibc's mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 2**29
_MMAP_THRESHOLD_BYTES = 2**28


def select_device(requested: str | torch.device | None = None) -> torch.device:
    """Return the `requested` device. By default, the CUDA device if one is available, and otherwise the CPU.

    Raises:
        ValueError: If `requested` is not the CPU or an available CUDA device.
    """
    if requested is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cuda_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_names = ["cpu", "cuda", *cuda_names] if cuda_names else ["cpu"]
    if str(requested) not in available_names:
        raise ValueError(f"device must be one of {', '.join(available_names)} on this machine, got {requested!r}")
    return torch.device(requested)


def select_inference_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype that `device` supports natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    if has_cpu_bfloat16():
        return torch.bfloat16
    return torch.int8 if has_cpu_int8() else torch.float32


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 layers in IEEE float32. From Ampere on, cuDNN otherwise rounds their inputs to 10 bits."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


def configure_cpu_threads(thread_count: int) -> None:
    """Configure this process for repeated forward passes on the CPU.

    Args:
        thread_count: Number of intra-op threads. A lower `OMP_NUM_THREADS` takes precedence.
    """
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if thread_limit.isdecimal():
        thread_count = min(thread_count, max(1, int(thread_limit)))
    torch.set_num_threads(thread_count)
    # Views have many sizes, and oneDNN recompiles every layer for a size that was evicted from its cache.
    for variable in ONEDNN_CACHE_VARIABLES:
        os.environ.setdefault(variable, str(_ONEDNN_CACHE_CAPACITY))
    _retain_freed_memory()


def _retain_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which would cause page faults in every forward pass."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
