"""A site's model store.

A store keeps each model in `models/ID/`. A model id does not cover the whole manifest, so a model that is promoted
again with an edited manifest is kept beside the original, as `ID-HASH`.

`switches/` is an append-only log of numbered events, the last of which names the current model of each slot: each
plane, and the plane classifier. An event is written atomically, and only one writer can create a given number.
"""

import hashlib
import logging
from typing import NamedTuple

from pipeline.core.class_names import is_same_anatomy
from pipeline.core.errors import ConfigError, StorageError
from pipeline.models.artifact import MANIFEST_FILENAME, AnyModel, read_manifest, read_model, save_model
from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.manifest import Manifest
from pipeline.models.released_planes import infer_released_plane
from pipeline.models.store_events import (
    CLASSIFIER_SLOT,
    PLANELESS_SLOT,
    MultiStackEvent,
    Stacks,
    StoreAction,
    StoreEvent,
    create_event,
    get_slot,
    parse_event,
)
from pipeline.storage.paths import Location, has_file, list_names, read_bytes, translate_io_errors, write_bytes

logger = logging.getLogger(__name__)

_EVENTS_DIRECTORY_NAME = "switches"
_MODELS_DIRECTORY_NAME = "models"
_EVENT_SUFFIX = ".json"
_READ_ACTION = "read the model store"
_WRITE_ACTION = "write a model store to"
_MAX_APPEND_ATTEMPTS = 50


class _State(NamedTuple):
    last_event_number: int
    stacks: Stacks


