"""Default screening with the backbone on other inference runtimes.

python -m benchmarks.runtimes DATASET [--model M] [--runtimes NAME ...]

Depending on the runtime, this needs g++, or onnxscript with onnxruntime or openvino. ONNX Runtime and OpenVINO send
telemetry by default, so run it without network access.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common.command_line import add_subset_argument, create_parser
from benchmarks.common.datasets import build_annotations, load_samples
from benchmarks.common.interleaved_timing import compare_methods
from jobs.common.terminal import print_table
from pipeline.core.detections import Detections
from pipeline.core.geometry import GrayImage
from pipeline.inference.adaptive_tta import AdaptiveTTAConfig, AdaptiveTTAPolicy
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.predictor import Predictor
from pipeline.models.artifact import Model
from pipeline.models.detector import SIZE_DIVISOR
from pipeline.models.device import configure_cpu_threads, select_inference_dtype
from pipeline.models.loading import load_detector
from pipeline.models.registry import open_model

type _RunGraph = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]

_CPU = torch.device("cpu")
_RUNTIMES = ("float32", "int8", "torch.compile", "onnxruntime", "onnxruntime-int8", "openvino", "openvino-int8")
_FEATURE_MAP_NAMES = ("4", "8", "16", "32")
_INPUT_NAME = "view"
_EXAMPLE_INPUT_SHAPE = (1, 1, 320, 416)
_CALIBRATION_IMAGE_COUNT = 8
# An exported graph cannot switch test-time batch norm on and off, so it is disabled for every runtime.
_TTA_CONFIG = AdaptiveTTAConfig(domain_shift_coverage=0)


class _ExportedBackbone(nn.Module):
    """Replaces the backbone's computation by an exported graph."""

    def __init__(self, run_graph: _RunGraph) -> None:
        super().__init__()
        # The detector reads its device and dtype from the backbone's first parameter.
        self.placeholder = nn.Parameter(torch.zeros(1), requires_grad=False)
        self._run_graph = run_graph

    def forward(self, batch: Tensor, *, test_time_norm: bool = False) -> dict[str, Tensor]:
        outputs = self._run_graph({_INPUT_NAME: batch.numpy()})
        return {
            name: torch.from_numpy(output).contiguous(memory_format=torch.channels_last)
            for name, output in zip(_FEATURE_MAP_NAMES, outputs, strict=True)
        }


def detect_image(predictor: Predictor, image: GrayImage) -> Detections:
    """Run adaptive TTA without test-time batch norm, and fuse the views."""
    policy = AdaptiveTTAPolicy(image.shape, predictor.manifest, _TTA_CONFIG)
    (output,) = predictor.run_policies([image], [policy])
    return fuse_views(output)


def create_predictor(runtime: str, model: Model, images: Sequence[GrayImage], export_directory: Path) -> Predictor:
    """Create a predictor for "sonofleet" or one of `_RUNTIMES`. The first `images` calibrate static int8."""
    default_dtype = select_inference_dtype(_CPU)
    dtype_by_runtime = {"sonofleet": default_dtype, "torch.compile": default_dtype, "int8": torch.int8}
    detector = load_detector(model, _CPU)
    detector.optimize_for_inference(dtype_by_runtime.get(runtime, torch.float32))
    predictor = Predictor(detector, model.manifest)

    network: Any = detector.network
    if runtime == "torch.compile":
        network.backbone.compile(dynamic=True, options={"freezing": True})
    elif runtime.startswith(("onnxruntime", "openvino")):
        graph_path = _export_backbone(network.backbone, export_directory)
        if runtime.endswith("-int8"):
            graph_path = _quantize_graph(graph_path, predictor, images[:_CALIBRATION_IMAGE_COUNT])
        load_graph = _load_with_onnxruntime if runtime.startswith("onnxruntime") else _load_with_openvino
        network.backbone = _ExportedBackbone(load_graph(graph_path))
    return predictor


def _export_backbone(backbone: nn.Module, export_directory: Path) -> Path:
    """Export to ONNX with dynamic height and width, unless an earlier runtime already did."""
    path = export_directory / "float32.onnx"
    if not path.exists():
        dynamic_axes = {axis: SIZE_DIVISOR * torch.export.Dim(f"axis{axis}", min=2, max=128) for axis in (2, 3)}
        example = (torch.zeros(_EXAMPLE_INPUT_SHAPE),)
        torch.onnx.export(
            backbone, example, path, input_names=[_INPUT_NAME], dynamic_shapes=[dynamic_axes], verbose=False
        )
    return path


def _quantize_graph(graph_path: Path, predictor: Predictor, images: Sequence[GrayImage]) -> Path:
    """Quantize statically, calibrating on the backbone's inputs while `predictor` screens `images`."""
    from onnxruntime.quantization import QuantType, quantize_static  # Optional dependency.

    feeds = []

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        feeds.append({_INPUT_NAME: inputs[0].clone().numpy()})

    with predictor.detector.network.get_submodule("backbone").register_forward_pre_hook(record_input):
        for image in images:
            detect_image(predictor, image)
    calibration_reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
    output_path = graph_path.with_name("int8.onnx")
    quantize_static(graph_path, output_path, calibration_reader, per_channel=True, activation_type=QuantType.QUInt8)
    return output_path


def _load_with_onnxruntime(graph_path: Path) -> _RunGraph:
    import onnxruntime  # Optional dependency.

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    return partial(onnxruntime.InferenceSession(graph_path, session_options).run, None)


def _load_with_openvino(graph_path: Path) -> _RunGraph:
    import openvino  # Optional dependency.

    compiled = openvino.Core().compile_model(graph_path, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    return lambda feed: compiled(feed).to_tuple()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="first-trimester")
    add_subset_argument(parser, "--runtimes", _RUNTIMES)
    parser.add_argument("--images", type=int, help="use only the first IMAGES images")
    options = parser.parse_args()
    # One thread, as in a detector actor.
    configure_cpu_threads(1)
    model = open_model(options.model)
    samples = load_samples(options.dataset, model)[: options.images]
    images = [sample.image for sample in samples]

    methods = {}
    setup_column = ["setup and first pass, s"]
    with tempfile.TemporaryDirectory() as export_directory:
        for runtime in ("sonofleet", *options.runtimes):
            start_time = time.perf_counter()
            predictor = create_predictor(runtime, model, images, Path(export_directory))
            for image in images:
                detect_image(predictor, image)
            setup_column.append(f"{time.perf_counter() - start_time:.0f}")
            methods[runtime] = partial(detect_image, predictor)
    table = compare_methods(methods, images, build_annotations(samples, model))
    print_table([[*row, cell] for row, cell in zip(table, setup_column, strict=True)])
