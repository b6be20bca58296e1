import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, write_dataset
from pipeline.models.registry import open_model
from pipeline.storage.paths import write_bytes
from pipeline.storage.site_log import NODE_LOG_VARIABLE
from tests.support.environment import REAL_DATA, skip_unless
from tests.support.s3_server import BUCKET, SeaweedServer

# With more threads, torch slows down sharply whenever another process uses a core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not REAL_DATA.is_dir():
        pytest.skip("SONOFLEET_DATA does not point to the real images")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _test_environment(tmp_path_factory):
    """Put this environment's commands on the PATH, and keep the tests out of the user's own node log."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ[NODE_LOG_VARIABLE] = str(tmp_path_factory.mktemp("node-log") / "errors.log")


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """A directory of eight labeled synthetic images that the `phantom` model was not trained on."""
    directory = tmp_path_factory.mktemp("dataset")
    write_dataset(directory, SOURCE_SCANNER, 8, seed=7)
    return directory


@pytest.fixture(scope="session")
def phantom():
    """The bundled `phantom` model."""
    return open_model("phantom")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    skip_unless(shutil.which("weed"), "SeaweedFS (weed) on the PATH")
    server = SeaweedServer(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        server.get_location("").fs.mkdir(BUCKET)
        # The port opens before the volumes are ready, and `write_bytes` retries until they are.
        write_bytes(server.get_location("ready") / "probe", b"x")
        yield server
    finally:
        server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The address of the test bucket, with the standard AWS variables set to reach it."""
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}"


@pytest.fixture(scope="module")
def browser():
    # Not installed in the detectron2 environment.
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    skip_unless(chromium, "chromium on the PATH")
    with sync_playwright() as playwright:
        # No host name resolves, so the browser reaches only loopback.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)
