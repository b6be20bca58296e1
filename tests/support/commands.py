"""Run `sonofleet` commands in a subprocess, or in this process."""

import io
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

from jobs.common import entry_point


def build_command(command_name, *arguments):
    return [sys.executable, "-m", f"jobs.{command_name}", *map(str, arguments)]


def run_sonofleet(*arguments, expected_status=0, **subprocess_options):
    """Run a command, and assert that it exits with `expected_status` and prints no traceback."""
    result = subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=600, **subprocess_options
    )
    return check_result(result, expected_status)


def call_sonofleet(*arguments, expected_status=0, cwd=os.curdir):
    """Like `run_sonofleet`, but in this process, which saves seconds of imports. Not for a command that starts Ray."""
    argv = list(map(str, arguments))
    # These settings are process-wide, and would affect later tests.
    setup_stubs = dict.fromkeys(("configure_logging", "restrict_umask", "signal"), mock.DEFAULT)
    with (
        mock.patch.multiple(entry_point, **setup_stubs),
        chdir(cwd),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            status = entry_point.dispatch_command(argv)
        except SystemExit as exit_request:
            status = exit_request.code
    result = subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
    return check_result(result, expected_status)


def check_result(result, expected_status):
    assert result.returncode == expected_status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result
