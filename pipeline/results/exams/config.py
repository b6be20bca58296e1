"""Everything other than the `images` rows that determines the audit. It is stored as `audit.json`."""

from collections.abc import Collection
from typing import Self

from pydantic import Field

from pipeline.core.errors import DataError
from pipeline.core.schema import FrozenModel
from pipeline.results.schema import FORMAT_VERSION
from pipeline.results.store import ResultStore
from pipeline.screening.exam_protocol import ExamRules, load_exam_protocol

AUDIT_CONFIG_FILENAME = "audit.json"


class AuditConfig(FrozenModel):
    """The latest run's rules, and the exam types that any run has forced.

    Attributes:
        format_version: Of the stored results.
        rules: The exam types and their keywords.
        graded_planes: The planes that had a model in the latest run.
        forced_types: By study, the `--exam-type` of the latest run that listed it. It overrides the tags.
        fallback_types: By study, an earlier run's `--exam-type`. It applies only if the tags give no type.
    """

    format_version: int = FORMAT_VERSION
    rules: ExamRules
    graded_planes: tuple[str, ...]
    forced_types: dict[str, str] = Field(default_factory=dict)
    fallback_types: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def from_bundled_protocol(cls) -> Self:
        """Return the config of results that have none stored, such as those of format version 1."""
        protocol = load_exam_protocol()
        return cls(rules=protocol.rules, graded_planes=tuple(sorted(protocol.planes)))

    def assign_exam_type(self, studies: Collection[str], exam_type: str | None) -> Self:
        """Return the config after a run with this `--exam-type` has listed `studies`."""
        forced_types = dict(self.forced_types)
        fallback_types = dict(self.fallback_types)
        for study in sorted(studies):
            if exam_type is not None:
                forced_types[study] = exam_type
                fallback_types.pop(study, None)
            elif study in forced_types:
                fallback_types[study] = forced_types.pop(study)
        return self.model_copy(update={"forced_types": forced_types, "fallback_types": fallback_types})


def read_audit_config(store: ResultStore) -> AuditConfig | None:
    """Return None if no config is stored. Raises `DataError` if it is damaged."""
    content = store.read_root_file(AUDIT_CONFIG_FILENAME)
    if content is None:
        return None
    try:
        return AuditConfig.model_validate_json(content)
    except ValueError:
        # The validation error quotes the content, which holds study UIDs.
        raise DataError(
            f"{store.directory / AUDIT_CONFIG_FILENAME} is damaged; rerun the same screen command to restore it",
            public_message="the audit settings of the results are damaged; rerun screen to restore them",
        ) from None
