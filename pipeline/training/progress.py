"""Per-step metrics as JSON Lines: the format of a model's `history.jsonl` and of a run's progress file."""

import json
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

type StepMetrics = dict[str, float]
"""The step number, the loss terms and any other metrics of one step."""

type ProgressMonitor = Callable[[Path, int, bool], AbstractContextManager[object]]
"""Takes the progress file, the total step count and whether the run resumes. Its context spans the run."""

STEP_KEY = "step"
NOT_FINITE_KEY = "not_finite"
VALIDATION_AP50_KEY = "val_ap50"
VALIDATION_AP_KEY = "val_ap"
VALIDATION_ACCURACY_KEY = "val_accuracy"
VALIDATION_MACRO_F1_KEY = "val_macro_f1"

_DECIMALS = 5


def serialize_history(history: Iterable[StepMetrics]) -> bytes:
    """Encode each step's metrics as one line of JSON."""
    lines = []
    for metrics in history:
        rounded = {name: round(value, _DECIMALS) for name, value in metrics.items()}
        lines.append(json.dumps(rounded) + "\n")
    return "".join(lines).encode()


class ProgressReader:
    """Incrementally reads a progress file that another process appends to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new_steps(self) -> list[StepMetrics]:
        """Return the steps that were appended since the last call. An incomplete last line is left for the next."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            content = file.read()
        *lines, incomplete_line = content.split(b"\n")
        self._offset += len(content) - len(incomplete_line)
        return [json.loads(line) for line in lines]
