"""One cluster per site, started by `infra/start-node.sh`, and a coordinator that only submits jobs."""

import json
import secrets
import shutil
import subprocess
import sys

import pytest
import yaml

from pipeline.storage.site_log import NODE_LOG_VARIABLE
from tests.support import network_namespaces
from tests.support.canaries import (
    assert_exam_canaries_are_stored,
    find_canaries,
    make_canary,
    make_canary_exam_protocol,
    read_files_under,
    write_canary_files,
)
from tests.support.commands import build_command
from tests.support.environment import skip_unless
from tests.support.network_namespaces import SITE_SUBNETS, UNSHARE_COMMAND
from tests.support.results import read_rows

pytestmark = [pytest.mark.ray, pytest.mark.slow]

UNROUTABLE_SUBNET = "203.0.113"


def make_site_settings(directory, name, subnet, token_site):
    paths = {key: str(directory / name / key) for key in ("input", "out", "models")}
    cluster = {"address": f"http://{subnet}.2:8265", "token_file": str(directory / f"{token_site}.token")}
    return paths | {"cluster": cluster}


def write_fleet(directory):
    """Write two working sites, of which north is routed, and two that fail. Returns the fleet file."""
    sites = {}
    for name, subnet in SITE_SUBNETS.items():
        write_canary_files(directory / name / "input", name, 5)
        (directory / f"{name}.token").write_text(secrets.token_hex(32))
        sites[name] = make_site_settings(directory, name, subnet, token_site=name)
    (directory / "exams.yaml").write_bytes(make_canary_exam_protocol("north"))
    sites["north"] |= {"model": None, "exam_protocol": str(directory / "exams.yaml")}
    # At the site, this file's error lists the protocol's exam types.
    mistyped_sites = {"north": sites["north"] | {"exam_type": "unknown"}}
    (directory / "mistyped.yaml").write_text(yaml.safe_dump({"sites": mistyped_sites}))
    sites["unreachable"] = make_site_settings(directory, "unreachable", UNROUTABLE_SUBNET, token_site="north")
    sites["unauthorized"] = make_site_settings(directory, "unauthorized", SITE_SUBNETS["north"], token_site="south")
    fleet_path = directory / "fleet.yaml"
    fleet_path.write_text(yaml.safe_dump({"summary": "summary", "defaults": {"model": "phantom"}, "sites": sites}))
    return fleet_path


def run_in_namespaces(directory, commands):
    """Return the exit status and output of each command."""
    script = [sys.executable, "-P", network_namespaces.__file__, directory, json.dumps(commands)]
    return json.loads(subprocess.check_output([*UNSHARE_COMMAND, *script], timeout=600))


def test_only_summaries_cross_the_network(tmp_path, monkeypatch):
    has_namespaces = shutil.which("ip") and subprocess.run([*UNSHARE_COMMAND, "true"]).returncode == 0
    skip_unless(has_namespaces, "ip and namespaces")
    fleet_path = write_fleet(tmp_path)
    monkeypatch.setenv(NODE_LOG_VARIABLE, str(tmp_path / "node.log"))
    commands = [
        build_command("screen", "--fleet", fleet_path, "--json"),
        build_command("adapt", "--fleet", fleet_path, "--site", "south", "--steps", 2),
        build_command("adapt", "--fleet", fleet_path, "--site", "north", "--steps", 2),
        build_command("screen", "--fleet", tmp_path / "mistyped.yaml"),
    ]
    *results, (mistyped_status, mistyped_output) = run_in_namespaces(tmp_path, commands)
    (screen_status, screen_output), (adapt_status, adapt_output), (routed_status, routed_output) = results

    assert screen_status == 3, screen_output
    sites = json.loads(screen_output)["sites"]
    assert sites["north"]["exams"]["stored"] == {"complete": 0, "incomplete": 3, "review": 0, "not_audited": 0}
    assert {name: (site["state"], site["screened"], site.get("problem")) for name, site in sites.items()} == {
        "north": ("some files failed", 5, None),
        "south": ("some files failed", 5, None),
        "unreachable": ("down", 0, "the cluster does not respond"),
        "unauthorized": ("failed", 0, "the cluster rejected the token"),
    }
    assert adapt_status == 1
    assert "at least 24 distinct, readable images; found 5" in adapt_output
    assert routed_status == 1
    assert "four-chamber" in routed_output
    assert mistyped_status == 1
    assert "the exam protocol has no exam type unknown" in mistyped_output
    assert len(read_rows(tmp_path / "south" / "out", "images")) == 8

    screen_packets = (tmp_path / "0.packets").read_bytes()
    other_packets = [(tmp_path / f"{index}.packets").read_bytes() for index in range(1, len(commands))]
    input_bytes = sum(path.stat().st_size for path in tmp_path.glob("*/input/*/*"))
    print(f"{len(screen_packets):,} bytes crossed the network, for {input_bytes:,} bytes of images")
    assert b"some files failed" in screen_packets
    assert len(screen_packets) < input_bytes / 5
    assert find_canaries([screen_packets, *other_packets]) == set()
    assert find_canaries([screen_output, adapt_output, routed_output, mistyped_output]) == set()
    assert find_canaries(read_files_under(tmp_path / "summary")) == set()
    assert find_canaries(read_files_under(tmp_path / "north" / "out")) == {"north"}
    [error_path] = (tmp_path / "north" / "out" / "errors").iterdir()
    assert make_canary("north", "TYPE").lower() in error_path.read_text()
    assert_exam_canaries_are_stored(tmp_path / "north" / "out", "north")
