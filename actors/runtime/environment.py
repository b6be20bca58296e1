"""The environment variables and HOME directory with which Ray contacts no outside address."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pipeline.storage.site_log import NODE_LOG_VARIABLE, get_node_log_path

COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_DATA_USAGE_DISABLED": "1",
    # Under `uv run`, Ray would upload the working directory, with any images in it, to the head node.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's native handler would dump the stack on SIGTERM, which is an orderly stop.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
_EMBEDDED_CLUSTER_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this also keeps Linux on loopback.
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_PROMETHEUS_HOST": "disabled",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy process starves the workers.
    # With the default spin wait, one other busy process slows torch's OpenMP threads tenfold.
    "GOMP_SPINCOUNT": "1000",
    "GRPC_VERBOSITY": "NONE",
    "RAY_AUTH_MODE": "token",  # Other users of the machine can connect to loopback ports.
}
_AWS_FILE_VARIABLES = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
# Ray appends about 70 bytes, and a Unix socket path is limited to 107.
_MAX_TEMP_PATH_LENGTH = 20
_REMOVAL_ATTEMPTS = 10
_REMOVAL_INTERVAL_S = 0.2
# One for the process, since Ray caches the first token that it reads.
_AUTH_TOKEN = secrets.token_hex(32)


@contextmanager
def use_private_home() -> Iterator[Path]:
    """Yield a temporary HOME for an embedded cluster, with its environment set. Enter this before importing Ray."""
    temp_root = tempfile.gettempdir()
    if len(temp_root) > _MAX_TEMP_PATH_LENGTH:
        temp_root = "/tmp"
    home = Path(tempfile.mkdtemp(prefix="sf", dir=temp_root))
    try:
        # Without this file, the head node queries three cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        get_ray_directory(home).mkdir()
        home_variables = {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_AUTH_TOKEN": _AUTH_TOKEN}
        with use_environment(COMMON_VARIABLES | _EMBEDDED_CLUSTER_VARIABLES | _get_user_paths() | home_variables):
            yield home
    finally:
        _remove_directory(home)


def _remove_directory(directory: Path) -> None:
    """Ray's workers exit after `ray.shutdown` returns, and one that still writes a log makes a removal incomplete."""
    for _ in range(_REMOVAL_ATTEMPTS):
        shutil.rmtree(directory, ignore_errors=True)
        if not directory.exists():
            return
        time.sleep(_REMOVAL_INTERVAL_S)


def get_ray_directory(home: Path) -> Path:
    """Return Ray's temporary directory. Ray sets it to mode 0777, so it is nested in `home`, which has mode 0700."""
    return home / "ray"


def _get_user_paths() -> dict[str, str]:
    """Return the variables that keep S3 profiles and the node log in the user's real HOME."""
    paths = {NODE_LOG_VARIABLE: str(get_node_log_path())}
    for variable, file_name in _AWS_FILE_VARIABLES.items():
        paths[variable] = os.environ.get(variable, str(Path.home() / ".aws" / file_name))
    return paths


@contextmanager
def use_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore them at exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
