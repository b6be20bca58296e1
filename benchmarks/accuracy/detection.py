"""AP50 and AP of each view set and fusion method, on real, simulated and synthetic scanners.

python -m benchmarks.accuracy DATA [--sets NAME ...]
python -m benchmarks.accuracy DATASET --model M

DATA contains the first-trimester splits. With --model, DATASET is any labeled dataset.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from benchmarks.common.command_line import Table, add_subset_argument, create_parser
from benchmarks.common.datasets import Sample, build_annotations, load_samples
from benchmarks.common.simulated_scanners import SIMULATED_SCANNERS, pad_to_large_screen, simulate_scanner
from jobs.common.terminal import print_table
from pipeline.core.settings import FusionName, ScreenSettings
from pipeline.data.panes import locate_panes_or_whole_frame
from pipeline.data.synthetic.datasets import SCANNERS, generate_sample
from pipeline.evaluation.detection import compute_ap_samples
from pipeline.inference.fusion.methods import fuse_frame
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model
from pipeline.models.device import configure_cpu_threads
from pipeline.models.registry import open_model

_SETTINGS_BY_RUN = {
    "single": ScreenSettings(views="single"),
    "float32": ScreenSettings(views="single", precision="float32"),
    "fast": ScreenSettings(views="fast"),
    "paper": ScreenSettings(views="paper"),
}
_REAL_DATASETS = ("ge-val", "ge-test", "philips", "ge-test+philips")
_PHANTOM_PREFIX = "phantom-"
_DATASET_NAMES = [*_REAL_DATASETS, "large-screen", *SIMULATED_SCANNERS, *(_PHANTOM_PREFIX + name for name in SCANNERS)]
_PHANTOM_IMAGE_COUNT = 60
_PHANTOM_SEED = 3


def load_named_dataset(name: str, data_directory: Path, split: str) -> tuple[Model, list[Sample]]:
    """Return one of `_DATASET_NAMES` and its bundled model. Simulated datasets are derived from `split`."""
    if name.startswith(_PHANTOM_PREFIX):
        scanner_name = name.removeprefix(_PHANTOM_PREFIX)
        indices = range(_PHANTOM_IMAGE_COUNT)
        samples = [Sample(*generate_sample(scanner_name, _PHANTOM_SEED, index)) for index in indices]
        return open_model("phantom"), samples

    model = open_model("first-trimester")
    if name in _REAL_DATASETS:
        return model, [sample for part in name.split("+") for sample in load_samples(data_directory / part, model)]

    rng = np.random.default_rng(0)
    samples = load_samples(data_directory / split, model)
    if name in SIMULATED_SCANNERS:
        return model, [Sample(simulate_scanner(name, image, rng), boxes) for image, boxes in samples]
    return model, [Sample(*pad_to_large_screen(image, boxes, rng)) for image, boxes in samples]


def evaluate_runs(model: Model, samples: Sequence[Sample], run_names: Sequence[str]) -> Table:
    """Tabulate each run with each fusion method. The AP50 gain is paired against the first row."""
    annotations = build_annotations(samples, model)
    panes_by_image = [locate_panes_or_whole_frame(sample.image) for sample in samples]
    baseline = None
    table = [["run", "fusion", "views", "ms", "AP50", "AP", f"AP50 gain over {run_names[0]}"]]
    for run_name in run_names:
        settings = _SETTINGS_BY_RUN[run_name]
        predictor = Predictor.from_model(model, settings.precision)
        start_time = time.perf_counter()
        outputs_by_image = [
            predictor.detect_panes(sample.image, panes, settings.views)
            for sample, panes in zip(samples, panes_by_image, strict=True)
        ]
        mean_ms = 1000 * (time.perf_counter() - start_time) / len(samples)
        view_count = sum(len(output.views) for outputs in outputs_by_image for output in outputs)
        cost_cells = [f"{view_count / len(samples):.1f}", f"{mean_ms:.0f}"]

        # With a single view, all fusion methods give the same boxes.
        methods = [settings.fusion] if settings.views == "single" else get_args(FusionName)
        for method in methods:
            detections = [
                fuse_frame(panes, outputs, method, model.manifest)
                for panes, outputs in zip(panes_by_image, outputs_by_image, strict=True)
            ]
            ap_samples = compute_ap_samples(annotations, detections)
            baseline = baseline or ap_samples
            estimates = (ap_samples.ap50, ap_samples.ap, ap_samples.compute_ap50_gain(baseline))
            table.append([run_name, method, *cost_cells, *map(str, estimates)])
    return table


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    test_datasets = [name for name in _DATASET_NAMES if name != "ge-val"]
    parser.add_argument("--sets", nargs="+", choices=_DATASET_NAMES, default=test_datasets)
    add_subset_argument(parser, "--runs", _SETTINGS_BY_RUN)
    parser.add_argument("--split", default="ge-test", help="source of the simulated datasets; use ge-val for tuning")
    options = parser.parse_args()
    configure_cpu_threads(torch.get_num_threads())

    for name in [options.data.name] if options.model else options.sets:
        if options.model:
            model = open_model(options.model)
            samples = load_samples(options.data, model)
        else:
            model, samples = load_named_dataset(name, options.data, options.split)
        print(f"\n{name}: model {model.id}, {len(samples)} images")
        print_table(evaluate_runs(model, samples, options.runs))
