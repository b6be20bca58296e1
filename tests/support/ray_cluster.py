"""A real multi-node Ray cluster on loopback, with token authentication on.

The cluster runs in a child process, which executes this file. The child reads one node's options per line of standard
input, prints that node's raylet pid, and stops every node at end of file.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

from actors.runtime.environment import use_private_home

COMMON_NODE_OPTIONS = {
    "resources": {"TPU": 0},
    "object_store_memory": 200 * 2**20,
    # An ephemeral port: the default one would conflict between clusters that run concurrently.
    "dashboard_agent_listen_port": 0,
}
# Report metrics and detect dead nodes sooner than Ray's defaults do.
SYSTEM_CONFIG = {"metrics_report_interval_ms": 1000, "health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_node_options(site, cpu_count=1, **options):
    """Return the arguments of `Cluster.add_node`. The extra option `env_vars` sets the node's environment."""
    return {"num_cpus": cpu_count, "labels": {"site": site} if site else {}, **options}


class RunningCluster:
    """A handle on the child process that runs the cluster."""

    def __init__(self, process, home, dashboard_url):
        self._process = process
        self.pid = process.pid
        self.home = home
        self.dashboard_url = dashboard_url
        self.raylet_pids = []
        self.address = process.stdout.readline().strip()
        assert self.address, "the head node did not start"

    def add_node(self, options):
        """Start a node and return the pid of its raylet. Killing the raylet kills the node."""
        print(json.dumps(options), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def read_logs(self):
        """Return the concatenated Ray logs of all nodes."""
        paths = self.home.glob("session_latest/logs/**/*.*")
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())


@contextmanager
def start_cluster(head, *workers, dashboard=False):
    """Yield a `RunningCluster`. `head` and `workers` come from `make_node_options`."""
    dashboard_port = find_free_port()
    head = head | {"include_dashboard": dashboard, "dashboard_port": dashboard_port, "dashboard_host": "127.0.0.1"}
    with use_private_home() as home:
        # -P keeps this directory off sys.path, where its modules could shadow installed ones.
        command = [sys.executable, "-P", __file__, home, json.dumps(head)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=home) as process:
            cluster = RunningCluster(process, home, f"http://127.0.0.1:{dashboard_port}")
            cluster.raylet_pids = [cluster.add_node(options) for options in workers]
            yield cluster


def serve_cluster(home, head_options):
    # Only the child process imports Ray here: it inherits the environment of `use_private_home`.
    from ray._private.utils import write_ray_address
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(temp_dir=home, _system_config=SYSTEM_CONFIG, **COMMON_NODE_OPTIONS, **head_options)
    # `ray start` writes the address file too. Without it, a job joins whichever cluster it finds on the machine.
    for temp_directory in (home, None):
        write_ray_address(cluster.address, temp_directory)
    print(cluster.address, flush=True)
    for line in sys.stdin:
        options = json.loads(line)
        # A node's workers inherit the environment in which the node was started.
        with mock.patch.dict(os.environ, options.pop("env_vars", {})):
            node = cluster.add_node(wait=False, **COMMON_NODE_OPTIONS, **options)
        print(node.all_processes["raylet"][0].process.pid, flush=True)
    for node in (*cluster.worker_nodes, cluster.head_node):
        node.kill_all_processes(check_alive=False, wait=True)


if __name__ == "__main__":
    serve_cluster(sys.argv[1], json.loads(sys.argv[2]))
