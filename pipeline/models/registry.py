"""Find models: the bundled ones, a model directory, or a current model of a site's model store."""

import difflib
from pathlib import Path

from pipeline.core.errors import ConfigError
from pipeline.models.artifact import (
    MANIFEST_FILENAME,
    AnyModel,
    ClassifierModel,
    Model,
    assign_plane,
    read_model,
    require_classifier,
    require_detector,
)
from pipeline.models.store import ModelStore
from pipeline.models.store_events import CLASSIFIER_SLOT
from pipeline.storage.paths import Location, list_names, parse_location, translate_io_errors

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"


def list_bundled_models() -> list[str]:
    """Return the sorted names of the models that ship with the package."""
    return sorted(path.parent.name for path in BUNDLED_DIRECTORY.glob(f"*/{MANIFEST_FILENAME}"))


def open_store(location: Location) -> ModelStore:
    """Return the store at `location`. Raises `ConfigError` if there is none."""
    store = ModelStore(location)
    store.require_exists()
    return store


def open_model(name_or_location: str | Location, plane: str | None = None) -> Model:
    """Read a detector like `open_any_model`, as a model of `plane` if that is given.

    Raises:
        ConfigError: For a classifier, or a detector of another plane.
    """
    model = require_detector(open_any_model(name_or_location, plane), name_or_location)
    return assign_plane(model, plane, name_or_location)


def open_classifier(name_or_location: str | Location) -> ClassifierModel:
    """Read a plane classifier like `open_any_model`. Raises `ConfigError` for a detector."""
    return require_classifier(open_any_model(name_or_location, CLASSIFIER_SLOT), name_or_location)


def open_any_model(name_or_location: str | Location, slot: str | None = None) -> AnyModel:
    """Read a bundled model by name, a model directory, or a current model of a store.

    Args:
        name_or_location: The name, or the location of the directory or the store.
        slot: Chooses among the current models of a store that has several. It is ignored otherwise.

    Raises:
        ConfigError: If there is no such model, the model is invalid, or a bundled model's name is also a model
            directory or store in the working directory.
        StorageError: If the location cannot be read.
    """
    location = parse_location(name_or_location) if isinstance(name_or_location, str) else name_or_location
    bundled_names = list_bundled_models()
    is_bundled = name_or_location in bundled_names
    with translate_io_errors(location, "read the model"):
        # A regular file that has a bundled model's name is not a conflict.
        entry_names = [] if is_bundled and not location.is_dir() else list_names(location)
    is_store = bool(entry_names) and ModelStore(location).exists()
    is_model_directory = MANIFEST_FILENAME in entry_names

    if is_bundled:
        if is_store or is_model_directory:
            raise ConfigError(
                f"{name_or_location} is both a bundled model and a local directory; write ./{name_or_location} for"
                " the directory, or rename it"
            )
        return read_model(BUNDLED_DIRECTORY / str(name_or_location))
    if is_store:
        store = ModelStore(location)
        return store.get_current_model(slot if len(store.get_current_ids()) > 1 else None)
    if is_model_directory:
        return read_model(location)
    if entry_names:
        raise ConfigError(f"{location} is not a model directory or store: it has no {MANIFEST_FILENAME}")

    similar_names = difflib.get_close_matches(str(name_or_location), bundled_names, n=1)
    suggestion = f" (did you mean {similar_names[0]}?)" if similar_names else ""
    raise ConfigError(
        f"no model {location}{suggestion}: give a model directory, a store, or one of {', '.join(bundled_names)}"
    )
