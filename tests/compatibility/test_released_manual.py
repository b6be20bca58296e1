"""The command lines and examples in the manual of 0.1.0."""

import argparse
import importlib
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from pipeline.fleet.config import load_fleet_config
from pipeline.models.registry import open_model
from pipeline.screening.protocol import resolve_protocol
from tests.support.commands import run_sonofleet

MANUAL_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1" / "manual"
COMMAND_LINES = (MANUAL_DIRECTORY / "commands.txt").read_text().splitlines()
PRODUCT_COMMAND_LINES = [line for line in COMMAND_LINES if line.startswith("sonofleet ")]
BENCHMARK_COMMAND_LINES = [line for line in COMMAND_LINES if line.startswith("python -m ")]
COMMAND_NAMES = sorted({line.split()[1] for line in PRODUCT_COMMAND_LINES})
PYTHON_EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (MANUAL_DIRECTORY / "examples.md").read_text())


class ArgumentsParsedError(Exception):
    """Stops a benchmark once its arguments are accepted."""


def test_manual_fixture_covers_every_command_and_example():
    assert len(COMMAND_NAMES) == 9
    assert len(PYTHON_EXAMPLES) == 4


@pytest.mark.parametrize("command_line", PRODUCT_COMMAND_LINES)
def test_command_line_parses(command_line):
    _, command_name, *arguments = shlex.split(command_line)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    importlib.import_module(f"jobs.{command_name}").add_arguments(parser)

    parser.parse_args(arguments)


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_command_runs_as_module(command_name):
    assert f"usage: sonofleet {command_name}" in run_sonofleet(command_name, "--help").stdout


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("command_line", BENCHMARK_COMMAND_LINES)
def test_benchmark_command_line_parses(command_line, monkeypatch):
    _, _, module_name, *arguments = shlex.split(command_line)
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args, **kwargs):
        parse_args(parser, *args, **kwargs)
        raise ArgumentsParsedError

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [module_name, *arguments])
    with pytest.raises(ArgumentsParsedError):
        runpy.run_module(module_name, run_name="__main__")


@pytest.mark.parametrize("source_code", PYTHON_EXAMPLES, ids=["fuse_boxes", "with_t3a", "load", "pyarrow"])
def test_python_example_runs(source_code, v1_directory, tmp_path, monkeypatch):
    shutil.copytree(v1_directory / "results", tmp_path / "results")
    with Image.open(v1_directory / "scans" / "still.jpg") as image:
        image.save(tmp_path / "scan.png")
    monkeypatch.chdir(tmp_path)

    exec(source_code, {})


def test_api_exports_documented_names():
    api = importlib.import_module("pipeline.api")

    assert api.Boxes._fields == ("xyxy", "scores", "labels")
    views = [([[10, 10, 50, 40]], [0.9], ["LV"])] * 2
    for settings in (api.PUBLISHED, *(api.T3ASettings(score=score) for score in ("vote", "best", "mean"))):
        assert api.fuse_boxes(views, settings=settings).labels.tolist() == ["LV"]
    api.with_t3a(lambda image: views[0], short_side=64, settings=api.PUBLISHED)


def test_protocol_example_loads():
    protocol = resolve_protocol(str(MANUAL_DIRECTORY / "protocol.yaml"), open_model("first-trimester").manifest)

    assert list(protocol.structures) == ["NT", "nasal bone"]


def test_fleet_example_loads():
    fleet = load_fleet_config(MANUAL_DIRECTORY / "fleet.example.yaml", None, single_machine=False)

    assert list(fleet.sites) == ["north", "south"]
