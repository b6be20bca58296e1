"""Run a `TrainingTask` as a Ray Train job.

Ray Train schedules the workers and restarts them. Checkpoints, progress and the result go
through the `CheckpointDirectory` instead of Ray, so they stay at the site.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train import TrainingFailedError
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.exceptions import WorkerGroupError

from actors.runtime.resources import (
    get_current_node_id,
    get_free_nodes,
    get_node_selector,
    get_site_selector,
    require_node_at_site,
)
from actors.training.config import WorkerConfig
from actors.training.process_group import DeferredTorchConfig, join_process_group
from pipeline.core.errors import WorkerError
from pipeline.fleet.placement import Slot, plan_workers
from pipeline.models.artifact import Model, read_model
from pipeline.models.device import configure_cpu_threads
from pipeline.storage.site_log import configure_logging, save_error_at_site
from pipeline.training.checkpoint_directory import CheckpointDirectory
from pipeline.training.progress import STEP_KEY, ProgressMonitor, StepMetrics
from pipeline.training.task import TrainingTask
from pipeline.training.worker import run_worker

logger = logging.getLogger(__name__)

# `ray.train.report` blocks until the controller's next poll, so reporting every step would stall the workers.
_REPORT_INTERVAL_STEPS = 50
_MAX_WORKER_RESTARTS = 3


def run_training(
    task: TrainingTask[Any],
    checkpoint_root: Path,
    worker_config: WorkerConfig,
    monitor_progress: ProgressMonitor | None = None,
) -> Model:
    """Run `task` on the connected Ray cluster, or resume it if `checkpoint_root` holds its checkpoint.

    Raises:
        SonofleetError: The task raised it on a worker.
        WorkerError: The workers crashed on every restart. The checkpoint is kept.
    """
    directory = CheckpointDirectory(checkpoint_root / task.fingerprint)
    directory.path.mkdir(exist_ok=True)
    directory.error_path.unlink(missing_ok=True)
    if not directory.has_result():
        directory.progress_path.write_bytes(b"")
        is_resuming = directory.checkpoint_path.exists()
        step_count = task.schedule.step_count
        with monitor_progress(directory.progress_path, step_count, is_resuming) if monitor_progress else nullcontext():
            _run_ray_train_job(task, directory, worker_config)

    task_error = directory.read_error()
    if task_error is not None:
        raise task_error
    return read_model(directory.result_directory)


def _run_ray_train_job(task: TrainingTask[Any], directory: CheckpointDirectory, worker_config: WorkerConfig) -> None:
    # Ray Train starts its controller on this node.
    require_node_at_site(worker_config.site_label)
    scaling_config, slot = _plan_scaling(worker_config, task.schedule.batch_size)
    # The task names files, and Ray Train publishes a run's configuration to the head node, so pass it by reference.
    task_ref = ray.put(task)

    def run_train_loop() -> None:
        _run_worker_process(lambda: ray.get(task_ref), directory, slot.thread_count)

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    trainer = TorchTrainer(
        run_train_loop,
        torch_config=DeferredTorchConfig(),
        scaling_config=scaling_config,
        run_config=RunConfig(  # type: ignore[arg-type]
            storage_path=str(directory.path / "ray"),
            failure_config=FailureConfig(max_failures=_MAX_WORKER_RESTARTS, controller_failure_limit=1),
        ),
    )
    try:
        _run_in_daemon_thread(trainer.fit)
    except TrainingFailedError as error:
        logger.warning("The Ray Train job failed", exc_info=True)
        raise WorkerError(
            f"the training workers failed repeatedly ({_describe_failure(error)}); rerun the same command to resume"
        ) from None


def _plan_scaling(worker_config: WorkerConfig, batch_size: int) -> tuple[ScalingConfig, Slot]:
    """Choose the workers' count, resources and nodes. Returns Ray's configuration and one worker's resources."""
    nodes = get_free_nodes(worker_config.site_label)
    label_selector = get_site_selector(worker_config.site_label)
    if not worker_config.has_shared_storage:
        local_nodes = [node for node in nodes if node.id == get_current_node_id() and node.cpu_count]
        if local_nodes:
            nodes = local_nodes
            label_selector = get_node_selector()

    worker_count, slot = plan_workers(nodes, worker_config.worker_count, batch_size)
    resources: dict[str, float] = {"CPU": slot.cpus}
    if slot.gpus:
        resources["GPU"] = slot.gpus
    scaling_config = ScalingConfig(
        num_workers=worker_count, use_gpu=bool(slot.gpus), resources_per_worker=resources, label_selector=label_selector
    )
    return scaling_config, slot


def _run_worker_process(
    load_task: Callable[[], TrainingTask[Any]], directory: CheckpointDirectory, thread_count: int
) -> None:
    """Run on each worker. Any exception becomes a `WorkerError`, whose text may reach the cluster's logs."""
    configure_logging()
    if not directory.path.is_dir():
        raise WorkerError("the checkpoint directory is not visible on a worker's node")
    configure_cpu_threads(thread_count)
    try:
        with join_process_group(directory.path, get_device()):
            run_worker(load_task(), directory, get_device(), _report_metrics)
        return
    except Exception as error:
        public_message = f"{type(error).__name__}; {save_error_at_site(error)}"
    # Raised outside the handler, because the original exception would otherwise travel along as `__context__`.
    raise WorkerError(public_message)


def _report_metrics(metrics: StepMetrics) -> None:
    if metrics[STEP_KEY] % _REPORT_INTERVAL_STEPS == 0:
        ray.train.report(metrics)


def _describe_failure(error: TrainingFailedError) -> str:
    """List the distinct causes in text that may leave the site: a `WorkerError`'s message, or an exception's type."""
    worker_errors = error.worker_failures.values() if isinstance(error, WorkerGroupError) else ()
    causes = {str(cause) if isinstance(cause, WorkerError) else type(cause).__name__ for cause in worker_errors}
    return ", ".join(sorted(causes)) or type(error).__name__


def _run_in_daemon_thread(function: Callable[[], object]) -> None:
    """Call `function` in another thread, wait for it, and propagate its exception.

    On the main thread, Ray Train installs a SIGINT handler that exits with status 0. An executor's thread would not
    do either, because the interpreter waits for it at exit.
    """
    future: Future[object] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    future.result()
