"""Plane protocols: the structures that a standard plane must show, and the thresholds of its verdict.

Field aliases are the keys of a protocol's YAML file, and of its copy in stored results.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from pipeline.core.class_names import normalize_class_name
from pipeline.core.errors import ConfigError
from pipeline.core.schema import FrozenModel
from pipeline.models.manifest import Manifest
from pipeline.storage.paths import Location, is_local, parse_location
from pipeline.storage.yaml_loader import load_yaml

BUNDLED_PROTOCOL_DIRECTORY = Path(__file__).parent / "protocols"
# The fallback protocol requires each structure that appears in at least this fraction of the training images.
_MIN_PRESENCE_TO_REQUIRE = 0.5


class StructureRequirement(FrozenModel):
    """A structure is detected if at least `count` of its boxes score `min_score` or more."""

    display_name: Annotated[str | None, Field(alias="called")] = None
    """The name used in verdict reasons. Defaults to the structure's key in the protocol."""
    min_score: Annotated[float, Field(alias="least_score", gt=0, lt=1)] = 0.3
    count: Annotated[int, Field(ge=1, le=100)] = 1


# In YAML, a structure name without a value takes the defaults.
_OptionalRequirement = Annotated[StructureRequirement, BeforeValidator(lambda value: value or {})]


class PlaneProtocol(FrozenModel):
    """The criteria for one standard plane."""

    title: str
    structures: Annotated[dict[str, _OptionalRequirement], Field(min_length=1)]
    min_quality: Annotated[float, Field(alias="least_quality", ge=0, le=1)] = 0.5
    """A lower quality score is non-standard. Applies only if the model has a fitted quality model."""
    min_agreement: Annotated[float, Field(alias="least_agreement", ge=0, le=1)] = 0.6
    """Lower agreement between the views sends a frame to review."""
    max_layout_deviation: Annotated[float, Field(alias="most_layout_deviation", gt=0)] = 4
    """In standard deviations. A structure further from the layout prior sends a frame to review."""

    def get_requirement(self, class_name: str) -> StructureRequirement | None:
        """Return the requirement for a class, in any spelling, or None if the protocol does not list it."""
        requirements = {normalize_class_name(name): requirement for name, requirement in self.structures.items()}
        return requirements.get(normalize_class_name(class_name))

    def list_required_labels(self, class_names: Sequence[str]) -> list[int]:
        """Return the indices of the `class_names` that the protocol requires."""
        return [label for label, name in enumerate(class_names) if self.get_requirement(name)]


def list_bundled_protocols() -> list[str]:
    """Return the names of the bundled protocols, sorted."""
    return sorted(path.stem for path in BUNDLED_PROTOCOL_DIRECTORY.glob("*.yaml"))


def resolve_protocol(name: str | Location | None, manifest: Manifest) -> PlaneProtocol:
    """Load the protocol for a model.

    Args:
        name: A bundled name, or the location of a YAML file. If None, the first bundled protocol that the model
            supports, or else one that requires all of the model's common structures.
        manifest: The model's manifest.

    Raises:
        ConfigError: If the file is missing or invalid, or requires a structure or count that the model cannot detect.
    """
    if name is None:
        return _select_default_protocol(manifest)

    protocol = load_yaml(_locate_protocol(name), PlaneProtocol)
    unsupported_names = _find_unsupported_structures(protocol, manifest)
    if unsupported_names:
        raise ConfigError(
            f"the protocol {name} needs {', '.join(unsupported_names)},"
            f" but the model detects {', '.join(manifest.class_names)}"
        )
    excess_counts = _find_excess_counts(protocol, manifest)
    if excess_counts:
        raise ConfigError(f"the protocol {name} can never be met: {'; '.join(excess_counts)}")
    return protocol


def _locate_protocol(name: str | Location) -> Location:
    bundled_names = list_bundled_protocols()
    if name in bundled_names:
        return BUNDLED_PROTOCOL_DIRECTORY / f"{name}.yaml"
    location = parse_location(name) if isinstance(name, str) else name
    if is_local(location) and not location.exists():
        raise ConfigError(f"no protocol {name}: give a YAML file, or one of {', '.join(bundled_names)}")
    return location


def _find_unsupported_structures(protocol: PlaneProtocol, manifest: Manifest) -> list[str]:
    class_keys = {normalize_class_name(name) for name in manifest.class_names}
    return [name for name in protocol.structures if normalize_class_name(name) not in class_keys]


def _find_excess_counts(protocol: PlaneProtocol, manifest: Manifest) -> list[str]:
    descriptions = []
    for structure in manifest.structures:
        requirement = protocol.get_requirement(structure.name)
        if requirement and requirement.count > structure.max_per_image:
            descriptions.append(
                f"the count of {structure.name} is {requirement.count},"
                f" but the model detects at most {structure.max_per_image} in an image"
            )
    return descriptions


def _select_default_protocol(manifest: Manifest) -> PlaneProtocol:
    for name in list_bundled_protocols():
        protocol = load_yaml(_locate_protocol(name), PlaneProtocol)
        if not _find_unsupported_structures(protocol, manifest) and not _find_excess_counts(protocol, manifest):
            return protocol

    common_names = [
        structure.name
        for structure in manifest.structures
        if structure.presence is None or structure.presence >= _MIN_PRESENCE_TO_REQUIRE
    ]
    requirements = {name: StructureRequirement() for name in common_names or manifest.class_names}
    # The title is part of the run config's id, so changing it would rescreen stored results.
    return PlaneProtocol(title="All of the model's usual structures", structures=requirements)
