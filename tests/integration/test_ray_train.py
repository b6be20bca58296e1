"""Ray Train jobs, observed from inside their workers."""

import json
import os
import subprocess
import sys

import pytest

from pipeline.storage.site_log import NODE_LOG_VARIABLE
from tests.support.ray_cluster import make_node_options, start_cluster

pytestmark = [pytest.mark.ray, pytest.mark.slow]

INSTRUMENTED_DRIVER = """
import hashlib, json, os, sys
from collections import Counter
from pathlib import Path
from actors.runtime.cluster import connect_to_ray

address = sys.argv[1]
image_directory = Path(sys.argv[2])
checkpoint_root = Path(sys.argv[3])
with connect_to_ray(address):
    import ray
    from actors.training.config import WorkerConfig
    from actors.training.ray_train import run_training
    from pipeline.models.loading import serialize_weights
    from pipeline.models.provenance import AdaptationConfig, Schedule
    from pipeline.models.registry import open_model
    from pipeline.training.adaptation.split import ImageSplit
    from pipeline.training.adaptation.task import AdaptationTask
    from pipeline.training.distributed import get_rank

    class InstrumentedTask(AdaptationTask):
        def create_trainer(self, initial_state, device):
            trainer = super().create_trainer(initial_state, device)
            run_steps = trainer.run_steps

            def run_and_record_steps():
                for metrics in run_steps():
                    teacher_hash = hashlib.sha256(serialize_weights(trainer.teacher, full_precision=True)).hexdigest()
                    site = ray.get_runtime_context().get_node_labels()["site"]
                    record = json.dumps({"site": site, "teacher_hash": teacher_hash})
                    (checkpoint_root / f"step-{trainer.step}-rank-{get_rank()}").write_text(record)
                    if get_rank() == 1 and trainer.step == 2 and not (checkpoint_root / "crashed").exists():
                        (checkpoint_root / "crashed").touch()
                        os._exit(1)
                    yield metrics

            trainer.run_steps = run_and_record_steps
            return trainer

    paths = tuple(sorted(image_directory.iterdir())) * 2
    config = AdaptationConfig(schedule=Schedule(step_count=3, batch_size=4, learning_rate=1e-3), calibrate=False)
    task = InstrumentedTask(open_model("phantom"), ImageSplit(paths, paths[:2], Counter()), config)
    run_training(task, checkpoint_root, WorkerConfig(2, "north", has_shared_storage=True))
"""

FAILING_DRIVER = """
import sys
from pathlib import Path
from actors.runtime.cluster import connect_to_ray
from pipeline.core.errors import WorkerError

with connect_to_ray():
    from actors.training.config import WorkerConfig
    from actors.training.ray_train import run_training
    from pipeline.models.provenance import Schedule

    class FailingTask:
        schedule = Schedule(step_count=1, batch_size=1, learning_rate=1e-3)
        fingerprint = "failing"

        def prepare_initial_state(self, device):
            raise KeyError("patient-name.dcm")

    try:
        run_training(FailingTask(), Path(sys.argv[1]), WorkerConfig())
    except WorkerError as error:
        print(error.public_message)
"""


def test_workers_stay_at_site_share_one_teacher_and_survive_crash(synthetic_dataset, tmp_path):
    nodes = [make_node_options("north"), make_node_options("north"), make_node_options("south", cpu_count=8)]
    with start_cluster(*nodes) as cluster:
        command = [sys.executable, "-c", INSTRUMENTED_DRIVER, cluster.address, synthetic_dataset / "images", tmp_path]
        subprocess.run(command, check=True, timeout=600)

    def read_records(rank):
        return [json.loads((tmp_path / f"step-{step}-rank-{rank}").read_text()) for step in (1, 2, 3)]

    records = read_records(rank=0)
    assert records == read_records(rank=1)
    assert {record["site"] for record in records} == {"north"}
    assert len({record["teacher_hash"] for record in records}) == 3
    assert (tmp_path / "crashed").exists()
    assert list(tmp_path.glob("*/result/manifest.json"))


def test_worker_exception_is_reported_by_type_and_its_text_stays_in_node_log(tmp_path):
    node_log = tmp_path / "errors.log"
    result = subprocess.run(
        [sys.executable, "-c", FAILING_DRIVER, tmp_path],
        env=os.environ | {NODE_LOG_VARIABLE: str(node_log)},
        capture_output=True,
        text=True,
        check=True,
        timeout=600,
    )
    assert "the training workers failed repeatedly (KeyError; details in" in result.stdout
    assert "patient-name" not in result.stdout + result.stderr
    assert "patient-name.dcm" in node_log.read_text()
