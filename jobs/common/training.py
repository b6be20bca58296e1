"""The flags and the terminal output that `train`, `adapt` and `demo` share."""

import argparse
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.training.config import WorkerConfig
from jobs.common.arguments import add_cluster_arguments, make_int_parser, parse_local_path, parse_location_argument
from jobs.common.terminal import create_progress_bar, print_table
from pipeline.models.provenance import Schedule
from pipeline.training.progress import (
    STEP_KEY,
    VALIDATION_ACCURACY_KEY,
    VALIDATION_AP50_KEY,
    VALIDATION_AP_KEY,
    VALIDATION_MACRO_F1_KEY,
    ProgressReader,
)

if TYPE_CHECKING:
    from actors.training.adaptation_result import AdaptationResult

_MAX_STEP_COUNT = 10**7
_MAX_SEED = 2**32
_MAX_WORKER_COUNT = 64
_PROGRESS_POLL_INTERVAL_S = 0.5
_VALIDATION_TITLES = {
    VALIDATION_AP50_KEY: "AP50",
    VALIDATION_AP_KEY: "AP",
    VALIDATION_ACCURACY_KEY: "accuracy",
    VALIDATION_MACRO_F1_KEY: "macro F1",
}


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--val`, `--steps`, `--seed`, `--workers`, `--work` and the cluster flags."""
    parser.add_argument(
        "--val", type=parse_location_argument, metavar="DATA", help="labelled images to measure accuracy on"
    )
    parser.add_argument(
        "--steps", type=make_int_parser(1, _MAX_STEP_COUNT), metavar="N", help="training steps (default: the recipe's)"
    )
    parser.add_argument(
        "--seed", type=make_int_parser(0, _MAX_SEED), default=0, metavar="N", help="random seed (default: 0)"
    )
    parser.add_argument(
        "--workers",
        type=make_int_parser(1, _MAX_WORKER_COUNT),
        metavar="N",
        help="data-parallel workers that split each batch (default: one per GPU, or one)",
    )
    parser.add_argument(
        "--work",
        type=parse_local_path,
        metavar="DIR",
        help="checkpoint directory; give one on shared storage to use more than this node",
    )
    add_cluster_arguments(parser)


def resolve_schedule(recipe_schedule: Schedule, options: argparse.Namespace) -> Schedule:
    """Apply `--steps` and `--seed` to a recipe's schedule.

    Raises:
        argparse.ArgumentTypeError: `--workers` exceeds the batch size.
    """
    if options.workers is not None and options.workers > recipe_schedule.batch_size:
        raise argparse.ArgumentTypeError(
            f"--workers must be at most the batch size of {recipe_schedule.batch_size}, got {options.workers}"
        )
    step_count = options.steps or recipe_schedule.step_count
    return recipe_schedule.model_copy(update={"step_count": step_count, "seed": options.seed})


def build_worker_config(options: argparse.Namespace) -> WorkerConfig:
    """Build the placement settings from `--workers`, `--site` and `--work`."""
    return WorkerConfig(options.workers, options.site, has_shared_storage=options.work is not None)


@contextmanager
def show_training_progress(progress_path: Path, total_steps: int, is_resuming: bool) -> Iterator[None]:
    """A `ProgressMonitor` that displays a progress bar and the validation results until exit."""
    if is_resuming:
        print("Resuming from the last checkpoint", flush=True)
    stop_event = threading.Event()
    thread = threading.Thread(target=_poll_progress, args=(progress_path, total_steps, stop_event), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _poll_progress(progress_path: Path, total_steps: int, stop_event: threading.Event) -> None:
    reader = ProgressReader(progress_path)
    # The bar is created at the first step, because a resumed run does not start at 0.
    progress_bar = None
    is_stopped = False
    while not is_stopped:
        is_stopped = stop_event.wait(_PROGRESS_POLL_INTERVAL_S)
        for metrics in reader.read_new_steps():
            step = int(metrics[STEP_KEY])
            if progress_bar is None:
                progress_bar = create_progress_bar(total_steps, "step", initial=step - 1)
            progress_bar.update(step - progress_bar.n)
            results = [f"{title} {metrics[key]}" for key, title in _VALIDATION_TITLES.items() if key in metrics]
            if results:
                progress_bar.write(f"step {step}: validation {', '.join(results)}")
    if progress_bar is not None:
        progress_bar.close()


def print_gate_decision(result: "AdaptationResult[Any]") -> None:
    """Print the gate's metrics for parent and candidate, and its decision."""
    decision = result.gate_decision
    rows = [("", "parent", "candidate")]
    for name, (parent_value, candidate_value) in decision.metrics.items():
        rows.append((name, f"{parent_value:.2f}", f"{candidate_value:.2f}"))
    print_table(rows)
    if decision.accepted:
        print(f"The gate accepted the {result.record.stage} candidate: {decision.reason}.")
    else:
        print(f"The gate rejected the candidate: {decision.reason}. The parent is kept.")
