"""Read and write model directories. This module does not import torch, so a wrong model is reported quickly."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic

from pydantic import ValidationError
from safetensors import SafetensorError, deserialize
from typing_extensions import TypeVar

from pipeline.core.errors import ConfigError, ErrorCode
from pipeline.core.schema import format_validation_error
from pipeline.models.classifier.manifest import CLASSIFIER_KIND, ClassifierManifest
from pipeline.models.manifest import HASH_HEX_DIGITS, Manifest
from pipeline.models.model_card import render_model_card
from pipeline.models.released_planes import infer_released_plane
from pipeline.storage.paths import Location, has_file, list_names, read_bytes, translate_io_errors, write_bytes

MANIFEST_FILENAME = "manifest.json"
WEIGHTS_FILENAME = "weights.safetensors"
CARD_FILENAME = "README.md"
HISTORY_FILENAME = "history.jsonl"
CHECKPOINT_DIRECTORY_NAME = ".unfinished"
"""The subdirectory in which the training run that produces a model keeps its checkpoint."""


# Type parameter syntax has no defaults in Python 3.12.
ManifestT = TypeVar("ManifestT", bound=Manifest | ClassifierManifest, default=Manifest, covariant=True)


@dataclass(frozen=True)
class Model(Generic[ManifestT]):
    """A complete model in memory, so that an actor needs no access to the model's directory.

    Without a type argument, it is a detector.
    """

    manifest: ManifestT
    weights: bytes
    """The content of a safetensors file."""
    history: bytes = b""
    """JSON Lines, with one line per training step: losses, counts and any validation AP."""

    @cached_property
    def id(self) -> str:
        """Hash of the weights and of the manifest's settings that determine the outputs."""
        sections_json = json.dumps(self.manifest.list_hashed_sections(), sort_keys=True)
        return hashlib.sha256(sections_json.encode() + self.weights).hexdigest()[:HASH_HEX_DIGITS]


type ClassifierModel = Model[ClassifierManifest]
type AnyModel = Model[Manifest | ClassifierManifest]


def require_detector(model: Model[Any], name: object) -> Model:
    """Return `model`, which the user called `name`. Raises `ConfigError` if it is not a detector."""
    if not isinstance(model.manifest, Manifest):
        raise ConfigError(f"{name} is a plane classifier, and a detector is needed here; see `sonofleet models list`")
    return model


def require_classifier(model: Model[Any], name: object) -> ClassifierModel:
    """Return `model`, which the user called `name`. Raises `ConfigError` if it is not a plane classifier."""
    if not isinstance(model.manifest, ClassifierManifest):
        raise ConfigError(f"{name} is a detector, and a plane classifier is needed here; see `sonofleet models list`")
    return model


def assign_plane(model: Model, plane: str | None, name: object) -> Model:
    """Return `model`, which the user called `name`, as a model of `plane`. None leaves it as it is.

    Raises:
        ConfigError: If `model` names another plane.
    """
    if plane is None or model.manifest.plane == plane:
        return model
    if model.manifest.plane is not None:
        raise ConfigError(f"{name} grades {model.manifest.plane}, so it cannot grade {plane}")
    return replace(model, manifest=model.manifest.with_plane(plane))


def read_model(directory: Location) -> Model[Any]:
    """Read and validate the directory of a detector or a classifier.

    Raises:
        ConfigError: If the manifest or the weights file is invalid, or the format version is not supported.
        StorageError: If a file cannot be read.
    """
    manifest = read_manifest(directory)
    history_path = directory / HISTORY_FILENAME
    history = _read_model_file(history_path) if has_file(history_path) else b""
    weights_path = directory / WEIGHTS_FILENAME
    weights = _read_model_file(weights_path)
    try:
        deserialize(weights)
    except SafetensorError as error:
        raise ConfigError(f"{weights_path} is truncated or is not a safetensors file") from error
    model = Model(manifest, weights, history)
    return replace(model, manifest=infer_released_plane(manifest, model.id))


def validate_output_directory(directory: Location) -> None:
    """Check, before any work starts, that a model can be saved to `directory` without replacing anything.

    Raises:
        ConfigError: If `directory` contains files other than those of an interrupted save.
        StorageError: If `directory` cannot be listed.
    """
    with translate_io_errors(directory, "write a model to"):
        visible_names = {name for name in list_names(directory) if not name.startswith(".")}
        if visible_names and not _is_interrupted_save(directory, visible_names):
            raise ConfigError(f"{directory} already contains files; give a new or empty directory for the model")


def save_model(model: AnyModel, directory: Location) -> None:
    """Write a model directory. The manifest marks the directory as complete, so it is written last.

    Raises:
        StorageError: If a file cannot be written.
    """
    contents = {
        WEIGHTS_FILENAME: model.weights,
        HISTORY_FILENAME: model.history,
        CARD_FILENAME: render_model_card(model.id, model.manifest).encode(),
        MANIFEST_FILENAME: (model.manifest.model_dump_json(indent=2) + "\n").encode(),
    }
    with translate_io_errors(directory, "write a model to"):
        for filename, content in contents.items():
            if content:
                write_bytes(directory / filename, content)


def _read_model_file(path: Location) -> bytes:
    with translate_io_errors(path, "read the model"):
        return read_bytes(path)


def read_manifest(directory: Location) -> Manifest | ClassifierManifest:
    """Read a model directory's manifest as it is stored. Raises the errors of `read_model`."""
    path = directory / MANIFEST_FILENAME
    content = _read_model_file(path)
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    is_classifier = isinstance(fields, dict) and fields.get("kind") == CLASSIFIER_KIND
    manifest_class = ClassifierManifest if is_classifier else Manifest
    latest_version = manifest_class.model_fields["format_version"].default
    if isinstance(fields, dict) and fields.get("format_version", latest_version) not in range(1, latest_version + 1):
        raise ConfigError(
            f"{directory} has model format {fields['format_version']}; upgrade sonofleet to open it",
            code=ErrorCode.UNSUPPORTED_FORMAT_VERSION,
        )
    try:
        return manifest_class.model_validate(fields, by_alias=True, by_name=False)
    except ValidationError as error:
        raise ConfigError(f"{path}: {format_validation_error(error)}") from error


def _is_interrupted_save(directory: Location, visible_names: set[str]) -> bool:
    """Return whether a training run stopped between writing the weights and the manifest. It saves again on resume."""
    return (
        WEIGHTS_FILENAME in visible_names
        and visible_names <= {WEIGHTS_FILENAME, CARD_FILENAME, HISTORY_FILENAME}
        and (directory / CHECKPOINT_DIRECTORY_NAME).exists()
    )
