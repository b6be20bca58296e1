"""A real S3 server, SeaweedFS, on loopback."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

from pipeline.storage.paths import parse_location
from pipeline.storage.s3 import retry_s3_request

CREDENTIALS = {"accessKey": "tests", "secretKey": "MARKEDSOUTHSECRET"}
BUCKET = "site"
_REGION = "us-east-1"
_PORT_FLAGS = [
    f"-{service}.port{suffix}" for service in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
]
_SERVER_FLAGS = [
    *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"),
    *("-master.electionTimeout=1s", "-volume.max=40", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-dir=."),
]
_START_TIMEOUT_S = 120


def upload_files(directory, files):
    """Upload a mapping of names to contents. SeaweedFS can fail a write while its services connect to each other."""
    contents_by_key = {f"{directory.path.rstrip('/')}/{name}": content for name, content in files.items()}
    retry_s3_request(lambda: directory.fs.pipe(contents_by_key))


class SeaweedServer:
    def __init__(self, data_directory):
        self._data_directory = data_directory
        with ExitStack() as stack:
            sockets = {flag: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for flag in _PORT_FLAGS}
            self._ports = {flag: listener.getsockname()[1] for flag, listener in sockets.items()}
        identity = {"name": "tests", "credentials": [CREDENTIALS], "actions": ["Admin", "Read", "Write", "List"]}
        (data_directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": CREDENTIALS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": CREDENTIALS["secretKey"],
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def get_location(self, key):
        """Return the location of `key` in the test bucket, with endpoint and credentials."""
        options = {
            "key": CREDENTIALS["accessKey"],
            "secret": CREDENTIALS["secretKey"],
            "endpoint_url": self.endpoint,
            "region": _REGION,
        }
        return parse_location(f"s3://{BUCKET}/{key}", options)

    def start(self):
        command = ["weed", "server", *_SERVER_FLAGS, *(f"{flag}={port}" for flag, port in self._ports.items())]
        log_path = self._data_directory / "log"
        with log_path.open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._data_directory, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._ports["-s3.port"])) == 0:
                    return
            time.sleep(0.2)
        raise TimeoutError(log_path.read_text())

    def stop(self):
        self._process.kill()
        self._process.wait()
