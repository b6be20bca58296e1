"""`--fleet` on a single machine."""

import json
import os
import re

import pytest
import yaml

from tests.support.commands import run_sonofleet
from tests.support.results import assert_same_detections
from tests.support.screening import screen_locally

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def write_fleet_file(directory, **sites):
    path = directory / "fleet.yaml"
    path.write_text(yaml.safe_dump({"summary": "summary", "defaults": {"model": "phantom"}, "sites": sites}))
    return path


def test_timed_out_and_failed_sites_do_not_block_others(synthetic_dataset, tmp_path):
    # Opening a FIFO without a writer blocks forever, as an unresponsive network mount does.
    os.mkfifo(tmp_path / "blocking.yaml")
    images = synthetic_dataset / "images"
    fleet_path = write_fleet_file(
        tmp_path,
        good={"input": str(images), "out": "good"},
        slow={"input": str(images), "out": "slow", "protocol": "blocking.yaml", "timeout_minutes": 0.1},
        unmounted={"input": "nowhere", "out": "unmounted"},
    )
    output = run_sonofleet("screen", "--fleet", fleet_path, expected_status=3).stdout

    lines = dict(re.findall(r"(?m)^(\w+), after \d+ s: (.*)$", output))
    assert lines["good"].startswith("screened 8 scans: 8 standard")
    assert lines["slow"].startswith("timed out")
    assert lines["unmounted"] == f"failed: cannot read the input {tmp_path / 'nowhere'}: No such file or directory"
    screen_locally(images, tmp_path / "expected")
    assert_same_detections(tmp_path / "good", tmp_path / "expected")
    assert "nowhere" not in (tmp_path / "summary" / "report" / "index.html").read_text()
    assert (tmp_path / "good" / "report" / "index.html").exists()


def test_doctor_reports_each_failure_with_its_fix(synthetic_dataset, bucket, tmp_path):
    fleet_path = write_fleet_file(
        tmp_path,
        a={"input": str(synthetic_dataset / "images"), "out": "a", "model": "fantom", "resources": {"gpus": 99}},
        b={"input": f"{bucket}/in", "out": "b", "protocol": "first-trimester"},
    )
    environment = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    result = run_sonofleet("doctor", "--fleet", fleet_path, "--json", expected_status=3, env=environment)

    failures = {}
    for site_name, site in json.loads(result.stdout)["sites"].items():
        failures |= {f"{site_name} {check['subject']}": check for check in site["checks"] if "fix" in check}
    assert list(failures) == ["a model", "a resources", "b input", "b protocol"]
    assert failures["b input"]["found"] == "cannot read the input: S3 rejected the credentials"
    assert "AWS variables" in failures["b input"]["fix"]
    assert [path.name for path in tmp_path.iterdir()] == ["fleet.yaml"]


def test_doctor_passes_on_this_machine():
    passed_subjects = re.findall(r"(?m)^ok +([\w ]+):", run_sonofleet("doctor").stdout)
    assert passed_subjects[:3] == ["sonofleet", "detector", "decoders"]
    assert {"exam protocol", "routed models"} <= set(passed_subjects)
