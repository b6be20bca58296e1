"""Accuracy of the standard-plane verdicts, and false-alarm and detection rates of the drift alerts.

python -m benchmarks.planes DATA [--fit OUTPUT]

DATA contains the first-trimester splits. Sorted by name, the even rows of `ge-planes` are for fitting and the odd rows
for testing. --fit refits the model's quality score and saves the model to a new directory.
"""

from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.common.command_line import Table, create_parser
from benchmarks.common.simulated_scanners import SIMULATED_SCANNERS, simulate_scanner
from jobs.common.terminal import print_table
from pipeline.core.records import FrameResult
from pipeline.data.decoders.dispatch import read_image
from pipeline.evaluation.classification import evaluate_planes
from pipeline.models.artifact import save_model
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_model
from pipeline.results.drift import detect_drift
from pipeline.results.schema import IMAGES_SCHEMA
from pipeline.screening.local import LocalScreener
from pipeline.training.dataset import PlaneDataset, load_plane_dataset
from pipeline.training.quality import attach_quality_model

type _Day = list[FrameResult]
"""One scanner's results of one date. Each frame counts as a study."""

_STUDIES_PER_DAY = 15
_BASELINE_DAY_COUNT = 14
_STABLE_DAY_COUNT = 200
_SHIFTED_DAY_COUNT = 2
_SHIFTED_IMAGE_COUNT = 60
_TRIAL_COUNT = 20
_FIRST_DATE = date(2025, 1, 1)


def format_verdict_metrics(is_standard: Sequence[bool], results: Sequence[FrameResult]) -> list[str]:
    """Return the cells: images, review count, AUC, sensitivity, specificity and calibration error."""
    quality_scores = [result.require_assessment().quality for result in results]
    verdicts = [result.require_assessment().verdict for result in results]
    metrics = evaluate_planes(is_standard, quality_scores, verdicts)
    rates = (metrics.auc, metrics.sensitivity, metrics.specificity, metrics.calibration_error)
    return [str(metrics.image_count), str(metrics.review_count), *(f"{rate:.3f}" for rate in rates)]


def count_drift_alerts(days: Sequence[_Day]) -> int:
    """Return the number of alerts on the last of these consecutive days."""
    rows = [
        {
            "source": f"{day_index}/{study_index}",
            "study": f"{day_index}/{study_index}",
            "date": _FIRST_DATE + timedelta(days=day_index),
            "best": True,
            "best_of_plane": True,
            "scanner": "scanner",
            "model": "model",
            "screened_at": day_index,
            "confidence": result.require_assessment().confidence,
            "brightness": result.frame.brightness,
            "grain": result.frame.noise_level,
        }
        for day_index, day in enumerate(days)
        for study_index, result in enumerate(day)
    ]
    return len(detect_drift(pa.Table.from_pylist(rows, IMAGES_SCHEMA)))


def evaluate_drift_alerts(screener: LocalScreener, paths: Sequence[Path], baseline: Sequence[FrameResult]) -> Table:
    """Simulate days by sampling from `baseline` (the results for `paths`), then from each simulated scanner."""
    rng = np.random.default_rng(0)

    def sample_days(population: Sequence[FrameResult], day_count: int) -> list[_Day]:
        return [
            [population[int(index)] for index in rng.choice(len(population), _STUDIES_PER_DAY, replace=False)]
            for _ in range(day_count)
        ]

    stable_days = sample_days(baseline, _BASELINE_DAY_COUNT + _STABLE_DAY_COUNT)
    last_indices = range(_BASELINE_DAY_COUNT, len(stable_days))
    false_alert_count = sum(count_drift_alerts(stable_days[: index + 1]) for index in last_indices)
    table = [["scenario", "alerts"], ["no change", f"{false_alert_count} of {_STABLE_DAY_COUNT} days"]]

    for scanner_name in SIMULATED_SCANNERS:
        shifted_images = (
            simulate_scanner(scanner_name, read_image(path), rng) for path in paths[:_SHIFTED_IMAGE_COUNT]
        )
        shifted = [screener.screen_image(image) for image in shifted_images]
        alert_count = 0
        for _ in range(_TRIAL_COUNT):
            days = sample_days(baseline, _BASELINE_DAY_COUNT) + sample_days(shifted, _SHIFTED_DAY_COUNT)
            alert_count += count_drift_alerts(days)
        table.append([f"second day after a change to '{scanner_name}'", f"{alert_count} of {_TRIAL_COUNT} trials"])
    return table


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="first-trimester")
    parser.add_argument("--fit", type=Path, metavar="OUTPUT")
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    model = open_model(options.model)
    source_dataset = load_plane_dataset(options.data / "ge-planes")
    sorted_labels = sorted(source_dataset.is_standard.items())
    if options.fit:
        fitting_dataset = PlaneDataset(source_dataset.labels_path, dict(sorted_labels[::2]))
        save_model(attach_quality_model(model, fitting_dataset), options.fit)
        return

    screener = LocalScreener.from_model(model)
    test_labels = dict(sorted_labels[1::2])
    test_results = [screener.screen_image(read_image(path)) for path in test_labels]
    external_labels = load_plane_dataset(options.data / "longhua").is_standard
    external_results = [screener.screen_image(read_image(path)) for path in external_labels]
    print_table(
        [
            ["dataset", "images", "review", "AUC", "sensitivity", "specificity", "calibration error"],
            ["ge-planes, odd rows", *format_verdict_metrics(list(test_labels.values()), test_results)],
            ["longhua", *format_verdict_metrics(list(external_labels.values()), external_results)],
        ]
    )
    print(flush=True)
    print_table(evaluate_drift_alerts(screener, list(test_labels), test_results))
