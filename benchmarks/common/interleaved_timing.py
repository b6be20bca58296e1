"""Time several methods on the same inputs, interleaved so that changes in host speed affect all of them equally."""

import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.common.command_line import Table, format_median_and_range
from benchmarks.common.datasets import format_accuracy
from benchmarks.common.processes import get_cpu_ids
from pipeline.core.detections import Detections
from pipeline.data.annotations.types import AnnotationSet

type Methods = Mapping[str, Callable[[Any], Detections]]

# The inputs are split into this many chunks, and the speedup is reported as its range over the chunks.
_CHUNK_COUNT = 5


class _Timing(NamedTuple):
    detections: Detections
    duration_s: float


# Set in each forked worker. Detectors and closures cannot be pickled, so they are inherited through the fork.
_worker_job: tuple[Methods, Sequence[Any]]


def compare_methods(
    methods: Methods, inputs: Sequence[Any], annotations: AnnotationSet | None, *, warm_up: bool = True
) -> Table:
    """Run every method on each input in turn, and tabulate time, speedup and accuracy.

    If torch has one thread, the inputs are divided among one process per core, like the detector actors' work.

    Args:
        methods: By row name. The first is the baseline for the speedup.
        inputs: The argument of each call.
        annotations: Ground truth in the order of `inputs`, or None to omit accuracy.
        warm_up: Whether to run the first input once, untimed.
    """
    if warm_up:
        _time_methods(methods, inputs[0])
    if torch.get_num_threads() > 1:
        timings_by_input = [_time_methods(methods, method_input) for method_input in inputs]
    else:
        context = multiprocessing.get_context("fork")
        with context.Pool(len(get_cpu_ids()), _initialize_worker, (methods, inputs)) as pool:
            timings_by_input = pool.map(_time_input_in_worker, range(len(inputs)), chunksize=1)

    # Shapes: (input, method) and (chunk, method).
    durations_s = np.array([[timing.duration_s for timing in timings] for timings in timings_by_input])
    chunks = np.array_split(durations_s, min(_CHUNK_COUNT, len(inputs)))
    chunk_durations_s = np.array([chunk.sum(axis=0) for chunk in chunks])

    table = [["method", "ms per image", "speedup", "AP50", "AP"]]
    for index, name in enumerate(methods):
        mean_ms = 1000 * durations_s[:, index].mean()
        speedups = chunk_durations_s[:, 0] / chunk_durations_s[:, index]
        detections = [timings[index].detections for timings in timings_by_input]
        accuracy = ["-", "-"] if annotations is None else format_accuracy(annotations, detections)
        table.append([name, f"{mean_ms:.1f}", format_median_and_range(speedups.tolist()), *accuracy])
    return table


def _time_methods(methods: Methods, method_input: Any) -> list[_Timing]:
    timings = []
    for method in methods.values():
        start_time = time.perf_counter()
        detections = method(method_input)
        timings.append(_Timing(detections, time.perf_counter() - start_time))
    return timings


def _initialize_worker(methods: Methods, inputs: Sequence[Any]) -> None:
    global _worker_job
    _worker_job = (methods, inputs)


def _time_input_in_worker(index: int) -> list[_Timing]:
    methods, inputs = _worker_job
    return _time_methods(methods, inputs[index])
