"""Run a command while watching what it exposes to the network and to other users."""

import ipaddress
import os
import stat
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.commands import build_command, check_result

POLL_INTERVAL_S = 0.5
GROUP_AND_OTHER_BITS = stat.S_IRWXG | stat.S_IRWXO


@contextmanager
def create_public_directory():
    """Yield a directory like /tmp, with a path that is short enough to hold Ray's sockets."""
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as name:
        Path(name).chmod(0o1777)
        yield Path(name)


def start_command(temporary_directory, *arguments, **popen_options):
    """Start a command in its own process group, with a permissive umask."""
    return subprocess.Popen(
        build_command(*arguments),
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        umask=0o022,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **popen_options,
    )


def run_isolated(*arguments, output_directory, expected_status=0, cwd=None):
    """Like `run_sonofleet`. Also assert that the command listens on loopback only, and opens no file to others.

    `output_directory` is what `arguments` pass as `--out`. It must not exist yet.
    """
    addresses = set()
    exposed_names = set()
    with create_public_directory() as directory:
        process = start_command(directory, *arguments, stderr=subprocess.PIPE, cwd=cwd)
        outputs = None
        while outputs is None:
            addresses |= list_listening_addresses(process.pid)
            exposed_names |= list_exposed_entries([*directory.iterdir(), output_directory])
            with suppress(subprocess.TimeoutExpired):
                outputs = process.communicate(timeout=POLL_INTERVAL_S)
    result = check_result(subprocess.CompletedProcess(process.args, process.returncode, *outputs), expected_status)
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == [], addresses
    assert exposed_names == set(), exposed_names
    exposed_outputs = list_exposed_entries(output_directory.rglob("*"))
    assert exposed_outputs == set(), exposed_outputs
    return result


def list_listening_addresses(root_pid):
    addresses = set()
    with suppress(psutil.Error):
        root = psutil.Process(root_pid)
        pids = {root_pid, *(child.pid for child in root.children(recursive=True))}
        for connection in psutil.net_connections("inet"):
            if connection.pid in pids and connection.status == psutil.CONN_LISTEN:
                address = ipaddress.ip_address(connection.laddr.ip)
                addresses.add(getattr(address, "ipv4_mapped", None) or address)
    return addresses


def list_exposed_entries(paths):
    """An entry that is closed to other users also closes everything below it."""
    exposed_names = set()
    for path in paths:
        with suppress(FileNotFoundError):
            if path.stat().st_mode & GROUP_AND_OTHER_BITS:
                exposed_names.add(path.name)
    return exposed_names
