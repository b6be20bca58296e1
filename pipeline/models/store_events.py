"""The events of a model store's log. Each holds the store's whole state: a rollback stack for each slot."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter

from pipeline.core.planes import STANDARD_PLANES, match_plane_name
from pipeline.core.schema import FrozenModel
from pipeline.models.classifier.manifest import ClassifierManifest
from pipeline.models.manifest import Manifest

CLASSIFIER_SLOT = "classifier"
PLANELESS_SLOT = "none"
"""The slot of a detector that names no plane."""
SLOTS = (*STANDARD_PLANES, CLASSIFIER_SLOT, PLANELESS_SLOT)

type StoreAction = Literal["promote", "rollback"]
type Stacks = dict[str, list[str]]
"""By slot, model ids from the oldest to the current one."""


def parse_slot(text: str) -> str:
    """Return the one of `SLOTS` that `text` spells. Raises `ValueError` for any other text."""
    slot = match_plane_name(text, SLOTS)
    if slot is None:
        raise ValueError(f"expected one of {', '.join(SLOTS)}")
    return slot


def get_slot(manifest: Manifest | ClassifierManifest) -> str:
    """Return the slot in which a model with this manifest is current."""
    if isinstance(manifest, ClassifierManifest):
        return CLASSIFIER_SLOT
    return manifest.plane or PLANELESS_SLOT


class SingleStackEvent(FrozenModel):
    """An event of a store that has one detector. Its slot is that of the current model."""

    model_config = ConfigDict(extra="ignore")

    format_version: Literal[1] = 1
    action: StoreAction
    timestamp: Annotated[datetime, Field(alias="at")]
    model_ids: Annotated[list[str], Field(alias="stack", min_length=1)]

    @property
    def current_model_ids(self) -> list[str]:
        return self.model_ids[-1:]


class MultiStackEvent(FrozenModel):
    """An event of any other store."""

    model_config = ConfigDict(extra="ignore")

    format_version: Literal[2] = 2
    action: StoreAction
    timestamp: Annotated[datetime, Field(alias="at")]
    stacks: Annotated[
        dict[Annotated[str, AfterValidator(parse_slot)], Annotated[list[str], Field(min_length=1)]], Field(min_length=1)
    ]

    @property
    def current_model_ids(self) -> list[str]:
        return [model_ids[-1] for model_ids in self.stacks.values()]


type StoreEvent = SingleStackEvent | MultiStackEvent

_EVENT_ADAPTER: TypeAdapter[StoreEvent] = TypeAdapter(StoreEvent)


def create_event(action: StoreAction, stacks: Stacks) -> StoreEvent:
    """Return an event in the oldest format that can hold `stacks`, which older releases may still read."""
    timestamp = datetime.now(UTC)
    if len(stacks) == 1 and CLASSIFIER_SLOT not in stacks:
        [model_ids] = stacks.values()
        return SingleStackEvent(action=action, timestamp=timestamp, model_ids=model_ids)
    return MultiStackEvent(action=action, timestamp=timestamp, stacks=dict(sorted(stacks.items())))


def parse_event(content: bytes) -> StoreEvent:
    """Parse an event's JSON. Raises `ValueError` if it is invalid or has an unknown format version."""
    return _EVENT_ADAPTER.validate_json(content)
