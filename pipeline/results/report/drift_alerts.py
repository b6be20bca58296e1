"""The report's drift alerts, each with the command that adapts its plane's model."""

import shlex
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.models.artifact import read_model
from pipeline.models.registry import BUNDLED_DIRECTORY, list_bundled_models
from pipeline.results.drift import DRIFT_COLUMNS, detect_drift
from pipeline.results.queries import get_latest_value
from pipeline.results.schema import RunConfig
from pipeline.results.store import ResultStore

DRIFT_ALERT_COLUMNS = (*DRIFT_COLUMNS, "setup", "input")
"""The `images` columns that `build_drift_alerts` needs."""


def build_drift_alerts(
    store: ResultStore, screened: pa.Table, configs: Mapping[str, RunConfig], adapt_command: str | None
) -> list[dict[str, Any]]:
    """Return the `DriftAlert`s of overview.js.

    Args:
        store: The results.
        screened: All screened frames, with `DRIFT_ALERT_COLUMNS`.
        configs: Their configs, by id.
        adapt_command: Replaces the command for a single machine.
    """
    alerts = []
    for alert in detect_drift(screened):
        is_same_plane = pc.field("plane").is_null() if alert.plane is None else pc.field("plane") == alert.plane
        frames = screened.select(["plane", "screened_at", "setup", "input"]).filter(is_same_plane)
        config = configs[get_latest_value(frames, "setup")]
        # A plane that is only recognized has no detector to adapt.
        command = None
        if config.protocol is not None:
            command = adapt_command or _build_adapt_command(store, get_latest_value(frames, "input"), config)
        alerts.append(
            {
                "scannerId": alert.scanner_id,
                "plane": alert.plane,
                "date": str(alert.date),
                "changes": alert.changes,
                "adaptCommand": command,
            }
        )
    return alerts


def _build_adapt_command(store: ResultStore, input_id: str, config: RunConfig) -> str:
    """Return the command that adapts the model of `config` to an input, with placeholders for what is unknown."""
    bundled_names_by_id = {read_model(BUNDLED_DIRECTORY / name).id: name for name in list_bundled_models()}
    model_name = bundled_names_by_id.get(config.model_id)
    model_arguments = ["--model", model_name or "MODEL"]
    if model_name is None and config.plane:
        # MODEL may be a store of several planes.
        model_arguments += ["--plane", config.plane]
    input_location = store.read_input_location(input_id) or "SCANS"
    return shlex.join(["sonofleet", "adapt", str(input_location), *model_arguments, "--out", "adapted"])
