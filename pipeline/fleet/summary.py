"""The records that leave a site. They hold only counts, timings, opaque ids and constant text.

The aliases are the stored keys. A coordinator rejects unknown keys, so a new key needs a new `format_version`.
Version 2 only adds keys, which are omitted when they are empty.
"""

import operator
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, StringConstraints, ValidationError

from pipeline.core.errors import DataError, UnschedulableError, get_public_message
from pipeline.core.planes import StandardPlane
from pipeline.core.records import RunCounts
from pipeline.core.schema import FrozenModel
from pipeline.fleet.exam_counts import ExamCounts
from pipeline.storage.paths import Location, list_names, read_bytes, translate_io_errors, write_bytes

if TYPE_CHECKING:
    from pipeline.results.drift import DriftAlert
    from pipeline.results.schema import RunConfig

MAX_MESSAGE_LENGTH = 500
SUMMARY_SUBDIRECTORY = "nights"
_READ_ACTION = "read the summaries"

TaskName = Literal["screen", "adapt", "doctor"]
SiteState = Literal["done", "some files failed", "failed", "down", "unschedulable", "timed out"]
OpaqueId = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{8,16}|untagged)$")]
PublicText = Annotated[str, StringConstraints(max_length=MAX_MESSAGE_LENGTH)]


def get_package_version() -> str:
    """Return the version of sonofleet that is installed on this machine."""
    return metadata.version("sonofleet")


class CheckResult(FrozenModel):
    """The result of one health check.

    Attributes:
        subject: What was checked.
        message: What was observed, or the cause of the failure.
        fix: What the operator should do. It is set if and only if the check failed.
    """

    subject: PublicText
    message: Annotated[PublicText, Field(alias="found")]
    fix: PublicText | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.fix)


class PlaneAdaptation(FrozenModel):
    """How `adapt` ended for one model of a routed site: that of a plane, or the plane classifier.

    Attributes:
        image_count: The images that the model was adapted on.
        candidate_accepted: The gate's decision. None if the model was not adapted.
        message: Why the model is unchanged.
    """

    image_count: Annotated[NonNegativeInt, Field(alias="images")] = 0
    candidate_accepted: Annotated[bool | None, Field(alias="accepted")] = None
    message: Annotated[PublicText | None, Field(alias="problem")] = None


