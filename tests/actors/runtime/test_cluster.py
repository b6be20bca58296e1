import subprocess
import sys

import pytest

from actors.runtime.cluster import connect_to_ray, find_local_cluster
from pipeline.core.errors import ClusterError
from tests.support.commands import run_sonofleet
from tests.support.ray_cluster import find_free_port


@pytest.fixture
def dead_cluster_address(tmp_path, monkeypatch):
    """The address file that a killed `infra/start-node.sh head` leaves behind."""
    address = f"127.0.0.1:{find_free_port()}"
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text(address)
    monkeypatch.setenv("SONOFLEET_STATE", str(tmp_path))
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "unused"))
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    return address


def test_local_cluster_is_found_in_the_state_directory(dead_cluster_address):
    assert find_local_cluster(search_processes=False) == dead_cluster_address


@pytest.mark.slow
def test_auto_address_of_a_dead_cluster_fails_at_once(dead_cluster_address, monkeypatch):
    # Takes precedence over the clusters of tests that run concurrently.
    monkeypatch.setenv("RAY_ADDRESS", dead_cluster_address)
    with pytest.raises(ClusterError, match="no Ray cluster responds"), connect_to_ray("auto"):
        pass


def test_doctor_on_a_head_node_checks_its_cluster(dead_cluster_address, tmp_path):
    (tmp_path / "fleet.yaml").write_text("sites: {north: {input: /in, out: /out, model: phantom}}")
    result = run_sonofleet("doctor", "--fleet", tmp_path / "fleet.yaml", expected_status=1)
    assert f"Checking the Ray cluster at {dead_cluster_address}" in result.stdout


@pytest.mark.ray
def test_cluster_stays_on_loopback_and_does_not_restart_even_if_ray_was_imported_first():
    script = """
import ray
from ray._private import auto_init_hook, ray_constants
from actors.runtime.cluster import connect_to_ray
assert auto_init_hook.enable_auto_connect
with connect_to_ray():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
assert not (auto_init_hook.enable_auto_connect or ray_constants.ENABLE_RAY_CLUSTER)
try:
    ray.put(1)
except ray.exceptions.RaySystemError:
    print("refused", ray.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "refused False"
