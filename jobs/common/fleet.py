"""The `--fleet` mode that `screen`, `adapt` and `doctor` share.

This module loads pydantic and NumPy, so a command imports it only after parsing its arguments.
"""

import argparse
import time
from collections.abc import Callable

from actors.fleet.coordinator import run_fleet
from actors.fleet.task import SiteResult, SiteTask
from jobs.common.terminal import ExitStatus, escape_text, format_count
from pipeline.fleet.config import FleetConfig, load_fleet_config
from pipeline.fleet.exam_counts import StatusCounts
from pipeline.fleet.summary import FleetSummary, PlaneAdaptation, SiteSummary

type SummaryFormatter = Callable[[SiteSummary], str]

_ACCEPTED_TEXT = "the gate accepted the candidate"


def load_fleet(options: argparse.Namespace) -> FleetConfig:
    """Load the file named by `--fleet`, reduced to `--site` if that is set."""
    return load_fleet_config(options.fleet, options.site, single_machine=not options.address)


def run_fleet_task(
    fleet: FleetConfig, task: SiteTask, options: argparse.Namespace, format_summary: SummaryFormatter
) -> FleetSummary:
    """Run `task` at every site. Print one line as each site ends or, with `--json`, the whole summary at the end.

    Args:
        fleet: The sites.
        task: The command to run.
        options: Supplies `address` and `json`.
        format_summary: Describes a site that finished the task.

    Returns:
        The summaries, in the order of the sites in `fleet`.
    """
    start_time = time.monotonic()
    site_summaries = {}
    for result in run_fleet(fleet, task, options.address):
        site_summaries[result.site_name] = result.summary
        if not options.json:
            elapsed_s = time.monotonic() - start_time
            line = f"{result.site_name}, after {elapsed_s:.0f} s: {_format_result(result, format_summary)}"
            print(escape_text(line), flush=True)
    summary = FleetSummary(task=task.name, sites={name: site_summaries[name] for name in fleet.sites})
    if options.json:
        print(summary.model_dump_json(exclude_none=True), flush=True)
    return summary


def get_exit_status(summary: FleetSummary) -> ExitStatus:
    """Return `FAILURE` if no site finished, and `PARTIAL_FAILURE` if any site or file failed."""
    if not any(site.is_finished for site in summary.sites.values()):
        return ExitStatus.FAILURE
    if all(site.state == "done" for site in summary.sites.values()):
        return ExitStatus.SUCCESS
    return ExitStatus.PARTIAL_FAILURE


def format_screening_summary(summary: SiteSummary) -> str:
    """Describe a site that finished `screen`."""
    scan_counts = (
        f"screened {format_count(summary.screened_count, 'scan')}: {summary.standard_count:,} standard,"
        f" {summary.non_standard_count:,} non-standard, {summary.review_count:,} to review"
    )
    if summary.ungraded_count:
        scan_counts += f", {summary.ungraded_count:,} not graded"
    other_file_counts = (
        f"{summary.unchanged_count:,} already done, {summary.skipped_count:,} skipped, {summary.failed_count:,} failed"
    )
    exam_counts = [_format_updated_exams(summary.exams.updated)] if summary.exams else []
    return "; ".join([*exam_counts, scan_counts, other_file_counts, *summary.describe_drift()])


def format_adaptation_summary(summary: SiteSummary) -> str:
    """Describe a site that finished `adapt`."""
    totals = f"adapted on {format_count(summary.screened_count, 'image')}, {summary.failed_count:,} failed"
    if not summary.adaptations:
        decision = _ACCEPTED_TEXT if summary.candidate_accepted else summary.error_message
        return f"{totals}; {decision}; model {summary.model_id} is current"
    plane_descriptions = [
        _format_plane_adaptation(plane, adaptation, summary.model_ids_by_plane[plane])
        for plane, adaptation in summary.adaptations.items()
    ]
    if summary.classifier_adaptation and summary.classifier_id:
        classifier_text = _format_plane_adaptation("classifier", summary.classifier_adaptation, summary.classifier_id)
        plane_descriptions.insert(0, classifier_text)
    return "; ".join([totals, *plane_descriptions])


def _format_updated_exams(counts: StatusCounts) -> str:
    if not counts.total:
        return "no new or changed exams"
    return (
        f"{format_count(counts.total, 'new or changed exam')}: {counts.complete:,} complete,"
        f" {counts.incomplete:,} incomplete, {counts.review:,} to review, {counts.not_audited:,} not audited"
    )


def _format_plane_adaptation(plane: str, adaptation: PlaneAdaptation, model_id: str) -> str:
    decision = _ACCEPTED_TEXT if adaptation.candidate_accepted else adaptation.message
    image_suffix = f" on {format_count(adaptation.image_count, 'image')}" if adaptation.image_count else ""
    return f"{plane}{image_suffix}: {decision} (model {model_id} is current)"


def _format_result(result: SiteResult, format_summary: SummaryFormatter) -> str:
    summary = result.summary
    if summary.is_finished:
        return format_summary(summary)
    return f"{summary.state}: {result.private_error_message or summary.error_message}"
