"""The demo, run from a built wheel in a network namespace with every socket call traced."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import zipfile
from statistics import fmean

import pytest
from PIL import Image

from tests.support.environment import REPOSITORY_ROOT, skip_unless
from tests.support.results import read_rows

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]
# A documentation address (RFC 5737), assigned to the namespace's own loopback interface.
NAMESPACE_ADDRESS = "192.0.2.1"
COMMAND_TIMEOUT_S = 600


def find_external_destinations(trace):
    """Return the non-loopback addresses in strace output, and "DNS" if it shows a name lookup."""
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    assert addresses
    destinations = {
        address for address in addresses if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    }
    # A name lookup leaves the machine too, even through a resolver on loopback.
    if "htons(53)" in trace:
        destinations.add("DNS")
    return destinations


@pytest.fixture
def run_traced(tmp_path):
    """Returns a function that runs a command, and gives its stdout and its external destinations."""
    has_tools = all(map(shutil.which, ("strace", "unshare", "ip")))
    has_namespaces = has_tools and subprocess.run([*UNSHARE_COMMAND, "true"]).returncode == 0
    skip_unless(has_namespaces, "strace, ip and network namespaces")

    def run_command(*command, **options):
        trace_path = tmp_path / "trace"
        setup_script = f'ip link set lo up && ip address add {NAMESPACE_ADDRESS}/32 dev lo && exec "$@"'
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", trace_path]
        argv = [*UNSHARE_COMMAND, "sh", "-c", setup_script, "sh", *strace, *command]
        result = subprocess.run(argv, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout, find_external_destinations(trace_path.read_text())

    return run_command


def test_trace_detects_connection_from_child_process(run_traced):
    script = f"import socket; socket.socket().connect_ex(('{NAMESPACE_ADDRESS}', 9))"
    _, destinations = run_traced("sh", "-c", '"$@"; true', "sh", sys.executable, "-c", script)
    assert destinations == {NAMESPACE_ADDRESS}


@pytest.mark.ray
@pytest.mark.slow
def test_installed_demo_runs_without_external_connections(run_traced, tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    home = tmp_path / "home"
    home.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(tmp_path / "installed")}

    stdout, destinations = run_traced(sys.executable, "-m", "jobs.demo", cwd=home, env=environment)

    assert destinations == set()
    assert [path.name for path in home.iterdir()] == ["sonofleet-demo"]
    table_rows = re.findall(r"(?m)^\w+" + r" +([\d.]+)" * 4 + "$", stdout)
    assert len(table_rows) == 3
    single_view_ap50 = fmean(float(row[0]) for row in table_rows)
    fused_ap50 = fmean(float(row[1]) for row in table_rows)
    assert fused_ap50 > single_view_ap50 > 40
    # Exams, complete, incomplete, review, truly incomplete, and those whose missing planes are right.
    exam_rows = re.findall(r"(?m)^\w+" + r" +(\d+)" * 6 + " of 9$", stdout)
    assert [int(row[0]) for row in exam_rows] == [9, 9, 9]
    assert all(int(row[1]) and int(row[2]) for row in exam_rows)
    assert sum(int(row[5]) for row in exam_rows) >= 24
    report_path = home / stdout.split()[-1]
    assert len(read_rows(report_path.parent.parent, "exams")) == 9
    assert report_path.name == "index.html"
    assert report_path.exists()
    with Image.open(home / "sonofleet-demo" / "t3a.png") as figure:
        assert len(figure.getcolors(10**6)) > 1000
