"""What a run on one machine exposes to the network and to other users, and how it stops."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, write_dataset
from tests.support.isolation import create_public_directory, run_isolated, start_command
from tests.support.results import read_rows

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture
def public_directory():
    with create_public_directory() as directory:
        yield directory


# The run that the tests of jobs/test_screen.py share checks the same for `screen`.
@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "--start", "phantom", "--recipe", "quick", "--steps", 6, "--workers", 2),
        ("adapt", "--model", "phantom", "--steps", 2),
    ],
    ids=lambda arguments: arguments[0],
)
def test_run_listens_on_loopback_only_and_opens_no_file_to_others(arguments, tmp_path):
    command_name, *flags = arguments
    write_dataset(tmp_path, SOURCE_SCANNER, 24 if command_name == "adapt" else 4, seed=3)
    input_directory = tmp_path if command_name == "train" else tmp_path / "images"
    output_directory = tmp_path / "out"
    run_isolated(command_name, input_directory, *flags, "--out", output_directory, output_directory=output_directory)


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["process", "process-group"])
def test_sigterm_stops_a_run_like_ctrl_c(send_signal, synthetic_dataset, public_directory, tmp_path):
    for copy_index in range(40):
        shutil.copytree(synthetic_dataset / "images", tmp_path / "in" / str(copy_index))
    arguments = ("screen", tmp_path / "in", "--model", "phantom", "--out", tmp_path / "out")
    process = start_command(public_directory, *arguments, stderr=subprocess.STDOUT)
    while not any(tmp_path.glob("out/images/part*")):
        assert process.poll() is None
        time.sleep(0.1)
    send_signal(process.pid, signal.SIGTERM)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 1, output
    assert output.splitlines()[-1] == "sonofleet screen: interrupted"
    assert "SIGTERM" not in output
    assert list(public_directory.glob("sf*")) == []
    assert read_rows(tmp_path / "out", "images")
