"""One worker's part of a resumable run. It does not depend on Ray.

Rank 0 writes every file of the `CheckpointDirectory` except the error, which any rank may write.
"""

import io
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from pipeline.core.errors import SonofleetError
from pipeline.models.artifact import save_model
from pipeline.storage.local import write_atomically
from pipeline.training import distributed
from pipeline.training.checkpoint_directory import CheckpointDirectory, InitialState
from pipeline.training.progress import NOT_FINITE_KEY, StepMetrics, serialize_history
from pipeline.training.task import TrainingTask
from pipeline.training.trainer import Trainable, Trainer

logger = logging.getLogger(__name__)

_FIRST_CHECKPOINT_DELAY_S = 2
_MIN_CHECKPOINT_INTERVAL_S = 15
# Large models are checkpointed less often, so that saving takes at most this fraction of the run.
_MAX_CHECKPOINT_TIME_FRACTION = 0.03


def run_worker[ModelT: Trainable](
    task: TrainingTask[ModelT],
    directory: CheckpointDirectory,
    device: torch.device,
    on_step: Callable[[StepMetrics], None],
) -> None:
    """Run or resume `task`, and leave either its result or its error in `directory`.

    A `SonofleetError` is stored instead of raised: an exception would be retried, and its text would reach the
    cluster's logs.

    Args:
        task: The same task on every worker.
        directory: Must exist, and be visible to every worker.
        device: This worker's device.
        on_step: Called on every worker after each step.
    """
    is_main_worker = distributed.get_rank() == 0
    if is_main_worker and not InitialState.is_saved(directory.initial_state_directory):
        try:
            task.prepare_initial_state(device).save(directory.initial_state_directory)
        except SonofleetError as error:
            directory.save_error(error)
    distributed.synchronize_workers()
    if directory.error_path.exists():
        return

    try:
        initial_state = InitialState.from_directory(directory.initial_state_directory)
        trainer = _restore_trainer(task, initial_state, directory.checkpoint_path, device)
        # Rank 0 must not replace the checkpoint before every worker has read it.
        distributed.synchronize_workers()
        if is_main_worker:
            _run_main_worker(task, initial_state, trainer, directory, on_step)
        else:
            for metrics in trainer.run_steps():
                on_step(metrics)
    except SonofleetError as error:
        directory.save_error(error)


def _restore_trainer[ModelT: Trainable](
    task: TrainingTask[ModelT], initial_state: InitialState, checkpoint_path: Path, device: torch.device
) -> Trainer[ModelT]:
    # The objective's auxiliary modules must start with the same weights on every worker.
    torch.manual_seed(task.schedule.seed)
    trainer = task.create_trainer(initial_state, device)
    if checkpoint_path.exists():
        trainer.load_state_dict(torch.load(checkpoint_path, map_location="cpu", weights_only=True))
    return trainer


def _run_main_worker[ModelT: Trainable](
    task: TrainingTask[ModelT],
    initial_state: InitialState,
    trainer: Trainer[ModelT],
    directory: CheckpointDirectory,
    on_step: Callable[[StepMetrics], None],
) -> None:
    logger.info("Training from step %d of %d in %s", trainer.step, task.schedule.step_count, directory.path)
    checkpointer = _PeriodicCheckpointer(directory.checkpoint_path)
    with directory.progress_path.open("ab", buffering=0) as progress_file:
        for metrics in trainer.run_steps():
            metrics.update(task.compute_validation_metrics(initial_state, trainer))
            progress_file.write(serialize_history([metrics]))
            # The count of consecutive skipped steps is not checkpointed, so a checkpoint must follow a finite step.
            if NOT_FINITE_KEY not in metrics:
                checkpointer.save_if_due(trainer)
            on_step(metrics)

    model = task.finalize_model(initial_state, trainer)
    model = replace(model, history=serialize_history(trainer.history))
    save_model(model, directory.result_directory)
    logger.info("Finished training model %s", model.id)


class _PeriodicCheckpointer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._next_save_time = time.monotonic() + _FIRST_CHECKPOINT_DELAY_S

    def save_if_due[ModelT: Trainable](self, trainer: Trainer[ModelT]) -> None:
        start_time = time.monotonic()
        if start_time <= self._next_save_time:
            return
        buffer = io.BytesIO()
        torch.save(trainer.state_dict(), buffer)
        write_atomically(self._path, buffer.getvalue())
        save_duration_s = time.monotonic() - start_time
        interval_s = max(_MIN_CHECKPOINT_INTERVAL_S, save_duration_s / _MAX_CHECKPOINT_TIME_FRACTION)
        self._next_save_time = start_time + interval_s
