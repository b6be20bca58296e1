"""Every use of a private Ray API. `tests/actors/runtime/test_private_api.py` checks each against the installed Ray."""

from ray._private import auto_init_hook, ray_constants, services, state, worker


def disable_driver_notices() -> None:
    """Stop Ray from printing notices of dead workers and nodes to this process's stdout.

    `log_to_driver=False` does not cover them. The pools handle those failures, and the notices would corrupt `--json`.
    """
    worker._worker_logs_enabled = False


def override_import_time_settings(*, loopback_only: bool) -> None:
    """Set what Ray reads from the environment when it is imported, since a caller may have imported it earlier."""
    # Otherwise a thread that outlives `ray.shutdown` starts a cluster with Ray's defaults.
    auto_init_hook.enable_auto_connect = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if loopback_only:
        ray_constants.ENABLE_RAY_CLUSTER = False


def resolve_auto_address() -> str | None:
    """Return the address that `ray.init("auto")` would connect to, without connecting. None if it finds no cluster."""
    try:
        return services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        return None


def get_available_resources_per_node() -> dict[str, dict[str, float]]:
    """Return the unreserved resources by node id. Ray's public API gives only the cluster's total."""
    return state.available_resources_per_node()