class ModelStore:
    """A site's models and their promotion history, on a local disk or S3.

    Every method raises `StorageError` if `root` cannot be accessed, and `ConfigError` if a stored file is invalid.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self._models_directory = root / _MODELS_DIRECTORY_NAME
        self._events_directory = root / _EVENTS_DIRECTORY_NAME

    def exists(self) -> bool:
        """Return whether a model has ever been promoted in this store."""
        with translate_io_errors(self.root, _READ_ACTION):
            return bool(self._list_event_names())

    def require_exists(self) -> None:
        """Raise `ConfigError` if no model has been promoted in this store."""
        if not self.exists():
            raise ConfigError(f"{self.root} is not a model store; `sonofleet models promote` creates one")

    def validate_writable(self) -> None:
        """Raise `ConfigError` if `root` is not a store and contains unrelated files."""
        with translate_io_errors(self.root, _WRITE_ACTION):
            if self.exists():
                return
            visible_names = {name for name in list_names(self.root) if not name.startswith(".")}
            if visible_names - {_EVENTS_DIRECTORY_NAME, _MODELS_DIRECTORY_NAME}:
                raise ConfigError(f"{self.root} contains other files; give a model store or a new directory")

    def list_model_ids(self) -> list[str]:
        """Return the sorted ids of the completely saved models."""
        with translate_io_errors(self.root, _READ_ACTION):
            names = list_names(self._models_directory)
            return [name for name in names if has_file(self._models_directory / name / MANIFEST_FILENAME)]

    def list_events(self) -> list[StoreEvent]:
        """Return all events, oldest first."""
        with translate_io_errors(self.root, _READ_ACTION):
            return [self._read_event(name) for name in self._list_event_names()]

    def get_model(self, model_id: str) -> AnyModel:
        """Read a stored model. Raises `ConfigError` if its content no longer hashes to `model_id`."""
        model = read_model(self._models_directory / model_id)
        if model.id != _strip_revision(model_id):
            raise ConfigError(f"the model {model_id} in {self.root} has been changed since it was stored")
        return model

    def get_manifest(self, model_id: str) -> Manifest | ClassifierManifest:
        """Read the manifest of a stored model, without reading or verifying its weights."""
        manifest = read_manifest(self._models_directory / model_id)
        return infer_released_plane(manifest, _strip_revision(model_id))

    def get_current_ids(self) -> dict[str, str]:
        """Return the id of each slot's current model. It is empty if the store does not exist."""
        return {slot: model_ids[-1] for slot, model_ids in self._read_state().stacks.items()}

    def get_current_model(self, slot: str | None = None) -> AnyModel:
        """Read the current model of `slot`, by default that of the store's only detector or only slot.

        Raises:
            ConfigError: If there is no such model, or `slot` is None and the store has several detectors.
        """
        self.require_exists()
        stacks = self._read_state().stacks
        detector_slots = [name for name in stacks if name != CLASSIFIER_SLOT]
        if slot is None and len(detector_slots) > 1:
            raise ConfigError(
                f"{self.root} has a current model for each of {', '.join(detector_slots)}; choose one with --plane,"
                " or give the store to screen as --models, or to a site as `models`"
            )
        slot = slot or (detector_slots[0] if detector_slots else CLASSIFIER_SLOT)
        return self.get_model(self._get_stack(stacks, slot)[-1])

    def find_replacement(self, model: AnyModel) -> AnyModel | None:
        """Read the current model that stands in for `model`: that of its plane or else its anatomy, or None."""
        stacks = self._read_state().stacks
        slot = self._find_matching_slot(model.manifest, stacks)
        return self.get_model(stacks[slot][-1]) if slot else None

    def add_model(self, model: AnyModel) -> str:
        """Store `model` without promoting it, unless it is already stored, and return its id in the store."""
        stored_ids = self.list_model_ids()
        stored_id = model.id
        if stored_id in stored_ids and not self._holds_manifest(stored_id, model):
            manifest_hash = hashlib.sha256(model.manifest.model_dump_json().encode()).hexdigest()
            stored_id = f"{model.id}-{manifest_hash[:8]}"
        if stored_id not in stored_ids:
            self.validate_writable()
            save_model(model, self._models_directory / stored_id)
        return stored_id

    def validate_promotion(self, model: AnyModel) -> None:
        """Raise the `ConfigError` with which `promote_model` would refuse a model of this plane and anatomy."""
        self._find_replaced_slot(model, self._read_state().stacks)

    def promote_model(self, model: AnyModel, *, expected_current_id: str | None = None) -> None:
        """Store `model` and make it the current model of its slot, in place of the one that `find_replacement` reads.

        Args:
            model: The model to promote. Promoting a current model changes nothing.
            expected_current_id: If given, promote only if the model that it replaces still has this id.

        Raises:
            ConfigError: If `model` names no plane and the store's detectors are of another anatomy, if the current
                model is not the expected one, or if another process changes that slot concurrently.
        """
        state = self._read_state()
        matching_slot = self._find_replaced_slot(model, state.stacks)
        new_slot = get_slot(model.manifest)
        model_ids = state.stacks[matching_slot] if matching_slot else []
        current_id = model_ids[-1] if model_ids else ""
        stored_id = self.add_model(model)
        if expected_current_id and _strip_revision(current_id) != expected_current_id:
            raise ConfigError(
                f"the current model is no longer {expected_current_id}; {stored_id} is stored but was not promoted"
            )
        if current_id != stored_id:
            self._replace_stack(state, "promote", matching_slot or new_slot, new_slot, [*model_ids, stored_id])

    def roll_back(self, slot: str | None = None) -> AnyModel | None:
        """Undo the last promotion in `slot`, which may be omitted if the store has only one.

        Returns:
            The model that is current again, or None if the slot had no earlier one and is now empty.

        Raises:
            ConfigError: If that promotion is the store's only one, the previous model is corrupt, or another process
                changes the slot concurrently.
        """
        self.require_exists()
        state = self._read_state()
        if slot is None and len(state.stacks) > 1:
            raise ConfigError(f"{self.root} has several current models; give --plane, one of {', '.join(state.stacks)}")
        slot = slot or next(iter(state.stacks))
        model_ids = self._get_stack(state.stacks, slot)[:-1]
        if not model_ids and len(state.stacks) == 1:
            raise ConfigError(f"{self.root} has no earlier model to roll back to")
        previous_model = self.get_model(model_ids[-1]) if model_ids else None
        new_slot = get_slot(previous_model.manifest) if previous_model else slot
        self._replace_stack(state, "rollback", slot, new_slot, model_ids)
        return previous_model

    def _get_stack(self, stacks: Stacks, slot: str) -> list[str]:
        if slot not in stacks:
            raise ConfigError(f"{self.root} has no current model for {slot}, only for {', '.join(stacks)}")
        return stacks[slot]

    def _find_replaced_slot(self, model: AnyModel, stacks: Stacks) -> str | None:
        slot = self._find_matching_slot(model.manifest, stacks)
        if slot is None and get_slot(model.manifest) == PLANELESS_SLOT and stacks.keys() - {CLASSIFIER_SLOT}:
            raise ConfigError(
                f"{self.root} holds models of another anatomy, and this model detects"
                f" {', '.join(model.manifest.class_names)} and names no plane; give its --plane, or another store"
            )
        return slot

    def _find_matching_slot(self, manifest: Manifest | ClassifierManifest, stacks: Stacks) -> str | None:
        """Match detectors by plane if both name one, and otherwise by anatomy."""
        own_slot = get_slot(manifest)
        if own_slot == CLASSIFIER_SLOT or (own_slot != PLANELESS_SLOT and own_slot in stacks):
            return own_slot if own_slot in stacks else None
        candidate_slots = [slot for slot in stacks if slot != CLASSIFIER_SLOT and PLANELESS_SLOT in (slot, own_slot)]
        slots = [slot for slot in candidate_slots if self._has_same_anatomy(stacks[slot], manifest)]
        if own_slot in slots:
            return own_slot
        if len(slots) > 1:
            raise ConfigError(
                f"the model names no plane, and {self.root} has models of its anatomy for {', '.join(slots)}; name its"
                " plane with `sonofleet models set-plane`"
            )
        return slots[0] if slots else None

    def _has_same_anatomy(self, model_ids: list[str], manifest: Manifest | ClassifierManifest) -> bool:
        stored_manifest = self._find_latest_manifest(model_ids)
        return stored_manifest is None or is_same_anatomy(stored_manifest.class_names, manifest.class_names)

    def _find_latest_manifest(self, model_ids: list[str]) -> Manifest | ClassifierManifest | None:
        """Skip corrupt manifests, since a promotion or a rollback is the way to replace such a model."""
        for model_id in reversed(model_ids):
            try:
                return self.get_manifest(model_id)
            except (ConfigError, StorageError) as error:
                if isinstance(error, StorageError) and model_id in self.list_model_ids():
                    raise
                logger.warning("the manifest of the stored model %s is unreadable", model_id, exc_info=True)
        return None

    def _holds_manifest(self, stored_id: str, model: AnyModel) -> bool:
        try:
            return self.get_model(stored_id).manifest == model.manifest
        except ConfigError:
            logger.warning("the stored model %s is unreadable", stored_id, exc_info=True)
            return False

    def _read_state(self) -> _State:
        with translate_io_errors(self.root, _READ_ACTION):
            event_names = self._list_event_names()
            if not event_names:
                return _State(0, {})
            event = self._read_event(event_names[-1])
        event_number = int(event_names[-1].removesuffix(_EVENT_SUFFIX))
        if isinstance(event, MultiStackEvent):
            return _State(event_number, event.stacks)
        manifest = self._find_latest_manifest(event.model_ids)
        return _State(event_number, {get_slot(manifest) if manifest else PLANELESS_SLOT: event.model_ids})

    def _replace_stack(
        self, state: _State, action: StoreAction, old_slot: str, new_slot: str, model_ids: list[str]
    ) -> None:
        """Append an event that empties `old_slot` and puts `model_ids` in `new_slot`.

        If another writer appends first and leaves both slots as they were in `state`, this is applied on top.
        """
        if new_slot != old_slot and new_slot in state.stacks:
            raise ConfigError(
                f"this {action} would replace the model for {old_slot} with {model_ids[-1]}, which is for {new_slot},"
                f" and {self.root} already has a current model for that"
            )
        latest_state = state
        for _ in range(_MAX_APPEND_ATTEMPTS):
            stacks = {slot: stack for slot, stack in latest_state.stacks.items() if slot != old_slot}
            if model_ids:
                stacks[new_slot] = model_ids
            is_unchanged = all(latest_state.stacks.get(slot) == state.stacks.get(slot) for slot in (old_slot, new_slot))
            if not (is_unchanged and stacks):
                break
            if self._try_append_event(latest_state.last_event_number + 1, create_event(action, stacks)):
                logger.info("Model store %s: after %s, the stack of %s is %s", self.root, action, new_slot, model_ids)
                return
            latest_state = self._read_state()
        raise ConfigError(f"another command changed the current model concurrently; this {action} was not applied")

    def _try_append_event(self, event_number: int, event: StoreEvent) -> bool:
        """Return False if another writer has created `event_number`."""
        path = self._events_directory / f"{event_number:06}{_EVENT_SUFFIX}"
        with translate_io_errors(self.root, _WRITE_ACTION):
            try:
                write_bytes(path, event.model_dump_json(indent=2).encode(), overwrite=False)
            except FileExistsError:
                return False
        return True

    def _list_event_names(self) -> list[str]:
        names = list_names(self._events_directory)
        return [name for name in names if name.endswith(_EVENT_SUFFIX) and name.removesuffix(_EVENT_SUFFIX).isdigit()]

    def _read_event(self, name: str) -> StoreEvent:
        path = self._events_directory / name
        try:
            return parse_event(read_bytes(path))
        except ValueError as error:
            raise ConfigError(f"{path} is corrupt, or was written by a later version of sonofleet") from error


def _strip_revision(stored_id: str) -> str:
    return stored_id.partition("-")[0]
