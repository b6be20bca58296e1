"""Command dispatch, error reporting and the shared argument types."""

import argparse
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jobs import demo
from jobs.cli import main
from jobs.common import entry_point
from jobs.common.arguments import (
    add_cluster_arguments,
    make_int_parser,
    parse_local_path,
    parse_location_argument,
    validate_fleet_options,
)
from jobs.common.entry_point import COMMAND_SUMMARIES
from jobs.common.terminal import ExitStatus, escape_text, format_count, print_table
from pipeline.core.errors import ConfigError, DataError
from pipeline.storage.site_log import NODE_LOG_VARIABLE

REPOSITORY_ROOT = Path(__file__).parents[2]
RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
HEAVY_MODULES = {"torch", "ray", "numpy", "pyarrow", "scipy", "sklearn", "pydicom", "s3fs"}


@pytest.fixture
def run_failing_command(monkeypatch, capsys, tmp_path):
    """Returns a function that makes a command raise an error, and gives the exit status and stderr."""
    monkeypatch.setenv(NODE_LOG_VARIABLE, str(tmp_path / "node.log"))
    # Logging configuration is process-wide, and would affect other tests.
    monkeypatch.setattr(entry_point, "configure_logging", lambda: None)

    def run_with_error(error):
        def raise_error(options):
            raise error

        monkeypatch.setattr(demo, "run_command", raise_error)
        return main(["demo"]), capsys.readouterr().err

    previous_handler = signal.getsignal(signal.SIGTERM)
    yield run_with_error
    signal.signal(signal.SIGTERM, previous_handler)


def test_version_is_the_package_version(capsys):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert exit_info.value.code == ExitStatus.SUCCESS
    assert capsys.readouterr().out == f"sonofleet {project['version']}\n"


def test_every_command_module_is_registered():
    module_names = {path.stem for path in (REPOSITORY_ROOT / "jobs").glob("*.py")}
    assert module_names - {"__init__", "cli"} == COMMAND_SUMMARIES.keys()


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_module_help_imports_no_heavy_library(command):
    argv = [sys.executable, "-X", "importtime", "-m", f"jobs.{command}", "--help"]
    result = subprocess.run(argv, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith(f"usage: sonofleet {command}")
    assert "argparse" in imported_modules
    assert imported_modules & HEAVY_MODULES == set()


@pytest.mark.parametrize("argv", [[], ["unknown"], ["demo", "--ada"], ["demo", "--out", ""], ["demo", "\x1b[2J"]])
def test_usage_error_is_one_escaped_line(argv, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == ExitStatus.USAGE_ERROR
    assert line.endswith("(see --help)")
    assert line.isprintable()


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (DataError("2 errors", details=["a.png", "b\n.png"]), "2 errors\n  a.png\n  b\\n.png"),
        (PermissionError(13, "Permission denied", "/results"), "/results: Permission denied"),
        (KeyboardInterrupt(), "interrupted"),
    ],
)
def test_expected_error_is_printed_without_traceback(run_failing_command, error, expected_message):
    assert run_failing_command(error) == (ExitStatus.FAILURE, f"sonofleet demo: {expected_message}\n")


def test_unexpected_error_propagates(run_failing_command):
    with pytest.raises(ZeroDivisionError):
        run_failing_command(ZeroDivisionError())


def test_argument_error_from_command_is_usage_error(run_failing_command):
    with pytest.raises(SystemExit) as exit_info:
        run_failing_command(argparse.ArgumentTypeError("conflicting flags"))
    assert exit_info.value.code == ExitStatus.USAGE_ERROR


@pytest.mark.parametrize(
    "error", [DataError("patient.dcm is invalid"), KeyError("patient.dcm"), OSError(5, "I/O error", "patient.dcm")]
)
def test_ray_job_writes_private_error_to_node_log_only(run_failing_command, monkeypatch, tmp_path, error):
    monkeypatch.setenv(RAY_JOB_VARIABLE, "{}")
    exit_status, stderr = run_failing_command(error)
    assert exit_status == ExitStatus.FAILURE
    assert "patient" not in stderr
    assert "patient.dcm" in (tmp_path / "node.log").read_text()


def test_ray_job_prints_public_error(run_failing_command, monkeypatch):
    monkeypatch.setenv(RAY_JOB_VARIABLE, "{}")
    assert run_failing_command(ConfigError("unknown model")) == (ExitStatus.FAILURE, "sonofleet demo: unknown model\n")


@pytest.mark.parametrize(("is_job", "expected_address"), [(False, None), (True, "127.0.0.1:6379")])
def test_ray_address_variable_applies_only_in_ray_job(monkeypatch, is_job, expected_address):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    if is_job:
        monkeypatch.setenv(RAY_JOB_VARIABLE, "{}")
    parser = argparse.ArgumentParser()
    add_cluster_arguments(parser)
    assert parser.parse_args([]).address == expected_address


def test_int_parser_accepts_both_bounds():
    assert [make_int_parser(1, 64)(text) for text in ("1", "64")] == [1, 64]


@pytest.mark.parametrize("text", ["0", "65", "-1", "1.5", "", "²"])
def test_int_parser_rejects_other_values(text):
    with pytest.raises(argparse.ArgumentTypeError, match="from 1 to 64"):
        make_int_parser(1, 64)(text)


def test_path_parsers_expand_home_and_reject_unsupported_urls():
    assert parse_location_argument("~/input") == Path.home() / "input"
    with pytest.raises(argparse.ArgumentTypeError):
        parse_local_path("s3://bucket/input")
    with pytest.raises(argparse.ArgumentTypeError):
        parse_location_argument("unsupported://input")


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"fleet": "fleet.yaml", "input": "a", "views": "paper"}, "the fleet file sets INPUT, --views"),
        ({"views": "paper"}, "required: INPUT"),
        ({"input": "a", "json": True}, "--json requires --fleet"),
    ],
)
def test_invalid_fleet_option_combinations(values, expected_message):
    defaults = {"fleet": None, "json": False, "input": None, "views": None}
    with pytest.raises(argparse.ArgumentTypeError, match=expected_message):
        validate_fleet_options(argparse.Namespace(**defaults | values), {"input": "INPUT"}, {"views": "--views"})


def test_text_formatting():
    assert [format_count(1, "box"), format_count(1200, "box"), format_count(0, "file")] == [
        "1 box",
        "1,200 boxes",
        "0 files",
    ]
    assert escape_text("T³A\x1b[0m") == "T³A\\x1b[0m"


def test_table_aligns_labels_left_and_values_right(capsys):
    print_table([["class", "AP"], ["LV", "100.0"]])
    assert capsys.readouterr().out == "class      AP\nLV      100.0\n"


def test_argument_before_the_command_is_a_usage_error(capsys):
    with pytest.raises(SystemExit) as caught:
        entry_point.dispatch_command(["--", "report"])
    assert caught.value.code == 2
    assert capsys.readouterr().err.startswith("sonofleet: ")
