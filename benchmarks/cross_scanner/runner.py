"""Every method on every scanner that its model was not trained on: AP50, AP, paired intervals and time.

python -m benchmarks.cross_scanner DATA --work DIR [--transfers NAME ...] [--methods NAME ...] [--jobs N]

A transfer may also be MODEL:DATASET, a model and a labeled dataset from another scanner. Finished experiments are
cached in DIR.
"""

import argparse
import functools
import hashlib
import multiprocessing
import pickle
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.common.command_line import create_parser
from benchmarks.common.simulated_scanners import SIMULATED_SCANNERS
from benchmarks.cross_scanner.adaptation_methods import (
    ADAPTATION_METHODS,
    BATCH_NORM,
    GATE_TEST_OVERRIDES,
    adapt_model,
)
from benchmarks.cross_scanner.fusion_methods import TTA_METHODS, create_policy, get_fusion_functions
from benchmarks.cross_scanner.results import (
    SINGLE_VIEW,
    MethodResult,
    TransferResults,
    build_summary_table,
    merge_results,
)
from benchmarks.cross_scanner.transfers import DEFAULT_TRANSFERS, Fold, load_transfer
from jobs.common.terminal import print_table
from pipeline.core.detections import Detections
from pipeline.core.geometry import crop_image
from pipeline.data.annotations.types import AnnotationSet
from pipeline.inference.fusion.methods import fuse_frame
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model
from pipeline.models.device import configure_cpu_threads
from pipeline.storage.local import write_atomically
from pipeline.training.dataset import DetectionDataset

type _ResultsByRow = dict[str, MethodResult]

_DETERMINISTIC_METHODS = (*TTA_METHODS, BATCH_NORM)
_load_transfer_once = functools.cache(load_transfer)


@dataclass(frozen=True)
class Experiment:
    """The unit of work of a worker process, and the key of the cache."""

    transfer: str
    method: str
    seed: int
    split: str


def evaluate_tta_method(model: Model, dataset: DetectionDataset, tta_method: str) -> _ResultsByRow:
    """Run one of `TTA_METHODS` once, and apply each of its fusion functions. The time excludes fusion."""
    predictor = Predictor.from_model(model)
    fusion_functions = get_fusion_functions(tta_method)
    detections_by_row: dict[str, list[Detections]] = defaultdict(list)
    duration_s = 0.0
    for index, panes in enumerate(dataset.panes):
        image, _ = dataset[index]
        start_time = time.perf_counter()
        crops = [crop_image(image, pane) for pane in panes]
        policies = [create_policy(tta_method, crop.shape, model.manifest) for crop in crops]
        pane_outputs = predictor.run_policies(crops, policies)
        duration_s += time.perf_counter() - start_time
        for row_name, fusion_function in fusion_functions.items():
            detections_by_row[row_name].append(fuse_frame(panes, pane_outputs, fusion_function))
    ms_per_image = 1000 * duration_s / len(dataset)
    return {row_name: MethodResult(detections, ms_per_image) for row_name, detections in detections_by_row.items()}


def evaluate_adaptation_method(parent: Model, fold: Fold, method: str, seed: int) -> _ResultsByRow:
    """Adapt, then evaluate the model that the gate selects, and the candidate regardless of the gate."""
    start_time = time.monotonic()
    candidate = adapt_model(method, parent, fold, seed)
    adaptation_s = time.monotonic() - start_time

    selected_model = candidate.model if candidate.is_accepted else parent
    results = evaluate_tta_method(selected_model, fold.test_dataset, "single")
    results |= evaluate_tta_method(selected_model, fold.test_dataset, "fast")
    if candidate.is_accepted:
        results["ungated"] = results[SINGLE_VIEW]
    else:
        results["ungated"] = evaluate_tta_method(candidate.model, fold.test_dataset, "single")[SINGLE_VIEW]
    return {
        f"{method}, {row_name}": replace(result, adaptation_s=adaptation_s, acceptance_rate=candidate.is_accepted)
        for row_name, result in results.items()
    }


