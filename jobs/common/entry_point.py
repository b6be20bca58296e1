"""Command dispatch and error reporting, for both `sonofleet NAME` and `python -m jobs.NAME`.

A command is a module `jobs.NAME` with `add_arguments(parser)` and `run_command(options) -> ExitStatus`. Only the
selected command is imported, and it defers heavy imports to `run_command`, so `--help` and usage errors are fast.
"""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from jobs.common.terminal import ExitStatus, escape_text, is_ray_job
from pipeline.core.errors import SonofleetError, get_public_message
from pipeline.storage.permissions import restrict_umask
from pipeline.storage.site_log import configure_logging, save_error_at_site

COMMAND_SUMMARIES = {
    "demo": "screen and evaluate three synthetic sites",
    "screen": "detect anatomy in ultrasound files and assess their planes",
    "report": "write the HTML report for a results directory",
    "export": "write results as CSV, COCO or DICOM structured reports",
    "evaluate": "evaluate results against labels",
    "train": "train a model on labelled images",
    "adapt": "adapt a model to a site from its unlabelled images",
    "models": "list, show, import, promote and roll back models",
    "doctor": "check that this machine or a fleet is ready to run",
}


class _ArgumentParser(argparse.ArgumentParser):
    """Reports a usage error on one line, with control characters escaped."""

    def error(self, message: str) -> NoReturn:
        self.exit(ExitStatus.USAGE_ERROR, f"{self.prog}: {escape_text(message)} (see --help)\n")


class _VersionAction(argparse.Action):
    """Like `action="version"`, but reads the package metadata only when the flag is used."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        from importlib import metadata  # Deferred to keep start-up fast.

        try:
            version = metadata.version("sonofleet")
        except metadata.PackageNotFoundError:
            version = "(not installed; running from a source tree)"
        print(parser.prog, version)
        parser.exit()


def dispatch_command(argv: Sequence[str]) -> int:
    """Parse `argv` (without the program name), run the selected command and return its exit status.

    Expected errors are printed without a traceback. Other exceptions propagate, except in a Ray job, where their
    traceback goes to the site's log.

    Raises:
        SystemExit: On a usage error, `--help` or `--version`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A scheduler's locale may be unable to encode a file name or "T³A".
        sys.stdout.reconfigure(errors="backslashreplace")
    parser, command_parsers = _build_parsers(selected_command=argv[0] if argv else None)
    options = parser.parse_args(argv)
    if options.command != argv[0]:
        parser.error(f"the command must be the first argument, got {argv[0]}")

    restrict_umask()
    configure_logging()
    # Handle SIGTERM like Ctrl-C, so that completed results are saved and Ray is shut down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return importlib.import_module(f"jobs.{options.command}").run_command(options)
    except argparse.ArgumentTypeError as error:
        command_parsers[options.command].error(str(error))
    except KeyboardInterrupt:
        message_lines = ["interrupted"]
    except Exception as error:
        is_expected = isinstance(error, SonofleetError | OSError)
        if not is_expected and not is_ray_job():
            raise
        message_lines = _format_error(error)

    message = "\n  ".join(map(escape_text, message_lines))
    print(f"sonofleet {options.command}: {message}", file=sys.stderr)
    return ExitStatus.FAILURE


def run_as_module(command_name: str) -> NoReturn:
    """Run `python -m jobs.NAME ARGS` as `sonofleet NAME ARGS`, and exit."""
    sys.exit(dispatch_command([command_name, *sys.argv[1:]]))


def _build_parsers(selected_command: str | None) -> tuple[_ArgumentParser, dict[str, _ArgumentParser]]:
    """Return the top-level parser and each command's subparser. Only `selected_command` gets its arguments."""
    parser = _ArgumentParser(
        prog="sonofleet", description="Screen fetal ultrasound where it is stored.", allow_abbrev=False
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMAND_SUMMARIES.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command_parser = subparsers.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name == selected_command:
            importlib.import_module(f"jobs.{name}").add_arguments(command_parser)
    return parser, subparsers.choices


def _format_error(error: Exception) -> list[str]:
    """Return the lines to print. In a Ray job, text that may name a file goes to the site's log instead."""
    is_public = isinstance(error, SonofleetError) and error.is_public
    if is_ray_job() and not is_public:
        log_hint = save_error_at_site(error)
        return [f"{get_public_message(error)} ({log_hint})"]
    if isinstance(error, SonofleetError):
        return [error.message, *error.details]
    if isinstance(error, OSError) and error.filename:
        return [f"{error.filename}: {error.strerror}"]
    return [str(error)]
