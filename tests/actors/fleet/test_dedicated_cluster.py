"""The coordinator's side of the Jobs API, against a fake dashboard on loopback."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from actors.fleet import dedicated_cluster
from actors.fleet.coordinator import run_fleet
from actors.fleet.task import SiteTask
from pipeline.fleet.config import DedicatedCluster, FleetConfig, SiteConfig, load_fleet_config
from pipeline.fleet.summary import FleetSummary, SiteSummary

SITE_SUMMARY = SiteSummary(state="done", screened_count=5)


class FakeJobsHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.endswith("/stop"):
            self.server.was_stopped = True
        else:
            self.server.submission = json.loads(body)
        self.send_json(self.server.post_status, {})

    def do_GET(self):
        if self.path.endswith("/logs"):
            self.send_json(200, {"logs": self.server.job_logs})
        elif self.server.failing_poll_count:
            self.server.failing_poll_count -= 1
            self.send_json(503, {})
        else:
            self.send_json(200, self.server.job_info)

    def send_json(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def dashboard(monkeypatch):
    """By default, a job succeeds at once and prints `SITE_SUMMARY` between two other lines."""
    monkeypatch.setenv("NORTH_TOKEN", "secret-token")
    monkeypatch.setattr(dedicated_cluster, "_MIN_POLL_INTERVAL_S", 0.01)
    summary_line = FleetSummary(task="screen", sites={"north": SITE_SUMMARY}).model_dump_json(exclude_none=True)
    with HTTPServer(("127.0.0.1", 0), FakeJobsHandler) as server:
        server.post_status = 200
        server.failing_poll_count = 0
        server.was_stopped = False
        server.job_info = {"status": "SUCCEEDED"}
        server.job_logs = f"Running entrypoint\n{summary_line}\n{{}}\n"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run_site(dashboard, **site_options):
    cluster = DedicatedCluster(address=f"http://127.0.0.1:{dashboard.server_port}", token_variable="NORTH_TOKEN")
    site = SiteConfig(
        input_address="/in/$HOME", output_address="/out", model="phantom", cluster=cluster, **site_options
    )
    (result,) = run_fleet(FleetConfig(sites={"north": site}), SiteTask("screen"), ray_address=None)
    return result.summary


def test_submitted_fleet_file_loads_at_site(dashboard, tmp_path):
    assert run_site(dashboard, write_report=False) == SITE_SUMMARY
    fleet_json = dashboard.submission["runtime_env"]["env_vars"]["SONOFLEET_FLEET"]
    assert "$" not in fleet_json
    # A site with version 0.1.0 rejects these keys.
    assert "exam_" not in fleet_json
    (tmp_path / "fleet.yaml").write_text(fleet_json)
    site = load_fleet_config(tmp_path / "fleet.yaml", "north", single_machine=False).sites["north"]
    assert (site.input_address, site.write_report, site.cluster) == ("/in/$HOME", False, "here")


@pytest.mark.parametrize(
    ("http_status", "expected_state", "expected_message"),
    [
        (401, "failed", "the cluster rejected the token"),
        (404, "failed", "the cluster responded with HTTP status 404"),
        (502, "down", "the cluster responded with HTTP status 502"),
    ],
)
def test_rejected_submission_sets_state(dashboard, http_status, expected_state, expected_message):
    dashboard.post_status = http_status
    summary = run_site(dashboard)
    assert (summary.state, summary.error_message) == (expected_state, expected_message)


def test_polling_retries_during_outage(dashboard):
    dashboard.failing_poll_count = 3
    assert run_site(dashboard) == SITE_SUMMARY


def test_site_is_down_after_outage_timeout(dashboard, monkeypatch):
    monkeypatch.setattr(dedicated_cluster, "_OUTAGE_TIMEOUT_S", 0.05)
    dashboard.failing_poll_count = 10_000
    assert run_site(dashboard).state == "down"


def test_job_is_stopped_after_timeout(dashboard, monkeypatch):
    monkeypatch.setattr(dedicated_cluster, "_GRACE_PERIOD_S", 0)
    dashboard.job_info = {"status": "RUNNING"}
    assert run_site(dashboard, timeout_minutes=0.001).state == "timed out"
    assert dashboard.was_stopped


@pytest.mark.parametrize(("exit_code", "expected_message"), [(127, "not on the PATH"), (1, "printed no summary")])
def test_job_without_summary_fails(dashboard, exit_code, expected_message):
    dashboard.job_info = {"status": "FAILED", "driver_exit_code": exit_code}
    dashboard.job_logs = "sh: jane-doe.dcm\n"
    summary = run_site(dashboard)
    assert summary.state == "failed"
    assert expected_message in summary.error_message
    assert "jane-doe" not in summary.error_message


def test_malformed_token_is_not_quoted_in_summary(dashboard, monkeypatch):
    monkeypatch.setenv("NORTH_TOKEN", "secret\ntoken")
    assert run_site(dashboard).error_message == "cluster.address is not a Ray dashboard, or the token is not plain text"


def test_coordinator_imports_neither_ray_nor_torch():
    script = "import sys, jobs.common.fleet; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
