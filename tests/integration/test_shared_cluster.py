"""One cluster with site labels and token authentication, driven by the `ray job submit` commands of docs/fleet.md.

The tests share the cluster and run in order. The last one injects a leak.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from pipeline.models.store import ModelStore
from pipeline.storage.paths import Location, open_local_copy
from pipeline.storage.site_log import NODE_LOG_VARIABLE
from tests.support.canaries import (
    assert_exam_canaries_are_stored,
    find_canaries,
    make_canary,
    make_canary_exam_protocol,
    make_canary_files,
    read_files_under,
    read_process_memory,
    write_canary_files,
)
from tests.support.environment import REPOSITORY_ROOT, skip_unless
from tests.support.ray_cluster import RunningCluster, find_free_port, make_node_options, start_cluster
from tests.support.results import read_rows
from tests.support.s3_server import CREDENTIALS, upload_files

pytestmark = [pytest.mark.ray, pytest.mark.slow]

MONITORING_DIRECTORY = REPOSITORY_ROOT / "infra" / "monitoring"
MANUAL = (REPOSITORY_ROOT / "docs" / "fleet.md").read_text("utf-8")
SCREEN_JOB, ADAPT_JOB = re.findall(r"(?m)^ray job submit .*$", MANUAL)
PROMETHEUS_QUERY_TIMEOUT_S = 30


@dataclass
class Deployment:
    directory: Path
    cluster: RunningCluster
    south_location: Location
    prometheus_url: str
    job_outputs: list[str] = field(default_factory=list)

    def submit_job(self, manual_command, *extra_arguments, ray_options=""):
        """Run a command of the manual against this cluster, and return its standard output."""
        command = manual_command.replace("http://127.0.0.1:8265", f"{self.cluster.dashboard_url} {ray_options}")
        command = command.replace("/etc/sonofleet/fleet.yaml", str(self.directory / "fleet.yaml"))
        result = subprocess.run([*shlex.split(command), *extra_arguments], capture_output=True, text=True, timeout=600)
        self.job_outputs.append(result.stdout + result.stderr)
        return result.stdout

    def list_records(self, resource):
        """Return the records of Ray's state API: `nodes`, `actors`, `tasks` or `jobs`."""
        url = f"{self.cluster.dashboard_url}/api/v0/{resource}?detail=1&limit=10000"
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        return requests.get(url, headers=headers, timeout=60).json()["data"]["result"]["result"]

    def get_node_sites(self):
        return {node["node_id"]: node["labels"].get("site") for node in self.list_records("nodes")}

    def query_prometheus(self, expression):
        """Wait until `expression` has samples, and return their values by site."""
        deadline = time.monotonic() + PROMETHEUS_QUERY_TIMEOUT_S
        while True:
            response = requests.get(f"{self.prometheus_url}/query", {"query": expression}, timeout=10)
            samples = response.json()["data"]["result"]
            if samples or time.monotonic() > deadline:
                return {sample["metric"].get("site"): float(sample["value"][1]) for sample in samples}
            time.sleep(0.5)

    def read_data_outside_sites(self):
        """Yield Ray's logs, job output, the summary, the head's records, all metrics and the head's memory."""
        yield self.cluster.read_logs()
        yield from self.job_outputs
        yield from read_files_under(self.directory / "summary")
        for resource in ("tasks", "actors", "jobs"):
            yield json.dumps(self.list_records(resource))
        yield requests.get(f"{self.prometheus_url}/series", {"match[]": '{__name__=~".+"}'}, timeout=60).text
        children = psutil.Process(self.cluster.pid).children()
        (gcs_server,) = [process for process in children if process.name() == "gcs_server"]
        yield from read_process_memory(gcs_server.pid)


def write_fleet_file(directory, s3_endpoint):
    north = directory / "north"
    s3_config = {"endpoint": s3_endpoint, "region": "us-east-1", "key_variable": "KEY", "secret_variable": "SECRET"}
    sites = {
        "north": {"input": str(north / "in"), "out": str(north / "out"), "models": str(north / "models")},
        "south": {"input": "s3://site/south/in", "out": "s3://site/south/out", "s3": s3_config},
        "west": {"input": "/in", "out": "/out"},
    }
    sites["south"] |= {"model": None, "exam_protocol": "s3://site/south/exams.yaml"}
    fleet = {"summary": str(directory / "summary"), "defaults": {"model": "phantom"}, "sites": sites}
    (directory / "fleet.yaml").write_text(yaml.safe_dump(fleet))


