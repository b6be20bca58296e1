"""What `sonofleet screen` prints about one input."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from jobs.common.terminal import escape_text, format_count
from pipeline.core.planes import STANDARD_PLANES

# These modules load pyarrow, which would slow down --help.
if TYPE_CHECKING:
    from pipeline.core.records import FileResult, FrameResult, RunCounts
    from pipeline.results.exams.schema import ExamRow
    from pipeline.results.run import ScreeningRun
    from pipeline.results.schema import RunConfig

_MAX_LISTED_FILES = 10
_MAX_LISTED_EXAMS = 20
_PLANE_STATE_TEXTS = {"absent": "not found", "poor": "non-standard", "review": "to review"}


def print_run_header(config: "RunConfig", detector_count: int, *, uses_gpus: bool) -> None:
    """Print the models, the settings and the hardware."""
    models = f"Model {config.model_id}"
    if config.is_routed:
        graders = [f"{plane} graded by {grader.model_id}" for plane, grader in config.graders.items()]
        models = ", ".join([f"Plane classifier {config.model_id}", *graders])
    detectors = format_count(detector_count, "GPU detector" if uses_gpus else "CPU detector")
    print(f"{models}, views {config.settings.views}, fusion {config.settings.fusion}, on {detectors}", flush=True)


def format_notable_files(
    run: "ScreeningRun", results: Iterable["FileResult"], on_result: Callable[[], object] | None = None
) -> list[str]:
    """Consume `results`, and return a line for each of the first clips and the first failed files."""
    clip_lines: list[str] = []
    failure_lines: list[str] = []
    persistent_failure_lines: list[str] = []
    for result in results:
        if on_result:
            on_result()
        if result.source in run.persistently_failing_sources:
            persistent_failure_lines.append(f"still failing: {result.source}: {result.reason}")
        elif result.status == "failed" and len(failure_lines) < _MAX_LISTED_FILES:
            failure_lines.append(f"failed: {result.source}: {result.reason}")
        elif result.best_frame and result.frame_count > 1 and len(clip_lines) < _MAX_LISTED_FILES:
            frames = result.best_frames_by_plane.values() if run.config.is_routed else [result.best_frame]
            descriptions = [_describe_frame(frame, with_plane=run.config.is_routed) for frame in frames]
            clip_lines.append(f"best of {result.source}: {'; '.join(descriptions)}")
    return clip_lines + failure_lines + persistent_failure_lines[:_MAX_LISTED_FILES]


def _describe_frame(result: "FrameResult", *, with_plane: bool) -> str:
    verdict = result.assessment.verdict if result.assessment else "not graded"
    plane_prefix = f"{result.plane}, " if with_plane else ""
    return f"frame {result.frame.index}, {plane_prefix}{verdict}"


def print_file_counts(counts: "RunCounts", duration_s: float) -> None:
    """Print how many files had each outcome."""
    frames_suffix = f" ({format_count(counts.frames, 'frame')})" if counts.frames > counts.screened else ""
    ungraded_suffix = f", {counts.ungraded.total():,} not graded" if counts.ungraded else ""
    print(
        f"Screened {format_count(counts.screened, 'scan')}{frames_suffix} in {duration_s:.1f} s:"
        f" {counts.verdicts['standard']:,} standard, {counts.verdicts['non-standard']:,} non-standard,"
        f" {counts.verdicts['review']:,} to review{ungraded_suffix};"
        f" {counts.unchanged:,} already done, {counts.skipped.total():,} skipped, {counts.failed.total():,} failed."
    )
    recognized_counts = Counter({plane: counts.ungraded[plane] for plane in STANDARD_PLANES if counts.ungraded[plane]})
    if recognized_counts:
        print(f"  {recognized_counts.total():,} recognized, but not graded: {_format_counter(recognized_counts)}")
    if other_count := counts.ungraded.total() - recognized_counts.total():
        print(f"  {other_count:,} without a standard plane")
    counts_by_status = {
        "skipped": counts.skipped,
        "failed": counts.failed,
        "still failing, and no longer counted": counts.persistently_failed,
    }
    for status, counts_by_reason in counts_by_status.items():
        for reason, count in counts_by_reason.most_common():
            print(f"  {count:,} {status}: {reason}")


def _format_counter(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def print_exams(run: "ScreeningRun", *, list_exams: bool) -> None:
    """Print the statuses of the exams that a finished run added or changed.

    Args:
        run: A routed run.
        list_exams: Whether to name the first exams that are not complete, with what each lacks.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    from pipeline.results.exams import count_exams_by_status

    if not len(run.exams):
        print("No exams: no file has a DICOM StudyInstanceUID, so the results are by frame.")
        return
    is_updated = pc.field("study").isin(pa.array(run.updated_studies, pa.string()))
    exams = run.exams.filter(is_updated)
    if not len(exams):
        print(f"No new or changed exams, of {len(run.exams):,}.")
        return

    counts = count_exams_by_status(exams)
    print(
        f"{format_count(len(exams), 'new or changed exam')}: {counts['complete']:,} complete,"
        f" {counts['incomplete']:,} incomplete, {counts['review']:,} to review, {counts['not-audited']:,} not audited."
    )
    if list_exams:
        flagged_exams = exams.filter(pc.field("status").isin(["incomplete", "review"])).sort_by("status")
        for exam in flagged_exams.slice(0, _MAX_LISTED_EXAMS).to_pylist():
            print(escape_text(f"  {_describe_exam(exam)}"))
        if len(flagged_exams) > _MAX_LISTED_EXAMS:
            print(f"  and {len(flagged_exams) - _MAX_LISTED_EXAMS:,} more, which the report lists")
    if counts["not-audited"]:
        print("  An exam is audited if its DICOM descriptions name its type; otherwise use --exam-type.")


def _describe_exam(exam: "ExamRow") -> str:
    states = {entry["plane"]: entry["state"] for entry in exam["planes"]}
    missing_planes = [f"{plane} {_PLANE_STATE_TEXTS[states[plane]]}" for plane in exam["missing_planes"]]
    return f"{exam['status']}: {exam['accession'] or exam['study']} ({exam['exam_type']}): {', '.join(missing_planes)}"
