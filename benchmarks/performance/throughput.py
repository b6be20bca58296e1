"""Start-up time, throughput and peak memory of `sonofleet screen`, against the same flow in one process without Ray.

python -m benchmarks.speed IMAGES [--model M] [--parts NAME ...]
"""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.command_line import Table, add_subset_argument, create_parser, format_median_and_range
from benchmarks.common.input_files import replicate_files
from benchmarks.common.processes import Command, ResourceUsage, get_cpu_ids, measure_commands
from jobs.common.terminal import ExitStatus, print_table

_RAY_MODULE = "jobs.screen"
_LOCAL_MODULE = "benchmarks.performance.local_screen"
# Enough images that the steady-state time outweighs the jitter of start-up.
_IMAGE_COUNT_BY_VIEW_SET = {"single": 600, "fast": 1000, "paper": 60}
_IMAGE_COUNT_PER_CORE = 400
# A run on this many images is taken as the start-up time. It is enough to start two detector actors.
_STARTUP_IMAGE_COUNT = 2


@dataclass(frozen=True)
class ThroughputBenchmark:
    """Each `measure_*` method is one of `--parts`. `image_count`, if set, overrides the default counts."""

    image_paths: Sequence[Path]
    model: str
    view_sets: Sequence[str]
    repeat_count: int
    image_count: int | None = None

    def measure_startup(self) -> Table:
        """Time commands that do almost no work."""
        commands = {
            "--help": Command([_RAY_MODULE, "--help"]),
            "usage error": Command([_RAY_MODULE, "--unknown-flag"], expected_exit_status=ExitStatus.USAGE_ERROR),
        }
        table = [["command", "seconds"]]
        for name, command in commands.items():
            durations_s = [measure_commands(command).duration_s for _ in range(self.repeat_count)]
            table.append([name, format_median_and_range(durations_s, decimals=2)])
        for name, module in {"one image": _RAY_MODULE, "one image, without Ray": _LOCAL_MODULE}.items():
            table.append([name, format_median_and_range(self._time_repeatedly(module, image_count=1))])
        return table

    def measure_view_sets(self) -> Table:
        """Compare total time, steady-state rate and memory for each view set."""
        ray_startup_s = statistics.median(self._time_repeatedly(_RAY_MODULE, _STARTUP_IMAGE_COUNT))
        local_startup_s = statistics.median(self._time_repeatedly(_LOCAL_MODULE, _STARTUP_IMAGE_COUNT))
        table = [["views", "images", "Ray s", "local s", "ratio", "Ray /s", "local /s", "Ray MB", "local MB", "ratio"]]
        for view_set in self.view_sets:
            image_count = self.image_count or _IMAGE_COUNT_BY_VIEW_SET[view_set]
            ray = self._run_screen(_RAY_MODULE, image_count, view_set)
            local = self._run_screen(_LOCAL_MODULE, image_count, view_set)
            table.append(
                [
                    view_set,
                    str(image_count),
                    f"{ray.duration_s:.1f}",
                    f"{local.duration_s:.1f}",
                    f"{ray.duration_s / local.duration_s:.2f}",
                    f"{image_count / (ray.duration_s - ray_startup_s):.1f}",
                    f"{image_count / (local.duration_s - local_startup_s):.1f}",
                    f"{ray.peak_memory_mb:.0f}",
                    f"{local.peak_memory_mb:.0f}",
                    f"{ray.peak_memory_mb / local.peak_memory_mb:.1f}",
                ]
            )
        return table

    def measure_core_scaling(self) -> Table:
        """Compare the gain from a second detector actor with that from a second independent process."""
        first_cpu, second_cpu = get_cpu_ids()[:2]
        image_count = self.image_count or _IMAGE_COUNT_PER_CORE
        rates = {
            "Ray actors": (
                self._measure_rate(_RAY_MODULE, image_count, [[first_cpu]]),
                self._measure_rate(_RAY_MODULE, 2 * image_count, [[first_cpu, second_cpu]]),
            ),
            "local processes": (
                self._measure_rate(_LOCAL_MODULE, image_count, [[first_cpu]]),
                self._measure_rate(_LOCAL_MODULE, image_count, [[first_cpu], [second_cpu]]),
            ),
        }
        table = [["images per second", "one core", "two cores", "ratio"]]
        for name, (one_core_rate, two_core_rate) in rates.items():
            table.append([name, f"{one_core_rate:.1f}", f"{two_core_rate:.1f}", f"{two_core_rate / one_core_rate:.2f}"])
        return table

    def _run_screen(
        self, module: str, image_count: int, view_set: str = "fast", cpu_sets: Sequence[Sequence[int]] = ((),)
    ) -> ResourceUsage:
        """Screen `image_count` images once for each of `cpu_sets`, concurrently. An empty set is not pinned."""
        with tempfile.TemporaryDirectory() as directory:
            input_directory = replicate_files(self.image_paths, image_count, Path(directory, "input"))
            arguments = [module, input_directory, "--model", self.model, "--views", view_set]
            commands = [
                Command([*arguments, "--out", Path(directory, str(index))], cpu_ids)
                for index, cpu_ids in enumerate(cpu_sets)
            ]
            return measure_commands(*commands)

    def _time_repeatedly(self, module: str, image_count: int) -> list[float]:
        return [self._run_screen(module, image_count).duration_s for _ in range(self.repeat_count)]

    def _measure_rate(self, module: str, image_count: int, cpu_sets: Sequence[Sequence[int]]) -> float:
        """Return the images per second of all concurrent runs together, without start-up."""
        startup = self._run_screen(module, _STARTUP_IMAGE_COUNT, cpu_sets=cpu_sets)
        total = self._run_screen(module, _STARTUP_IMAGE_COUNT + image_count, cpu_sets=cpu_sets)
        return len(cpu_sets) * image_count / (total.duration_s - startup.duration_s)


_PARTS = {
    "start": ThroughputBenchmark.measure_startup,
    "views": ThroughputBenchmark.measure_view_sets,
    "actors": ThroughputBenchmark.measure_core_scaling,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path, metavar="IMAGES")
    parser.add_argument("--model", default="first-trimester")
    add_subset_argument(parser, "--parts", _PARTS)
    add_subset_argument(parser, "--views", _IMAGE_COUNT_BY_VIEW_SET)
    parser.add_argument("--images", type=int, help="images in each timed run (default: 60 to 1,000, by part and views)")
    parser.add_argument("--repeats", type=int, default=3, help="repetitions of each start-up measurement")
    options = parser.parse_args()

    image_paths = sorted(options.image_directory.iterdir())
    benchmark = ThroughputBenchmark(image_paths, options.model, options.views, options.repeats, options.images)
    for part in options.parts:
        print_table(_PARTS[part](benchmark))
        print(flush=True)
