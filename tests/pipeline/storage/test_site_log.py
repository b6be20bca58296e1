import logging
import os
import stat
import subprocess
import sys

import pytest

from pipeline.storage.paths import list_names, read_bytes, write_bytes
from pipeline.storage.site_log import NODE_LOG_VARIABLE, open_run_log, save_error_at_site

logger = logging.getLogger("pipeline.example")


def test_configured_logging_writes_warnings_to_the_node_log_only(tmp_path):
    script = """
import logging
from pipeline.storage.site_log import configure_logging
logging.basicConfig(level=logging.DEBUG)
configure_logging()
configure_logging()
logging.getLogger("actors.example").info("routine")
logging.getLogger("actors.example").warning("SECRET file")
logging.getLogger("pydicom").warning("SECRET tag")
"""
    node_log = tmp_path / "logs" / "errors.log"
    environment = os.environ | {NODE_LOG_VARIABLE: str(node_log)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout + result.stderr == ""
    [line] = node_log.read_text().splitlines()
    assert line.endswith("UTC WARNING actors.example: SECRET file")
    assert stat.S_IMODE(node_log.stat().st_mode) == 0o600


@pytest.mark.parametrize("backend", ["local", pytest.param("s3", marks=pytest.mark.slow)])
def test_run_log_holds_the_records_and_traceback_of_its_run(backend, request, tmp_path):
    directory = tmp_path if backend == "local" else request.getfixturevalue("s3_server").get_location("run-log")

    def run_and_fail():
        with open_run_log(directory):
            logger.info("inside the run")
            raise KeyError("cause")

    with pytest.raises(KeyError):
        run_and_fail()
    logger.warning("after the run")
    [name] = list_names(directory / "logs")
    text = read_bytes(directory / "logs" / name).decode()
    assert "inside the run" in text
    assert 'raise KeyError("cause")' in text
    assert "after the run" not in text


def test_unwritable_run_log_neither_raises_nor_prints(tmp_path, capsys):
    (tmp_path / "logs").write_text("not a directory")
    with open_run_log(tmp_path):
        logger.warning("SECRET")
    assert capsys.readouterr().err == ""


def test_error_is_saved_beside_results_or_else_on_the_node(tmp_path, monkeypatch):
    monkeypatch.setenv(NODE_LOG_VARIABLE, str(tmp_path / "node.log"))
    assert "on its node" in save_error_at_site(ValueError("first"), tmp_path / "out")
    assert "ValueError: first" in (tmp_path / "node.log").read_text()
    write_bytes(tmp_path / "out" / "setups" / "a.json", b"{}")
    assert "errors/" in save_error_at_site(ValueError("second"), tmp_path / "out")
    [error_file] = (tmp_path / "out" / "errors").iterdir()
    assert "ValueError: second" in error_file.read_text()
