"""Two sites, each a Ray cluster in a network namespace, and a coordinator whose traffic with them is captured.

Run this file under `UNSHARE_COMMAND`: no route there leads outside, and its exit stops every process. Its arguments
are a directory that holds `SITE.token` for each site, and a JSON list of commands. It writes `INDEX.packets` there
for each command, and prints each command's exit status and output as JSON.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
SITE_SUBNETS = {"north": "192.0.2", "south": "198.51.100"}
START_NODE_SCRIPT = Path(__file__).parents[2] / "infra" / "start-node.sh"
ETH_P_ALL = socket.htons(3)
MAX_PACKET_BYTES = 2**17


def run_shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def start_site(name, subnet, directory):
    """Create the site's namespace, linked to this one by the interface `name`, and start a Ray head in it."""
    run_shell(f"""
        ip netns add {name}
        ip link add {name} type veth peer name uplink netns {name}
        ip address add {subnet}.1/24 dev {name}; ip link set {name} up
        ip -n {name} address add {subnet}.2/24 dev uplink; ip -n {name} link set uplink up; ip -n {name} link set lo up
    """)
    environment = {
        "SONOFLEET_SITE": name,
        "SONOFLEET_NODE_IP": f"{subnet}.2",
        "SONOFLEET_DASHBOARD_HOST": f"{subnet}.2",
        "SONOFLEET_STATE": f"/run/{name}",
        "RAY_AUTH_TOKEN_PATH": str(directory / f"{name}.token"),
    }
    command = [START_NODE_SCRIPT, "head", "--num-cpus", "1", "--object-store-memory", "200000000"]
    return subprocess.Popen(["ip", "netns", "exec", name, *command], env=os.environ | environment, stdout=sys.stderr)


def capture_packets(interface, packets):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ETH_P_ALL) as raw_socket:
        raw_socket.bind((interface, 0))
        while True:
            packets.append(raw_socket.recv(MAX_PACKET_BYTES))


def run_with_capture(directory, commands):
    run_shell("mount -t tmpfs tmpfs /run; ip link set lo up")
    start_processes = [start_site(name, subnet, directory) for name, subnet in SITE_SUBNETS.items()]
    assert [process.wait() for process in start_processes] == [0, 0]
    packets = []
    for interface in SITE_SUBNETS:
        threading.Thread(target=capture_packets, args=(interface, packets), daemon=True).start()
    results = []
    for index, command in enumerate(commands):
        result = subprocess.run(command, capture_output=True, text=True)
        # Let the capture threads receive the last packets.
        time.sleep(0.2)
        (directory / f"{index}.packets").write_bytes(b"".join(packets))
        packets.clear()
        results.append([result.returncode, result.stdout + result.stderr])
    print(json.dumps(results))


if __name__ == "__main__":
    run_with_capture(Path(sys.argv[1]), json.loads(sys.argv[2]))
