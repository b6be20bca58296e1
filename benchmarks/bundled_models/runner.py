"""Train a bundled model from the public data.

python -m benchmarks.bundled_models NAME DATA --work DIR

The model is written to DIR/NAME/model. An interrupted run resumes.
"""

from dataclasses import replace
from pathlib import Path

from benchmarks.bundled_models import fetal_heart, plane_classifier
from benchmarks.bundled_models.workspace import Workspace
from benchmarks.common.command_line import create_parser
from pipeline.models.artifact import AnyModel, save_model

_STAGE_MODULES = {"fetal-heart": fetal_heart, "plane-classifier": plane_classifier}


def describe_model(model: AnyModel, name: str) -> AnyModel:
    """Give the last stage's model the credit and the command of all stages."""
    manifest = model.manifest
    command = f"python -m benchmarks.bundled_models {name} DATA --work DIR"
    training = manifest.training and manifest.training.model_copy(update={"command": command})
    overrides = {"credit": _STAGE_MODULES[name].CREDIT, "training": training}
    return replace(model, manifest=manifest.model_copy(update=overrides), history=b"")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("name", choices=_STAGE_MODULES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="directory for the labels and models of all stages")
    options = parser.parse_args()

    workspace = Workspace(options.data, options.work / options.name)
    model = _STAGE_MODULES[options.name].train_model(workspace)
    output_directory = workspace.work_directory / "model"
    save_model(describe_model(model, options.name), output_directory)
    print(f"{options.name} is in {output_directory}")
