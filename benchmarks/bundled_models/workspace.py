"""The directories of a reproduction, and the `sonofleet train` runs in them."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bundled_models.coco_sets import LabeledFile, write_coco
from pipeline.models.artifact import MANIFEST_FILENAME


@dataclass(frozen=True)
class Workspace:
    """Each stage writes one entry of `work_directory`, and is skipped if that entry exists."""

    data_directory: Path
    work_directory: Path
    step_fraction: float = 1
    """Scales the step count of every stage."""

    def write_labels(self, name: str, class_names: Sequence[str], list_files: Callable[[], list[LabeledFile]]) -> Path:
        """Return the COCO file `name`, which holds the result of `list_files`."""
        path = self.work_directory / f"{name}.json"
        return path if path.exists() else write_coco(path, list_files(), class_names)

    def train_model(self, name: str, *data: Path | str, steps: int, **flags: object) -> Path:
        """Return the directory of the model `name`. A keyword such as `learning_rate` is that flag of `train`."""
        model_directory = self.work_directory / name
        if not (model_directory / MANIFEST_FILENAME).exists():
            flags["steps"] = round(self.step_fraction * steps)
            options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            command = [sys.executable, "-m", "jobs.train", *map(str, data), *options, f"--out={model_directory}"]
            subprocess.run(command, check=True)
        return model_directory
