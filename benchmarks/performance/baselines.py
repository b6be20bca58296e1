"""sonofleet against detectron2, a plain torchvision loop and ensemble-boxes, on the same images and cores.

python -m benchmarks.peers DATASET [--small MODEL] [--parts NAME ...]

The parts `small`, `formats` and `resnet50` need detectron2 and MODEL, a model trained with `--recipe resnet18-fpn` on
images like those of DATASET. `bundled` and `fusion` need ensemble-boxes.
"""

import os
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common.command_line import Table, add_subset_argument, create_parser
from benchmarks.common.datasets import Sample, build_annotations, load_samples
from benchmarks.common.interleaved_timing import compare_methods
from benchmarks.performance.baseline_methods import (
    CPU,
    Method,
    create_detectron2_method,
    create_same_views_method,
    create_sonofleet_method,
    create_torchvision_method,
    fuse_with_ensemble_boxes,
)
from jobs.common.terminal import print_table
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model
from pipeline.models.device import ONEDNN_CACHE_VARIABLES, configure_cpu_threads, select_inference_dtype
from pipeline.models.loading import build_detector, load_detector, serialize_weights
from pipeline.models.registry import open_model
from pipeline.training.recipes import RECIPES

_RESNET50_IMAGE_COUNT = 2
_RESIDUAL_BRANCH_GAIN = 0.1
_MATRIX_SIZE = 2048
_FLOPS_REPEAT_COUNT = 10
_ONEDNN_CACHE_CAPACITY = 65536


def compare_with_detectron2(samples: Sequence[Sample], model: Model) -> Table:
    """The same weights and views, and sonofleet's default views."""
    methods = _create_same_views_methods(model) | {"sonofleet, default": create_sonofleet_method(model, "fast")}
    return _compare_on_samples(methods, samples, model)


def compare_number_formats(samples: Sequence[Sample], model: Model) -> Table:
    """How much of the speedup over detectron2 is due to reduced precision."""
    methods = {
        "detectron2 TTA, batch 1": create_detectron2_method(model, batch_size=1),
        "detectron2 TTA, channels-last and autocast": create_detectron2_method(model, batch_size=1, optimize=True),
        "sonofleet, same views, float32": create_same_views_method(model, "float32"),
        "sonofleet, default, float32": create_sonofleet_method(model, "fast", "float32"),
    }
    return _compare_on_samples(methods, samples, model)


def compare_on_resnet50(samples: Sequence[Sample], model: Model) -> Table:
    """The paper's architecture. Its weights are random, so only fixed views can be timed."""
    recipe = RECIPES["resnet50-fpn"]
    manifest = model.manifest.model_copy(
        update={"architecture": recipe.architecture, "preprocessing": recipe.preprocessing}
    )
    torch.manual_seed(0)
    detector = build_detector(manifest)
    # Otherwise activations grow from block to block until the proposals are degenerate.
    for name, tensor in detector.network.state_dict().items():
        if name.endswith("conv3.norm.weight"):
            tensor.fill_(_RESIDUAL_BRANCH_GAIN)
    methods = _create_same_views_methods(Model(manifest, serialize_weights(detector)))
    images = [sample.image for sample in samples[:_RESNET50_IMAGE_COUNT]]
    # An image takes about a minute, so a warm-up would be costly and would make no difference.
    return compare_methods(methods, images, annotations=None, warm_up=False)


def compare_with_torchvision(samples: Sequence[Sample], model: Model) -> Table:
    """The bundled model with the paper's views, in a plain loop, and with the default views."""
    methods = {
        "sonofleet, --views paper": create_sonofleet_method(model, "paper"),
        "torchvision loop": create_torchvision_method(model),
        "sonofleet, default": create_sonofleet_method(model, "fast"),
    }
    return _compare_on_samples(methods, samples, model)


def compare_fusion_methods(samples: Sequence[Sample], model: Model) -> Table:
    """Fusion alone, on the same per-view detections."""
    images = [sample.image for sample in samples]
    outputs = Predictor.from_model(model).detect_with_tta(images, "paper")
    methods = {
        "ensemble-boxes WBF": lambda index: fuse_with_ensemble_boxes(outputs[index].detections, images[index].shape),
        "T³A": lambda index: fuse_views(outputs[index]),
    }
    return compare_methods(methods, range(len(images)), build_annotations(samples, model))


def compare_with_peak_flops(samples: Sequence[Sample], model: Model) -> Table:
    """The FLOP rate of one view, from image to boxes, against that of a large matrix multiplication."""
    # FlopCounterMode does not count the int8 convolutions.
    dtype = torch.bfloat16 if select_inference_dtype(CPU) == torch.bfloat16 else torch.float32
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE).to(dtype)
    peak_gflops = _measure_gflops(partial(torch.mm, matrix, matrix))

    detector = load_detector(model, CPU)
    detector.optimize_for_inference(dtype)
    predictor = Predictor(detector, model.manifest)
    view_gflops = _measure_gflops(partial(predictor.detect_with_tta, [samples[0].image], "single"))
    return [
        ["matrix multiplication GFLOP/s", "single view GFLOP/s", "utilization"],
        [f"{peak_gflops:.0f}", f"{view_gflops:.0f}", f"{view_gflops / peak_gflops:.0%}"],
    ]


def _create_same_views_methods(model: Model) -> dict[str, Method]:
    return {
        "detectron2 TTA, batch 1": create_detectron2_method(model, batch_size=1),
        "detectron2 TTA, batch 2": create_detectron2_method(model, batch_size=2),
        "sonofleet, same views": create_same_views_method(model),
    }


def _compare_on_samples(methods: dict[str, Method], samples: Sequence[Sample], model: Model) -> Table:
    return compare_methods(methods, [sample.image for sample in samples], build_annotations(samples, model))


def _measure_gflops(function: Callable[[], object]) -> float:
    with FlopCounterMode(display=False) as counter:
        function()
    min_duration_s = min(timeit.repeat(function, number=1, repeat=_FLOPS_REPEAT_COUNT))
    return counter.get_total_flops() / min_duration_s / 1e9


_DETECTRON2_PARTS = {
    "small": compare_with_detectron2,
    "formats": compare_number_formats,
    "resnet50": compare_on_resnet50,
}
_PARTS = _DETECTRON2_PARTS | {
    "bundled": compare_with_torchvision,
    "fusion": compare_fusion_methods,
    "peak": compare_with_peak_flops,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--small", metavar="MODEL")
    add_subset_argument(parser, "--parts", _PARTS)
    parser.add_argument("--images", type=int, help="use only the first IMAGES images")
    parser.add_argument("--threads", type=int, default=1, help="with more than 1, a single process runs all images")
    options = parser.parse_args()
    if not options.small and _DETECTRON2_PARTS.keys() & options.parts:
        parser.error(f"--small is required for the parts {', '.join(_DETECTRON2_PARTS)}")
    # The methods share a process, and must not evict each other's primitives from oneDNN's cache.
    os.environ.update(dict.fromkeys(ONEDNN_CACHE_VARIABLES, str(_ONEDNN_CACHE_CAPACITY)))
    configure_cpu_threads(options.threads)

    for part in options.parts:
        model = open_model(options.small if part in _DETECTRON2_PARTS else "first-trimester")
        samples = load_samples(options.dataset, model)[: options.images]
        print(f"\n{part}, threads: {torch.get_num_threads()}", flush=True)
        print_table(_PARTS[part](samples, model))
