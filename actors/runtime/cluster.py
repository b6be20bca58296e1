"""Start an embedded Ray cluster, or join an existing one.

Ray reads some environment variables when it is imported. So this module imports it late, and callers import the
modules that use Ray only inside `connect_to_ray`.
"""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from actors.runtime.environment import COMMON_VARIABLES, get_ray_directory, use_environment, use_private_home
from pipeline.core.errors import ClusterError, ConfigError, ErrorCode

_OBJECT_STORE_BYTES = 512 * 2**20
_CONNECT_TIMEOUT_S = 5
_EMBEDDED_ADDRESS = "local"
_DEFAULT_STATE_DIRECTORY = "/var/lib/sonofleet"
_ADDRESS_FILE_NAME = "ray_current_cluster"


@contextmanager
def connect_to_ray(address: str | None = None, cpu_count: int | None = None) -> Iterator[None]:
    """Connect this process to Ray until exit.

    Args:
        address: `HOST:PORT` of a cluster's head node, or `auto`. None starts an embedded cluster on loopback, which
            only this process can use.
        cpu_count: The embedded cluster's logical CPUs, which may exceed the physical ones.

    Raises:
        ClusterError: If the cluster cannot be started or reached.
    """
    with ExitStack() as stack:
        if address:
            stack.enter_context(use_environment(COMMON_VARIABLES))
            if address == "auto":
                address = _resolve_auto_address()
            _check_reachable(address)
            _initialize_ray(f"join the Ray cluster at {address}", stack, address=address)
        else:
            home = stack.enter_context(use_private_home())
            # Workers put the directory that Ray starts in first on their import path.
            with chdir(home):
                _initialize_ray(
                    "start Ray",
                    stack,
                    address=_EMBEDDED_ADDRESS,
                    num_cpus=cpu_count or _get_affinity_cpu_count(),
                    resources={"TPU": 0},  # TPU detection can query a metadata host.
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    _temp_dir=str(get_ray_directory(home)),
                )
        yield


def _initialize_ray(action: str, stack: ExitStack, **init_options: Any) -> None:
    import ray

    from actors.runtime.private_api import disable_driver_notices, override_import_time_settings

    override_import_time_settings(loopback_only=init_options["address"] == _EMBEDDED_ADDRESS)
    disable_driver_notices()
    stack.callback(ray.shutdown)
    try:
        with _preserve_sigterm_handler():
            ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **init_options)
    except Exception as error:  # Ray's start-up errors have no common base class.
        cause = " ".join(str(error).split())
        raise ClusterError(f"cannot {action}: {cause}") from error


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Undo `ray.init`'s replacement of the SIGTERM handler with one that raises `SystemExit`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit:
        # The signal arrived while Ray was starting.
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)


def _resolve_auto_address() -> str:
    address = find_local_cluster(search_processes=True)
    if address is None:
        raise ClusterError("no Ray cluster runs on this machine", code=ErrorCode.CLUSTER_UNAVAILABLE)
    return address


def find_local_cluster(*, search_processes: bool) -> str | None:
    """Return the address of the cluster that `ray start` or `infra/start-node.sh` joined this machine to, if any.

    Args:
        search_processes: Whether to fall back to `RAY_ADDRESS` and to running Ray processes, as `auto` does.
    """
    state_directory = os.environ.get("SONOFLEET_STATE", _DEFAULT_STATE_DIRECTORY)
    if search_processes:
        from actors.runtime.private_api import resolve_auto_address

        address = resolve_auto_address()
        if address:
            return address
    for temp_root in (os.environ.get("RAY_TMPDIR", tempfile.gettempdir()), state_directory):
        with suppress(OSError):
            return (get_ray_directory(Path(temp_root)) / _ADDRESS_FILE_NAME).read_text().strip()
    return None


def _get_affinity_cpu_count() -> int | None:
    """Return the CPUs that `taskset` or a scheduler allows, or None if all are. Ray detects only container limits."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    allowed_count = len(os.sched_getaffinity(0))
    return None if allowed_count == os.cpu_count() else allowed_count


def _check_reachable(address: str) -> None:
    """Fail fast on an address that Ray would retry for minutes."""
    try:
        url = urlsplit(f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise ConfigError(f"--address takes HOST:PORT of the Ray head, or auto; got {address}") from None
    except OSError as error:
        message = f"no Ray cluster responds at {address}: {error.strerror or error}"
        raise ClusterError(message, code=ErrorCode.CLUSTER_UNAVAILABLE) from error