def run_experiment(
    experiment: Experiment, data_directory: Path, cache_directory: Path
) -> tuple[AnnotationSet, _ResultsByRow]:
    """Return the ground truth and the results, both concatenated over the transfer's folds."""
    transfer = _load_transfer_once(experiment.transfer, data_directory, cache_directory, experiment.split)
    method = experiment.method
    if method in TTA_METHODS:
        fold_results = [evaluate_tta_method(transfer.model, fold.test_dataset, method) for fold in transfer.folds]
    else:
        fold_results = [
            evaluate_adaptation_method(transfer.model, fold, method, experiment.seed) for fold in transfer.folds
        ]
    results = {name: merge_results([by_row[name] for by_row in fold_results]) for name in fold_results[0]}

    if transfer.source_dataset is not None and method in ("single", "fast"):
        for row_name, result in evaluate_tta_method(transfer.model, transfer.source_dataset, method).items():
            results[f"source scanner, {row_name}"] = result

    images = tuple(image for fold in transfer.folds for image in fold.test_dataset.annotations.images)
    return replace(transfer.folds[0].test_dataset.annotations, images=images), results


def cache_experiment(experiment: Experiment, data_directory: Path, cache_directory: Path) -> Path:
    """Run the experiment unless it is cached. Returns the path of `run_experiment`'s pickled result."""
    path = cache_directory / "experiments" / hashlib.sha256(repr(experiment).encode()).hexdigest()[:16]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, pickle.dumps(run_experiment(experiment, data_directory, cache_directory)))
    return path


def _list_experiments(options: argparse.Namespace) -> list[Experiment]:
    # Every table needs the single view as its baseline.
    methods = dict.fromkeys(["single", *options.methods])
    experiments = []
    for seed in range(options.seeds):
        for method in methods:
            if seed == 0 or method not in _DETERMINISTIC_METHODS:
                experiments += [Experiment(transfer, method, seed, options.split) for transfer in options.transfers]
    return experiments


def _collect_results(experiments: Sequence[Experiment], result_paths: Sequence[Path]) -> dict[str, TransferResults]:
    results_by_transfer: dict[str, TransferResults] = {}
    for experiment, path in zip(experiments, result_paths, strict=True):
        annotations, results = pickle.loads(path.read_bytes())
        transfer_results = results_by_transfer.setdefault(experiment.transfer, TransferResults(annotations, {}))
        for row_name, result in results.items():
            transfer_results.results_by_row.setdefault(row_name, []).append(result)
    return results_by_transfer


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="cache directory; use a new one if the code changes")
    parser.add_argument(
        "--transfers", nargs="+", default=DEFAULT_TRANSFERS, help=f"also: {', '.join(SIMULATED_SCANNERS)}"
    )
    all_methods = [*TTA_METHODS, *ADAPTATION_METHODS]
    parser.add_argument("--methods", nargs="+", default=all_methods, help=f"also: {', '.join(GATE_TEST_OVERRIDES)}")
    parser.add_argument("--split", default="ge-test", help="test split of simulated scanners; use ge-val for tuning")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="concurrent experiments, which affect each other's times")
    options = parser.parse_args()

    experiments = _list_experiments(options)
    thread_count = max(1, torch.get_num_threads() // options.jobs)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, configure_cpu_threads, (thread_count,)) as executor:
        worker = functools.partial(cache_experiment, data_directory=options.data, cache_directory=options.work)
        result_paths = list(executor.map(worker, experiments))

    results_by_transfer = _collect_results(experiments, result_paths)
    for name, results in results_by_transfer.items():
        print(f"\n{name}: {len(results.annotations.images)} images")
        print_table(results.build_table())
    print("\nAP50 by transfer")
    print_table(build_summary_table(results_by_transfer))
