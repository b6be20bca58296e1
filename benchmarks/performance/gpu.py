"""Throughput on CUDA, and the agreement of its boxes with the CPU's.

python -m benchmarks.gpu DATASET [--model M] [--parts NAME ...]

`predictor` times `Predictor` in this process, from decoded images to each view's boxes. `screen` times the whole of
`sonofleet screen` under Ray, on copies of the dataset's images. The reference boxes are the CPU's in float32.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch

from benchmarks.common.box_comparison import BOX_COMPARISON_HEADER, compare_boxes
from benchmarks.common.command_line import Table, add_subset_argument, create_parser, format_median_and_range
from benchmarks.common.datasets import build_annotations, format_accuracy, load_samples
from benchmarks.common.input_files import replicate_files
from benchmarks.common.processes import Command, get_cpu_ids, measure_commands
from jobs.common.terminal import print_table
from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage
from pipeline.core.settings import Precision, ViewSetName, get_frame_batch_size
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model
from pipeline.models.device import configure_cpu_threads, select_device
from pipeline.models.loading import load_detector
from pipeline.models.registry import open_model
from pipeline.training.dataset import load_detection_dataset

_WITHOUT_CUDA = {"CUDA_VISIBLE_DEVICES": ""}


def measure_predictor(model: Model, options: argparse.Namespace) -> Table:
    """Time each view set without optimization, with it, and with batches across frames."""
    samples = load_samples(options.dataset, model)[: options.images]
    images = [sample.image for sample in samples]
    annotations = build_annotations(samples, model)
    cpu_predictor = Predictor(load_detector(model, torch.device("cpu")), model.manifest)
    unoptimized_detector = load_detector(model, select_device())
    default_predictor = Predictor.from_model(model)
    # Each mode is a predictor and the number of frames in each call.
    modes = {
        "float32, unbatched": (Predictor(unoptimized_detector, model.manifest, max_batch_size=0), 1),
        "optimized, unbatched": (Predictor(default_predictor.detector, model.manifest, max_batch_size=0), 1),
        "optimized, batched": (default_predictor, get_frame_batch_size(on_gpu=True)),
    }

    header = ["views", "mode", "frames/s", "speedup", "AP50", "AP", "peak GPU MB", *BOX_COMPARISON_HEADER]
    table = [[*header, "rerun max error px"]]
    for view_set in options.views:
        configure_cpu_threads(len(get_cpu_ids()))
        cpu_detections, _ = _detect_and_time(cpu_predictor, images, view_set, frames_per_call=1)
        table.append([view_set, "CPU reference", "-", "-", *format_accuracy(annotations, cpu_detections), *["-"] * 5])

        # One thread, as in a detector actor on a GPU.
        configure_cpu_threads(1)
        baseline_rate = None
        for mode, (predictor, frames_per_call) in modes.items():
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            warmup_detections, _ = _detect_and_time(predictor, images, view_set, frames_per_call)
            rates = []
            for _ in range(options.repeats):
                detections, duration_s = _detect_and_time(predictor, images, view_set, frames_per_call)
                rates.append(len(images) / duration_s)
            baseline_rate = baseline_rate or statistics.median(rates)
            table.append(
                [
                    view_set,
                    mode,
                    format_median_and_range(rates),
                    f"{statistics.median(rates) / baseline_rate:.1f}",
                    *format_accuracy(annotations, detections),
                    f"{torch.cuda.max_memory_allocated() / 1e6:.0f}",
                    *compare_boxes(cpu_detections, detections).format_cells(),
                    compare_boxes(warmup_detections, detections).format_cells()[-1],
                ]
            )
    return table


def measure_screen_command(model: Model, options: argparse.Namespace) -> Table:
    """Time `sonofleet screen` with the default views. The rate is that of the images added in a second, longer run."""
    paths = load_detection_dataset(options.dataset, model.manifest.class_names).paths[: options.images]
    table = [["precision", "images", "s", "frames/s", "peak host MB", *BOX_COMPARISON_HEADER, "same verdict"]]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        short_input = replicate_files(paths, len(paths), directory / "short")
        long_image_count = len(paths) + options.extra_images
        long_input = replicate_files(paths, long_image_count, directory / "long")

        def build_arguments(input_directory: Path, precision: Precision, output_name: str) -> list[object]:
            flags = ["--model", options.model, "--precision", precision, "--out", directory / output_name]
            return ["jobs.screen", input_directory, *flags]

        measure_commands(Command(build_arguments(short_input, "float32", "cpu"), environment=_WITHOUT_CUDA))
        cpu_detections, cpu_verdicts = _read_results(directory / "cpu", model)
        for precision in get_args(Precision):
            short_run = measure_commands(Command(build_arguments(short_input, precision, precision)))
            long_run = measure_commands(Command(build_arguments(long_input, precision, f"long-{precision}")))
            detections, verdicts = _read_results(directory / precision, model)
            same_verdict_count = sum(cpu == gpu for cpu, gpu in zip(cpu_verdicts, verdicts, strict=True))
            table.append(
                [
                    precision,
                    f"{long_image_count:,}",
                    f"{long_run.duration_s:.1f}",
                    f"{options.extra_images / (long_run.duration_s - short_run.duration_s):.1f}",
                    f"{long_run.peak_memory_mb:.0f}",
                    *compare_boxes(cpu_detections, detections).format_cells(),
                    f"{same_verdict_count} of {len(verdicts)}",
                ]
            )
    return table


def _detect_and_time(
    predictor: Predictor, images: Sequence[GrayImage], view_set: str, frames_per_call: int
) -> tuple[list[Detections], float]:
    """Return the fused detections, and the seconds before fusion. Copying boxes to the host synchronizes CUDA."""
    outputs = []
    start_time = time.perf_counter()
    for start in range(0, len(images), frames_per_call):
        outputs.extend(predictor.detect_with_tta(images[start : start + frames_per_call], view_set))
    duration_s = time.perf_counter() - start_time
    return [fuse_views(output) for output in outputs], duration_s


def _read_results(results_directory: Path, model: Model) -> tuple[list[Detections], list[str]]:
    """Return each frame's stored boxes and verdict, sorted by file name."""
    # Deferred so that the `predictor` part runs without pyarrow.
    from pipeline.results.queries import read_detections_by_frame
    from pipeline.results.store import ResultStore

    store = ResultStore(results_directory)
    rows = store.read_table("images", ["source", "frame", "verdict"]).sort_by("source").to_pylist()
    boxes_by_frame = read_detections_by_frame(store, model.manifest.class_names)
    detections = [boxes_by_frame.get((row["source"], row["frame"]), Detections.empty()) for row in rows]
    return detections, [row["verdict"] for row in rows]


_PARTS = {"predictor": measure_predictor, "screen": measure_screen_command}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="first-trimester")
    add_subset_argument(parser, "--parts", _PARTS)
    add_subset_argument(parser, "--views", get_args(ViewSetName))
    parser.add_argument("--images", type=int, help="use only the first IMAGES images")
    parser.add_argument("--repeats", type=int, default=3, help="timed passes of the `predictor` part")
    parser.add_argument("--extra-images", type=int, default=2000, help="copies added in the `screen` part's long run")
    parser.add_argument("--allow-cpu", action="store_true", help="run without CUDA, to test this benchmark")
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.allow_cpu:
        parser.error("CUDA is not available")

    model = open_model(options.model)
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device_name}, torch {torch.__version__}, {len(get_cpu_ids())} cores, model {model.id}")
    for part in options.parts:
        print(f"\n{part}", flush=True)
        print_table(_PARTS[part](model, options))