class SiteSummary(FrozenModel):
    """Everything that one site returns for one task.

    Attributes:
        state: How the task ended.
        error_message: Why the task did not finish, or why the gate rejected an adapted model.
        version: The site's version of sonofleet.
        model_id: The model that screened, or that is current after adaptation. None at a routed site.
        screened_count: Files screened, or images used for adaptation.
        unchanged_count: Files whose stored result was still current.
        standard_count: Like the next two fields, counts files by the verdict of their best frame.
        drifting_scanners: The ids of the scanners that have a drift alert.
        candidate_accepted: Whether the gate accepted an adapted model. Set by `adapt` only.
        checks: Set by `doctor` only.
        ungraded_count: Screened files without a frame of a graded plane.
        classifier_id: The plane classifier, if the run had one.
        model_ids_by_plane: The model of each graded plane at a routed site.
        drifting_planes: For each of `drifting_scanners`, the planes in which it has drifted, if they are known.
        exams: Set by `screen` at a routed site.
        adaptations: Set by `adapt` at a routed site.
        classifier_adaptation: The same, for the plane classifier.
    """

    state: SiteState
    error_message: Annotated[PublicText | None, Field(alias="problem")] = None
    version: Annotated[PublicText, Field(alias="sonofleet")] = Field(default_factory=get_package_version)
    model_id: Annotated[OpaqueId | None, Field(alias="model")] = None
    duration_s: Annotated[float, Field(alias="seconds")] = 0
    screened_count: Annotated[NonNegativeInt, Field(alias="screened")] = 0
    frame_count: Annotated[NonNegativeInt, Field(alias="frames")] = 0
    unchanged_count: Annotated[NonNegativeInt, Field(alias="unchanged")] = 0
    skipped_count: Annotated[NonNegativeInt, Field(alias="skipped")] = 0
    failed_count: Annotated[NonNegativeInt, Field(alias="failed")] = 0
    standard_count: Annotated[NonNegativeInt, Field(alias="standard")] = 0
    non_standard_count: Annotated[NonNegativeInt, Field(alias="non_standard")] = 0
    review_count: Annotated[NonNegativeInt, Field(alias="review")] = 0
    drifting_scanners: Annotated[tuple[OpaqueId, ...], Field(alias="drifting")] = ()
    candidate_accepted: Annotated[bool | None, Field(alias="accepted")] = None
    checks: tuple[CheckResult, ...] = ()
    ungraded_count: Annotated[NonNegativeInt, Field(alias="ungraded", exclude_if=operator.not_)] = 0
    classifier_id: Annotated[OpaqueId | None, Field(alias="classifier")] = None
    model_ids_by_plane: Annotated[dict[StandardPlane, OpaqueId], Field(alias="models")] = Field(
        default_factory=dict, exclude_if=operator.not_
    )
    drifting_planes: dict[OpaqueId, tuple[StandardPlane, ...]] = Field(default_factory=dict, exclude_if=operator.not_)
    exams: ExamCounts | None = None
    adaptations: dict[StandardPlane, PlaneAdaptation] = Field(default_factory=dict, exclude_if=operator.not_)
    classifier_adaptation: PlaneAdaptation | None = Field(default=None, exclude_if=operator.not_)

    @classmethod
    def from_run(
        cls,
        counts: RunCounts,
        config: "RunConfig",
        drift_alerts: Sequence["DriftAlert"] = (),
        exams: ExamCounts | None = None,
    ) -> Self:
        """Summarize a screening run that finished."""
        drifting_planes: dict[str, tuple[str, ...]] = {}
        for alert in drift_alerts:
            if alert.plane:
                drifting_planes[alert.scanner_id] = (*drifting_planes.get(alert.scanner_id, ()), alert.plane)
        return cls(
            state="some files failed" if counts.failed else "done",
            model_id=None if config.is_routed else config.model_id,
            classifier_id=config.classifier_id,
            model_ids_by_plane={plane: grader.model_id for plane, grader in config.graders.items()},
            drifting_scanners=tuple(dict.fromkeys(alert.scanner_id for alert in drift_alerts)),
            drifting_planes=drifting_planes,
            exams=exams,
            screened_count=counts.screened,
            frame_count=counts.frames,
            unchanged_count=counts.unchanged,
            skipped_count=counts.skipped.total(),
            failed_count=counts.failed.total(),
            standard_count=counts.verdicts["standard"],
            non_standard_count=counts.verdicts["non-standard"],
            review_count=counts.verdicts["review"],
            ungraded_count=counts.ungraded.total(),
        )

    @classmethod
    def from_error(cls, error: Exception, log_hint: str | None = None) -> Self:
        """Summarize a task that raised `error`, using only its public message.

        Args:
            error: The exception that ended the task.
            log_hint: Constant text that says where the site keeps the full message.
        """
        suffix = f" ({log_hint})" if log_hint else ""
        message = get_public_message(error)[: MAX_MESSAGE_LENGTH - len(suffix)]
        state: SiteState = "unschedulable" if isinstance(error, UnschedulableError) else "failed"
        return cls(state=state, error_message=message + suffix)

    @property
    def is_finished(self) -> bool:
        """Whether the task ran to its end, even if some files failed."""
        return self.state in ("done", "some files failed")

    @property
    def graded_count(self) -> int:
        """The number of screened files that have a verdict."""
        return self.screened_count - self.ungraded_count

    def describe_drift(self) -> list[str]:
        """Return a phrase for each scanner that has a drift alert."""
        descriptions = []
        for scanner_id in self.drifting_scanners:
            planes = self.drifting_planes.get(scanner_id)
            plane_suffix = f" in {', '.join(planes)}" if planes else ""
            descriptions.append(f"scanner {scanner_id} has drifted{plane_suffix}")
        return descriptions


class FleetSummary(FrozenModel):
    """The summaries of all sites for one task, by site name."""

    format_version: Literal[1, 2] = 2
    task: TaskName
    ended_at: Annotated[datetime, Field(alias="ended")] = Field(default_factory=lambda: datetime.now(UTC))
    sites: dict[str, SiteSummary]


def save_summary(summary: FleetSummary, directory: Location) -> None:
    """Write `summary` to `nights/TIME-TASK.json` in `directory`.

    Raises:
        StorageError: If the file cannot be written.
    """
    file_name = f"{summary.ended_at:%Y-%m-%dT%H%M%S.%f}-{summary.task}.json"
    content = summary.model_dump_json(indent=2, exclude_none=True).encode()
    with translate_io_errors(directory, "write the summary to"):
        write_bytes(directory / SUMMARY_SUBDIRECTORY / file_name, content)


def iterate_screening_summaries(directory: Location) -> Iterator[FleetSummary]:
    """Yield the summaries of screening runs, latest first. Each file is read when it is reached.

    Raises:
        StorageError: If the files cannot be read.
        DataError: If a file is corrupt, or was written by a later version.
    """
    summary_directory = directory / SUMMARY_SUBDIRECTORY
    with translate_io_errors(directory, _READ_ACTION):
        names = list_names(summary_directory)
    for name in reversed(names):
        if name.endswith("-screen.json") and not name.startswith("."):
            yield _read_summary(summary_directory / name)


def _read_summary(path: Location) -> FleetSummary:
    with translate_io_errors(path, _READ_ACTION):
        content = read_bytes(path)
    try:
        return FleetSummary.model_validate_json(content)
    except ValidationError as error:
        raise DataError(f"{path} is a damaged summary, or one from a later version of sonofleet") from error