@contextmanager
def start_prometheus(directory, ray_home):
    """Run Prometheus with the shipped configuration and a shorter scrape interval. Yields its API's URL."""
    config = (MONITORING_DIRECTORY / "prometheus.yml").read_text()
    config = config.replace("/var/lib/sonofleet/ray", str(ray_home)).replace("/etc/sonofleet", str(directory))
    (directory / "prometheus.yml").write_text(config.replace("10s", "1s"))
    (directory / "token").write_text(os.environ["RAY_AUTH_TOKEN"])
    shutil.copy(MONITORING_DIRECTORY / "alerts.yml", directory)
    address = f"127.0.0.1:{find_free_port()}"
    command = ["prometheus", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://{address}/api/v1"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, s3_server):
    """North's files are on disk. South is routed, uses S3, and has a logical GPU. West has no node."""
    skip_unless(shutil.which("prometheus"), "prometheus on the PATH")
    directory = tmp_path_factory.mktemp("deployment")
    write_canary_files(directory / "north" / "in", "north", 26)
    south_location = s3_server.get_location("south")
    upload_files(south_location / "in", make_canary_files("south", 4))
    upload_files(south_location, {"exams.yaml": make_canary_exam_protocol("south")})
    write_fleet_file(directory, s3_server.endpoint)

    # Each node has its own node log, as it would on separate machines.
    node_logs = {name: str(directory / "node-logs" / name / "errors.log") for name in ("head", "north", "south")}
    south_variables = {"KEY": CREDENTIALS["accessKey"], "SECRET": CREDENTIALS["secretKey"]}
    nodes = [
        make_node_options(None, cpu_count=0),
        make_node_options("north", env_vars={NODE_LOG_VARIABLE: node_logs["north"]}),
        make_node_options("south", num_gpus=1, env_vars=south_variables | {NODE_LOG_VARIABLE: node_logs["south"]}),
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(NODE_LOG_VARIABLE, node_logs["head"])
        with start_cluster(*nodes, dashboard=True) as cluster, start_prometheus(directory, cluster.home) as api_url:
            yield Deployment(directory, cluster, south_location, api_url)


@pytest.fixture(scope="module")
def screen_output(deployment):
    return deployment.submit_job(SCREEN_JOB)


@pytest.fixture(scope="module")
def adapt_output(deployment, screen_output):
    return deployment.submit_job(ADAPT_JOB, "--steps", "4")


def test_request_without_token_is_rejected(deployment):
    assert requests.get(f"{deployment.cluster.dashboard_url}/api/jobs/", timeout=60).status_code == 401


def test_sites_write_separate_results_and_site_without_nodes_is_unschedulable(deployment, screen_output):
    lines = re.findall(r"(?m)^(\w+), after \d+ s: (.*)$", screen_output)
    expected_first_line = ("west", "unschedulable: no node has the label site=west; the sites are: north, south")
    assert lines[0] == expected_first_line, screen_output
    assert "exit code 3" in screen_output
    summary_path = next((deployment.directory / "summary" / "nights").iterdir())
    sites = json.loads(summary_path.read_text())["sites"]
    assert [(site["screened"], site["failed"]) for site in sites.values()] == [(26, 3), (4, 3), (0, 0)], screen_output
    assert len(read_rows(deployment.directory / "north" / "out", "images")) == 29
    assert (deployment.south_location / "out" / "report" / "index.html").exists()


def test_routed_site_reports_exams_and_single_model_site_does_not(deployment, screen_output):
    assert re.search(r"south, after \d+ s: 2 new or changed exams: 0 complete, 2 incomplete", screen_output)
    summary_path = min((deployment.directory / "summary" / "nights").iterdir())
    sites = json.loads(summary_path.read_text())["sites"]
    assert "exams" not in sites["north"]
    assert sites["south"]["exams"]["planes"]["cervix"] == {"required": 2, "missing": 2}
    assert list(sites["south"]["models"]) == ["four-chamber"]
    assert "cervix" in (deployment.directory / "summary" / "report" / "index.html").read_text()


def test_actors_are_named_and_placed_by_site(deployment, screen_output):
    node_sites = deployment.get_node_sites()
    records = deployment.list_records("actors")
    actors = {actor["name"]: actor for actor in records if actor["name"].startswith(("north ", "south "))}
    assert {"north coordinator", "north reader 1", "north detector 1", "south fusion"} <= set(actors)
    for name, actor in actors.items():
        assert node_sites[actor["node_id"]] == name.split()[0]
    assert actors["north detector 1"]["required_resources"].get("GPU", 0) == 0
    assert actors["south detector 1"]["required_resources"]["GPU"] == 1


def test_dashboard_and_alert_queries_return_samples(deployment, screen_output):
    screened_query = 'max by (site) (last_over_time(ray_sonofleet_files{status="ok"}[1h])) >= 4'
    assert deployment.query_prometheus(screened_query) == {"north": 26, "south": 4}
    for panel in json.loads((MONITORING_DIRECTORY / "grafana-dashboard.json").read_text())["panels"]:
        expression = panel["targets"][0]["expr"]
        metric_name = re.search(r"ray_sonofleet_(\w+)", expression)[1]
        site = "south" if metric_name.startswith(("exams", "plane_")) else "north"
        assert deployment.query_prometheus(expression.replace("$site", site)).keys() == {site}, panel["title"]
    incomplete_query = 'last_over_time(ray_sonofleet_exams{status="incomplete"}[1h])'
    assert deployment.query_prometheus(incomplete_query) == {"south": 2}
    classify_query = 'last_over_time(ray_sonofleet_stage_seconds{stage="classify"}[1h]) > 0'
    assert deployment.query_prometheus(classify_query).keys() == {"south"}
    rules = yaml.safe_load((MONITORING_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]
    alert_expressions = {rule["alert"]: rule["expr"] for rule in rules}
    assert deployment.query_prometheus(alert_expressions["SiteRunFailed"]).keys() == {"west"}
    assert deployment.query_prometheus(alert_expressions["ManyFilesFailed"]).keys() == {"south"}


def test_doctor_checks_each_site_on_its_own_nodes(deployment):
    output = deployment.submit_job(SCREEN_JOB.replace("sonofleet screen", "sonofleet doctor"))
    assert set(re.findall(r"(?m)^FAIL  (\w+ \w+)", output)) == {"west cluster"}, output
    assert "ok    south input: 7 files" in output
    assert "ok    south exam protocol: exam types: 1, graded planes: 1" in output
    assert "ok    south detectors" in output
    assert "fix: start a node there" in output


def test_adaptation_trains_at_site_and_promotes_into_its_store(deployment, adapt_output, phantom):
    assert "the gate accepted the candidate" in adapt_output, adapt_output
    current_model = ModelStore(deployment.directory / "north" / "models").get_current_model()
    assert current_model.manifest.parent_id == phantom.id
    node_sites = deployment.get_node_sites()
    actors = deployment.list_records("actors")
    train_actors = [actor for actor in actors if actor["class_name"] in ("TrainController", "RayTrainWorker")]
    assert [node_sites[actor["node_id"]] for actor in train_actors] == ["north"] * 2


def test_site_logs_name_failed_files_and_head_log_does_not(deployment, adapt_output):
    with open_local_copy(deployment.south_location / "out" / "logs") as south_logs:
        run_logs = {"north": deployment.directory / "north" / "out" / "logs", "south": south_logs}
        for site, log_directory in run_logs.items():
            (log_path,) = log_directory.iterdir()
            log_text = log_path.read_text()
            assert " INFO " in log_text
            assert re.search(rf" WARNING .*{make_canary(site, 'NAME')}-truncated\.dcm", log_text)
            assert find_canaries([log_text]) == {site}
            assert CREDENTIALS["secretKey"] not in log_text

    node_logs = deployment.directory / "node-logs"
    # The coordinator logged that west is unschedulable.
    assert "site west" in (node_logs / "head" / "errors.log").read_text()
    assert find_canaries(read_files_under(node_logs / "head")) == set()
    assert find_canaries(read_files_under(node_logs / "north")) <= {"north"}
    assert find_canaries(read_files_under(node_logs / "south")) <= {"south"}


def test_no_canary_leaves_its_site_and_injected_leak_is_detected(deployment, adapt_output):
    # Duplicate image records cause an error whose private text names a file.
    labels = {"images": [{"id": 1, "file_name": make_canary("north", "")}] * 2, "annotations": [], "categories": []}
    labels_path = deployment.directory / "labels.json"
    labels_path.write_text(json.dumps(labels))
    submit_command = SCREEN_JOB.partition(" -- ")[0]
    train_output = deployment.submit_job(f"{submit_command} -- sonofleet train {labels_path} --out /nowhere")
    assert "2 errors in the labels (details in" in train_output

    assert find_canaries(deployment.read_data_outside_sites()) == set()
    assert find_canaries(read_files_under(deployment.directory / "north" / "out")) == {"north"}
    assert find_canaries(read_files_under(deployment.directory / "north" / "models")) == set()
    with open_local_copy(deployment.south_location / "out") as south_results:
        assert find_canaries(read_files_under(south_results)) == {"south"}
        assert_exam_canaries_are_stored(south_results, "south")

    runtime_env = shlex.quote(json.dumps({"worker_process_setup_hook": "tests.support.canaries.install_leak"}))
    deployment.submit_job(SCREEN_JOB, "--site", "south", ray_options=f"--runtime-env-json {runtime_env}")
    assert find_canaries(deployment.read_data_outside_sites()) == {"south"}
