"""Exam protocols: the model that grades each plane, and the planes that each type of exam requires."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, field_validator, model_validator

from pipeline.core.errors import ConfigError
from pipeline.core.planes import STANDARD_PLANES, match_plane_name
from pipeline.core.schema import FrozenModel
from pipeline.models.registry import BUNDLED_DIRECTORY
from pipeline.screening.exam_keywords import normalize_keyword
from pipeline.screening.protocol import list_bundled_protocols
from pipeline.storage.paths import Location, is_local, list_names
from pipeline.storage.yaml_loader import load_yaml

BUNDLED_EXAM_PROTOCOL_PATH = Path(__file__).parent / "exam_protocol.yaml"
DEFAULT_CLASSIFIER_NAME = "plane-classifier"


def _parse_plane(text: str) -> str:
    plane = match_plane_name(text, STANDARD_PLANES)
    if plane is None:
        raise ValueError(f"{text!r} is not a standard plane; expected one of {', '.join(STANDARD_PLANES)}")
    return plane


def _reject_repeated_planes(planes: Iterable[str]) -> None:
    for plane, count in Counter(planes).items():
        if count > 1:
            raise ValueError(f"{plane} is given twice")


def _validate_keyword(value: object) -> object:
    if value is None or (isinstance(value, str) and not normalize_keyword(value)):
        raise ValueError("a keyword must contain a letter or a digit")
    return value


def _parse_list(value: object) -> object:
    """In YAML, a key without a value is an empty list, and text is a list whose items are separated by commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return () if value is None else value


_Plane = Annotated[str, AfterValidator(_parse_plane)]
_Keywords = Annotated[tuple[Annotated[str, BeforeValidator(_validate_keyword)], ...], BeforeValidator(_parse_list)]
_Reference = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class PlaneGrading(FrozenModel):
    """How one plane is graded. The values are those of `--model` and `--protocol`."""

    model: _Reference
    protocol: _Reference | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_model_name(cls, value: object) -> object:
        """In YAML, a model's name may stand for the whole mapping."""
        if value is None:
            raise ValueError("name the model that grades this plane, or remove the plane")
        return {"model": value} if isinstance(value, str) else value


class ExamType(FrozenModel):
    """The planes that an exam must show, and the words in its DICOM descriptions that identify its type."""

    required_planes: Annotated[tuple[_Plane, ...], BeforeValidator(_parse_list)]
    keywords: _Keywords = ()

    @field_validator("required_planes")
    @classmethod
    def _validate_required_planes(cls, planes: tuple[str, ...]) -> tuple[str, ...]:
        if not planes:
            raise ValueError("list at least one plane")
        _reject_repeated_planes(planes)
        return planes


class ExamRules(FrozenModel):
    """The part of an exam protocol that the audit applies. It names no model, so changing it rescreens nothing."""

    exam_types: dict[str, ExamType]
    excluded_keywords: _Keywords = ()
    """A description with one of these belongs to a study that is not audited."""

    @field_validator("exam_types", mode="before")
    @classmethod
    def _require_exam_type(cls, value: object) -> object:
        if not value:
            raise ValueError("define at least one exam type")
        return value

    @field_validator("exam_types")
    @classmethod
    def _validate_exam_types(cls, exam_types: dict[str, ExamType]) -> dict[str, ExamType]:
        _index_keywords(exam_types)
        return exam_types

    @model_validator(mode="after")
    def _validate_excluded_keywords(self) -> Self:
        types_by_key = self.index_keywords()
        for keyword in self.excluded_keywords:
            if name := types_by_key.get(normalize_keyword(keyword)):
                raise ValueError(f"{keyword!r} is in excluded_keywords, but also identifies the exam type {name}")
        return self

    def index_keywords(self) -> dict[str, str]:
        """Map the key of each keyword, and of each exam type's own name, to the exam type."""
        return _index_keywords(self.exam_types)


def _index_keywords(exam_types: dict[str, ExamType]) -> dict[str, str]:
    types_by_key: dict[str, str] = {}
    for name, exam_type in exam_types.items():
        if not normalize_keyword(name):
            raise ValueError(f"the name of an exam type must contain a letter or a digit, got {name!r}")
        for keyword in (name, *exam_type.keywords):
            first_name = types_by_key.setdefault(normalize_keyword(keyword), name)
            if first_name != name:
                raise ValueError(f"{keyword!r} identifies both {first_name} and {name}; keep it for one exam type")
    return types_by_key


class ExamProtocol(ExamRules):
    """The contents of an exam protocol's YAML file."""

    classifier: _Reference = DEFAULT_CLASSIFIER_NAME
    planes: dict[str, PlaneGrading] = Field(default_factory=dict)
    """The graded planes. Any other is recognized only."""

    @field_validator("planes", mode="before")
    @classmethod
    def _parse_plane_keys(cls, value: object) -> object:
        if not isinstance(value, dict):
            return {} if value is None else value
        planes = [_parse_plane(str(key)) for key in value]
        _reject_repeated_planes(planes)
        return dict(zip(planes, value.values(), strict=True))

    @property
    def rules(self) -> ExamRules:
        return ExamRules(exam_types=self.exam_types, excluded_keywords=self.excluded_keywords)


@dataclass(frozen=True)
class AuditSettings:
    """How a run audits exams.

    Attributes:
        protocol: Defines the exam types.
        exam_type: The type of every study in the run's input, whatever its tags say. Any spelling is accepted.

    Raises:
        ConfigError: If `protocol` has no type `exam_type`.
    """

    protocol: ExamProtocol
    exam_type: str | None = None

    def __post_init__(self) -> None:
        if self.exam_type is None:
            return
        names_by_key = {normalize_keyword(name): name for name in self.protocol.exam_types}
        name = names_by_key.get(normalize_keyword(self.exam_type))
        if name is None:
            valid_names = ", ".join(self.protocol.exam_types)
            raise ConfigError(f"unknown exam type {self.exam_type!r}; the exam protocol defines {valid_names}")
        object.__setattr__(self, "exam_type", name)


def load_exam_protocol(location: Location | None = None) -> ExamProtocol:
    """Load an exam protocol, by default the bundled one. Its relative paths are resolved from its own directory.

    Raises:
        ConfigError: If the file is missing or invalid.
    """
    if location is None:
        return _load_bundled_protocol()
    protocol = load_yaml(location, ExamProtocol)
    directory = location.absolute().parent if is_local(location) else location.parent
    model_names = [*list_names(BUNDLED_DIRECTORY), DEFAULT_CLASSIFIER_NAME]
    planes = {
        plane: PlaneGrading(
            model=_resolve_reference(grading.model, directory, model_names),
            protocol=grading.protocol and _resolve_reference(grading.protocol, directory, list_bundled_protocols()),
        )
        for plane, grading in protocol.planes.items()
    }
    classifier = _resolve_reference(protocol.classifier, directory, model_names)
    return protocol.model_copy(update={"planes": planes, "classifier": classifier})


@cache
def _load_bundled_protocol() -> ExamProtocol:
    return load_yaml(BUNDLED_EXAM_PROTOCOL_PATH, ExamProtocol)


def _resolve_reference(reference: str, directory: Location, bundled_names: Collection[str]) -> str:
    if reference in bundled_names or "://" in reference or reference.startswith(("/", "~")):
        return reference
    path = directory / reference.removeprefix("./")
    # A misspelled bundled name stays a name, so that the error can suggest the right one.
    is_unknown_name = "/" not in reference and is_local(path) and not path.suffix and not path.exists()
    return reference if is_unknown_name else str(path)
