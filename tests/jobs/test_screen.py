"""`sonofleet screen`, and `sonofleet evaluate` on its results, run as a user runs them."""

import json
import os
import shutil
import socket

import pytest

from tests.support.commands import call_sonofleet, run_sonofleet
from tests.support.environment import REAL_DATA
from tests.support.isolation import run_isolated
from tests.support.ray_cluster import start_cluster
from tests.support.results import assert_same_detections, read_rows


@pytest.fixture(scope="module")
def screen_process(synthetic_dataset, tmp_path_factory):
    """A finished run on seven readable images, one truncated image and one text file."""
    working_directory = tmp_path_factory.mktemp("screen")
    input_directory = shutil.copytree(synthetic_dataset / "images", working_directory / "scans")
    truncated_path = input_directory / "scan-0000.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:2000])
    (input_directory / "notes.txt").write_text("x")
    arguments = ("screen", "scans", "--model", "phantom", "--out", "out")
    process = run_isolated(
        *arguments, output_directory=working_directory / "out", expected_status=3, cwd=working_directory
    )
    return process, working_directory


@pytest.fixture(scope="module")
def results_directory(screen_process):
    _, working_directory = screen_process
    return working_directory / "out"


@pytest.mark.ray
@pytest.mark.slow
class TestFinishedRun:
    def test_corrupt_file_does_not_fail_other_files(self, screen_process, results_directory):
        process, _ = screen_process
        statuses = {row["source"]: (row["status"], row["reason"]) for row in read_rows(results_directory, "images")}

        assert statuses.pop("scan-0000.png") == ("failed", "the image is truncated or damaged")
        assert statuses.pop("notes.txt")[0] == "skipped"
        assert list(statuses.values()) == [("ok", None)] * 7
        assert "failed: scan-0000.png" in process.stdout

    def test_stderr_has_progress_bar_and_no_log_records(self, screen_process):
        process, _ = screen_process
        lines = [line for line in process.stderr.splitlines() if line]

        assert "9/9" in lines[-1]
        assert all("%|" in line for line in lines)

    def test_evaluate_scores_screened_images_and_lists_unscreened(self, results_directory, synthetic_dataset):
        arguments = ("evaluate", results_directory, "--labels", synthetic_dataset / "boxes.json")

        metrics = json.loads(run_sonofleet(*arguments, "--json", expected_status=3).stdout)

        assert metrics["images"] == 7
        assert metrics["unscreened"] == ["scan-0000.png"]
        assert len(metrics["structures"]) == 9
        assert metrics["overall"]["ap50"]["value"] > 95
        assert f"{metrics['overall']['ap']['value']:.1f} (" in call_sonofleet(*arguments, expected_status=3).stdout

    def test_evaluate_scores_plane_labels(self, results_directory, tmp_path):
        best_rows = [row for row in read_rows(results_directory, "images") if row["best"]]
        best_rows.sort(key=lambda row: (row["quality"], row["source"]))
        lines = ["file_name;standard"]
        lines += [f"{row['source']};no" for row in best_rows[:2]]
        lines += [f"{row['source']};yes" for row in best_rows[2:]]
        (tmp_path / "planes.csv").write_text("\n".join(lines))
        arguments = ("evaluate", results_directory, "--labels", tmp_path / "planes.csv")

        metrics = json.loads(call_sonofleet(*arguments, "--json").stdout)["planes"]

        assert [metrics[name]["value"] for name in ("auc", "sensitivity", "specificity")] == [1, 1, 0]
        assert "1.000 (1.000 to 1.000)" in call_sonofleet(*arguments).stdout

    @pytest.mark.parametrize(
        ("original", "replacement", "expected_message"),
        [
            ('"width": 560', '"width": 280', "labeled as 280x420"),
            ('"name": "', '"name": "x', "its classes are xLA"),
            ("scan-", "x", "none of the 8"),
        ],
    )
    def test_evaluate_rejects_mismatched_labels(
        self, original, replacement, expected_message, results_directory, synthetic_dataset, tmp_path
    ):
        labels_path = tmp_path / "boxes.json"
        labels_path.write_text((synthetic_dataset / "boxes.json").read_text().replace(original, replacement))

        process = call_sonofleet("evaluate", results_directory, "--labels", labels_path, expected_status=1)

        assert expected_message in process.stderr

    def test_existing_cluster_gives_same_boxes_and_logs_no_file_name(self, results_directory, tmp_path):
        arguments = (results_directory.parent / "scans", "--model", "phantom", "--out", tmp_path)

        with start_cluster({"num_cpus": 0}, {"num_cpus": 1}) as cluster:
            process = run_sonofleet("screen", *arguments, "--address", cluster.address, expected_status=3)
            output = cluster.read_logs() + process.stdout + process.stderr

        assert "DetectorActor" in output
        assert "scan-000" not in output
        assert_same_detections(tmp_path, results_directory)


@pytest.mark.parametrize(
    ("command_line", "expected_status", "expected_message"),
    [
        ("nowhere --model phantom --out out", 1, "cannot read the input nowhere"),
        ("scans --model fantom --out out", 1, "did you mean phantom"),
        ("scans --model scans --out out", 1, "not a model directory"),
        ("scans --model phantom --out scans", 1, "--out is the input directory"),
        ("scans --model phantom --out scans/scan-0000.png", 1, "Not a directory"),
        ("scans --model phantom --out out --views all", 2, "--views"),
        ("scans --model phantom", 2, "required: --out"),
        ("scans --fleet fleet.yaml", 2, "the fleet file sets INPUT"),
        ("--fleet fleet.yaml", 1, "cannot read fleet.yaml"),
        ("scans --model phantom --out out --protocol first-trimester", 1, "needs thalami"),
        ("scans --model phantom --out out --actors 0", 2, "--actors"),
        ("scans --model phantom --out out --address nonsense", 1, "HOST:PORT"),
        ("scans --model phantom --out out --address 127.0.0.1:{port}", 1, "no Ray cluster responds"),
    ],
)
def test_invalid_arguments_print_one_line_without_importing_ray_or_torch(
    command_line, expected_status, expected_message, synthetic_dataset, tmp_path
):
    (tmp_path / "scans").symlink_to(synthetic_dataset / "images")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}

    # Bound but not listening, so that a connection to the port is refused.
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        arguments = command_line.format(port=unused_socket.getsockname()[1]).split()
        process = run_sonofleet("screen", *arguments, expected_status=expected_status, cwd=tmp_path, env=environment)

    lines = process.stderr.splitlines()
    (message,) = [line for line in lines if not line.startswith("import time:")]
    imported_modules = {line.split()[-1] for line in lines if line.startswith("import time:")}
    assert expected_message in message
    assert imported_modules.isdisjoint({"ray", "torch"})


@pytest.mark.real_data
@pytest.mark.ray
@pytest.mark.slow
def test_bundled_model_reaches_expected_accuracy_on_real_images(tmp_path):
    dataset_directory = REAL_DATA / "first-trimester" / "ge-val"
    run_sonofleet("screen", dataset_directory / "images", "--model", "first-trimester", "--out", tmp_path)

    process = call_sonofleet("evaluate", tmp_path, "--labels", dataset_directory / "boxes.json", "--json")

    overall_metrics = json.loads(process.stdout)["overall"]
    assert overall_metrics["ap50"]["value"] > 93
    assert overall_metrics["ap"]["value"] > 51
