"""Static validation of the deployment files that the tests cannot run, each with its own tool."""

import json
import re
import shutil
import subprocess
from importlib import metadata

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.support.environment import REPOSITORY_ROOT, skip_unless

INFRA_DIRECTORY = REPOSITORY_ROOT / "infra"


def run_tool(*command):
    skip_unless(shutil.which(command[0]), f"{command[0]} on the PATH")
    result = subprocess.run(command, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    return output


def assert_alert_query(values_by_series, query, evaluation_time, expected_samples, directory):
    """Evaluate the shipped alert rules on the given series with promtool, and compare the result of `query`."""
    test_case = {
        "interval": "1m",
        "input_series": [
            {"series": f"ray_sonofleet_{series}", "values": values} for series, values in values_by_series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": evaluation_time, "exp_samples": expected_samples}],
    }
    rules_path = INFRA_DIRECTORY / "monitoring" / "alerts.yml"
    test_path = directory / "case.yml"
    test_path.write_text(yaml.safe_dump({"rule_files": [str(rules_path)], "tests": [test_case]}))
    assert "SUCCESS" in run_tool("promtool", "test", "rules", test_path)


def test_cluster_file_matches_ray_schema():
    # Located without importing Ray, which reads its environment at import.
    schema_path = metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    cluster_config = yaml.safe_load((REPOSITORY_ROOT / "ray_cluster.yaml").read_text())
    jsonschema.validate(cluster_config, json.loads(schema_path.read_text()))


def test_shell_scripts_pass_shellcheck():
    scripts = [INFRA_DIRECTORY / "start-node.sh", REPOSITORY_ROOT / "run", REPOSITORY_ROOT / ".ci" / "run"]
    assert run_tool("shellcheck", *scripts) == ""


def test_systemd_units_pass_verification(tmp_path):
    for unit_path in (INFRA_DIRECTORY / "systemd").iterdir():
        text = unit_path.read_text().replace("/opt/sonofleet/.venv/bin/ray", shutil.which("ray"))
        (tmp_path / unit_path.name).write_text(text.replace("/opt/sonofleet", str(REPOSITORY_ROOT)))
    assert "sonofleet-" not in run_tool("systemd-analyze", "verify", *sorted(tmp_path.iterdir()))


def test_cron_job_and_pod_templates_match_kubernetes_schemas():
    cluster = yaml.safe_load((INFRA_DIRECTORY / "kuberay" / "cluster.yaml").read_text())
    cron_job = yaml.safe_load((INFRA_DIRECTORY / "kuberay" / "nightly.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]
    for resource in (cron_job, *pods):
        kubernetes_validate.validate(resource, "1.37", strict=True)


@pytest.mark.parametrize("framework", ["torchvision", "detectron2"])
def test_containerfile_copies_all_wheel_inputs(framework):
    containerfile = (INFRA_DIRECTORY / "containers" / f"{framework}.Containerfile").read_text()
    copy_sources = re.findall(r"(?m)^COPY (.*) \S+$", containerfile)
    copied_paths = {path for sources in copy_sources for path in sources.split()}
    assert copied_paths >= {"pyproject.toml", "README.md", "LICENSE", "pipeline", "actors", "jobs"}
    assert all((REPOSITORY_ROOT / path).exists() for path in copied_paths)


@pytest.mark.parametrize(
    ("alert", "series", "values", "evaluation_time"),
    [
        ("SiteMissedANight", 'finished_at{site="a"}', "60 stale", "27h"),
        ("NoNewScans", 'files{site="a", status="ok"}', "0 stale", "2h"),
        ("RunStalled", 'files_waiting{site="a"}', "9x70", "65m"),
        ("ScannerDrift", 'drift{site="a", scanner="s"}', "1 stale", "9h"),
    ],
)
def test_alert_rule_fires(alert, series, values, evaluation_time, tmp_path):
    query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    assert_alert_query({series: values}, query, evaluation_time, [{"value": 1}], tmp_path)


@pytest.mark.parametrize(
    ("counts", "expected_alerts"),
    [
        ((20, 11, 2, 50), ["ManyExamsIncomplete"]),
        ((20, 9, 2, 50), []),
        ((0, 2, 0, 0), []),
        ((0, 0, 0, 10), ["NoExamAudited"]),
        ((0, 0, 0, 0), []),
    ],
)
def test_exam_alerts_follow_counts_of_latest_run(counts, expected_alerts, tmp_path):
    statuses = ("complete", "incomplete", "review", "not-audited")
    values_by_series = {
        f'exams_updated{{site="a", status="{status}"}}': f"{count} stale"
        for status, count in zip(statuses, counts, strict=True)
    }
    expected_samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in expected_alerts]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    assert_alert_query(values_by_series, query, "1h", expected_samples, tmp_path)


def test_drift_alert_names_its_plane_and_fires_once(tmp_path):
    values_by_series = {
        'drift{site="a", scanner="s"}': "1 stale",
        'plane_drift{site="a", scanner="s", plane="trans-ventricular"}': "1 stale",
        'plane_drift{site="a", scanner="s", plane="mid-sagittal"}': "0 stale",
    }
    expected_samples = [{"labels": '{plane="trans-ventricular"}', "value": 1}]
    assert_alert_query(values_by_series, "count by (plane) (ALERTS)", "1h", expected_samples, tmp_path)


def test_ray_cluster_follows_the_kuberay_operator_rules():
    """The rules are those of `ValidateRayClusterSpec` in KubeRay that apply to the fields in use."""
    spec = yaml.safe_load((INFRA_DIRECTORY / "kuberay" / "cluster.yaml").read_text())["spec"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        start_parameters = group["rayStartParams"]
        assert "labels" not in start_parameters
        assert all(isinstance(value, str) for value in start_parameters.values())
        assert not (group.get("resources") and {"num-cpus", "num-gpus", "memory", "resources"} & set(start_parameters))
    for group in spec["workerGroupSpecs"]:
        assert group["labels"] == {"site": group["groupName"]}
        assert 0 <= group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
