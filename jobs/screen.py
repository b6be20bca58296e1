"""`sonofleet screen`: recognize and grade the planes of ultrasound files, and audit their exams.

The functions import the pipeline and Ray as they need them, so that `--help` and usage errors stay fast.
"""

import argparse
import shlex
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, get_args

from jobs.common.arguments import (
    add_cluster_arguments,
    add_fleet_arguments,
    make_int_parser,
    parse_location_argument,
    validate_fleet_options,
)
from jobs.common.entry_point import run_as_module
from jobs.common.models import add_plane_argument
from jobs.common.screening_output import format_notable_files, print_exams, print_file_counts, print_run_header
from jobs.common.terminal import ExitStatus, create_progress_bar, escape_text, is_ray_job
from pipeline.core.settings import FrameSelection, FusionName, Precision, ScreenSettings, ViewSetName

if TYPE_CHECKING:
    from pipeline.results.run import ScreeningRun
    from pipeline.screening.model_set import ModelSet

# The options, besides the settings, that a fleet file sets for each site.
_SITE_OPTIONS = ("exam_protocol", "exam_type", "models", "model", "plane", "protocol", "actors")
# The type and help text of each field of ScreenSettings.
_SETTING_FLAGS = {
    "views": (ViewSetName, "the test-time augmentation policy"),
    "fusion": (FusionName, "how the views' boxes are merged"),
    "precision": (Precision, "auto uses bfloat16 or int8, by hardware"),
    "frames": (FrameSelection, "which frames of a clip to screen"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "input", type=parse_location_argument, nargs="?", metavar="INPUT", help="a directory of files, or one file"
    )
    parser.add_argument("--out", type=parse_location_argument, metavar="DIR", help="directory for the Parquet results")
    parser.add_argument(
        "--exam-protocol",
        type=parse_location_argument,
        metavar="FILE",
        help="each plane's model, and each exam type's required planes (default: the bundled protocol)",
    )
    parser.add_argument(
        "--exam-type",
        metavar="NAME",
        help="audit the input's exams as this type (default: by their DICOM descriptions)",
    )
    parser.add_argument(
        "--models",
        type=parse_location_argument,
        metavar="STORE",
        help="a model store, whose current model for a plane replaces the protocol's",
    )
    parser.add_argument(
        "--model",
        metavar="M",
        help="grade every frame with this one model, and audit no exams: a model directory, a model store, or a name"
        " from `sonofleet models list`",
    )
    add_plane_argument(parser, "with --model, the plane that it grades, or which model of a store to use")
    for name, default in asdict(ScreenSettings()).items():
        literal_type, help_text = _SETTING_FLAGS[name]
        parser.add_argument(f"--{name}", choices=get_args(literal_type), help=f"{help_text} (default: {default})")
    parser.add_argument(
        "--protocol", metavar="P", help="with --model, a YAML file or a bundled name (default: the one that fits)"
    )
    parser.add_argument(
        "--actors",
        type=make_int_parser(1, 256),
        metavar="N",
        help="number of detector actors (default: one per GPU, or per core)",
    )
    add_fleet_arguments(parser, "screen every site of this file, each into its own results directory")
    add_cluster_arguments(parser)


def run_command(options: argparse.Namespace) -> ExitStatus:
    """Screen one input, or with `--fleet` every site."""
    required = {"input": "INPUT", "out": "--out"}
    optional = {name: _format_flag(name) for name in (*_SETTING_FLAGS, *_SITE_OPTIONS)}
    validate_fleet_options(options, required, optional)
    if options.model is not None:
        for name in ("exam_protocol", "exam_type"):
            if getattr(options, name) is not None:
                raise argparse.ArgumentTypeError(f"{_format_flag(name)} audits exams, which --model turns off")
    return _screen_fleet(options) if options.fleet else _screen_input(options)


def _format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


def get_screen_settings(options: argparse.Namespace) -> ScreenSettings:
    """Return the settings that the flags select, with defaults for the others."""
    flag_values = {name: getattr(options, name) for name in _SETTING_FLAGS}
    return ScreenSettings(**{name: value for name, value in flag_values.items() if value})


def _screen_input(options: argparse.Namespace) -> ExitStatus:
    from pipeline.models.registry import open_store
    from pipeline.results.run import open_run
    from pipeline.results.schema import RunConfig
    from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol
    from pipeline.screening.model_selection import select_models

    start_time = time.monotonic()
    audit = AuditSettings(load_exam_protocol(options.exam_protocol), options.exam_type)
    store = open_store(options.models) if options.models else None
    models = select_models(
        model=options.model, plane=options.plane, protocol=options.protocol, exam_protocol=audit.protocol, store=store
    )
    config = RunConfig.from_models(models, get_screen_settings(options))
    with open_run(options.input, options.out, config, audit) as run:
        for name in run.store.damaged_files:
            print(f"{name} of the results was missing or damaged; the scans that remain are screened again")
        if run.readable_files:
            file_lines = _screen_on_ray(run, models, options)
        else:
            # Ray takes seconds to start, and there is nothing to decode.
            file_lines = format_notable_files(run, run.record_listing_errors())

    # The head node stores a job's output, so it must name no file and no exam.
    is_private = not (options.address or is_ray_job())
    print_file_counts(run.counts, time.monotonic() - start_time)
    if is_private:
        for line in file_lines:
            print(escape_text(f"  {line}"))
    if models.is_routed:
        print_exams(run, list_exams=is_private)
    if is_private:
        quoted_output = shlex.quote(str(options.out))
        print(escape_text(f"Results are in {quoted_output}. To see them: sonofleet report {quoted_output}"))
    else:
        print("Results are in the --out directory. To see them: sonofleet report DIR")
    return ExitStatus.PARTIAL_FAILURE if run.counts.failed else ExitStatus.SUCCESS


def _screen_on_ray(run: "ScreeningRun", models: "ModelSet", options: argparse.Namespace) -> list[str]:
    """Screen the pending files with a progress bar, and return the lines of `format_notable_files`."""
    from actors.runtime.cluster import connect_to_ray

    with connect_to_ray(options.address):
        from actors.screening.metrics import SiteMetrics
        from actors.screening.runner import screen_with_pool, start_pool_for_run
        from pipeline.fleet.config import ResourceLimits

        site_name = options.site or "local"
        metrics = SiteMetrics(site_name) if options.address else None
        limits = ResourceLimits(actors=options.actors)
        with start_pool_for_run(run, models, limits, options.site, site_name) as pool:
            print_run_header(run.config, pool.detector_count, uses_gpus=pool.uses_gpus)
            with create_progress_bar(len(run.pending_files), "file") as progress_bar:
                return format_notable_files(run, screen_with_pool(run, pool, metrics), progress_bar.update)


def _screen_fleet(options: argparse.Namespace) -> ExitStatus:
    from actors.fleet.task import SiteTask
    from jobs.common.fleet import format_screening_summary, get_exit_status, load_fleet, run_fleet_task
    from pipeline.fleet.report import write_fleet_report
    from pipeline.fleet.summary import save_summary
    from pipeline.storage.paths import parse_location

    fleet = load_fleet(options)
    summary = run_fleet_task(fleet, SiteTask("screen"), options, format_screening_summary)
    report_lines = []
    if any(site.write_report for site in fleet.sites.values()):
        report_lines.append("Each site's report: report/index.html beside its results")
    if fleet.summary_address:
        summary_directory = parse_location(fleet.summary_address)
        save_summary(summary, summary_directory)
        report_lines.append(f"Fleet report: {write_fleet_report(summary_directory)}")
    if not options.json:
        for line in report_lines:
            print(escape_text(line))
    return get_exit_status(summary)


if __name__ == "__main__":
    run_as_module("screen")
