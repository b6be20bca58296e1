"""Paths and optional programs of the machine that runs the tests."""

import os
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
REAL_DATA = Path(os.environ.get("SONOFLEET_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))


def skip_unless(is_available, requirement):
    """Skip the test without `requirement`. CI installs everything, so there the test fails instead."""
    if is_available:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {requirement}")
    pytest.skip(f"needs {requirement}")
