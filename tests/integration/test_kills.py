"""SIGKILL of the driver, an actor or a node, at seeded times. SONOFLEET_KILLS sets the number of trials."""

import os
import random
import shutil
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import yaml

from tests.support.commands import build_command, run_sonofleet
from tests.support.ray_cluster import make_node_options, start_cluster
from tests.support.results import assert_same_detections, read_rows
from tests.support.screening import screen_locally

pytestmark = [pytest.mark.ray, pytest.mark.slow]

KILL_TARGETS = ("driver", "node", "DetectorActor", "FusionActor", "SiteActor", "ReaderActor")
# A trial that kills the fusion actor has first killed a reader at start-up, so by default the last target needs none.
TRIAL_COUNT = int(os.environ.get("SONOFLEET_KILLS", len(KILL_TARGETS) - 1))


@pytest.fixture(scope="module")
def site_directory(synthetic_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kills")
    for copy_index in range(12):
        shutil.copytree(synthetic_dataset / "images", directory / "in" / str(copy_index))
    screen_locally(directory / "in", directory / "expected")
    return directory


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(make_node_options(None, 0), make_node_options("north"), make_node_options("north")) as cluster:
        yield cluster


def find_actor_processes(cluster, class_name):
    processes = []
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith(f"ray::{class_name}"):
                processes.append(process)
    return processes


def wait_until(is_ready, driver, delay_s):
    """Wait for a condition and then for `delay_s`. The driver must still be running afterwards."""
    while not is_ready():
        assert driver.poll() is None
        time.sleep(0.05)
    time.sleep(delay_s)
    assert driver.poll() is None


def kill_node(raylet_pid):
    raylet = psutil.Process(raylet_pid)
    for process in (raylet, *raylet.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    "seed", range(TRIAL_COUNT), ids=lambda seed: f"{KILL_TARGETS[seed % len(KILL_TARGETS)]}-{seed}"
)
def test_every_frame_is_stored_once_with_unchanged_boxes_after_a_kill(seed, site_directory, cluster, tmp_path):
    rng = random.Random(seed)
    kill_target = KILL_TARGETS[seed % len(KILL_TARGETS)]
    output_directory = tmp_path / "out"
    site = {"input": str(site_directory / "in"), "out": str(output_directory), "model": "phantom", "report": False}
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"sites": {"north": site}}))
    arguments = ("screen", "--fleet", tmp_path / "fleet.yaml", "--address", cluster.address)
    driver = subprocess.Popen(build_command(*arguments), stdout=subprocess.PIPE, text=True)

    def has_started_actors():
        return all(find_actor_processes(cluster, name) for name in ("DetectorActor", "FusionActor", "ReaderActor"))

    if kill_target == "FusionActor":
        wait_until(has_started_actors, driver, rng.uniform(0, 2))
        rng.choice(find_actor_processes(cluster, "ReaderActor")).kill()

    # The first trials kill while results are being stored. Of the later ones, some kill while the actors start.
    waits_for_results = seed < 4 or rng.random() < 0.5
    if waits_for_results:
        wait_until(lambda: any(output_directory.glob("images/part*")), driver, rng.uniform(0, 0.5))
    else:
        wait_until(has_started_actors, driver, rng.uniform(0, 2))

    if kill_target == "driver":
        driver.kill()
    elif kill_target == "node":
        kill_node(cluster.raylet_pids.pop(rng.randrange(2)))
    else:
        rng.choice(find_actor_processes(cluster, kill_target)).kill()
    output, _ = driver.communicate(timeout=600)
    assert "raylet" not in output

    if kill_target == "node":
        cluster.raylet_pids.append(cluster.add_node(make_node_options("north")))
    if kill_target == "driver":
        stored_count = len(read_rows(output_directory, "images"))
        assert stored_count or not waits_for_results
        rerun_output = run_sonofleet(*arguments).stdout
        assert " 0 already done" not in rerun_output or not stored_count
    else:
        assert driver.returncode == 0, output
    assert_same_detections(output_directory, site_directory / "expected")
