"""How time and memory grow with the size of the input, on synthetic images.

python -m benchmarks.scale [--parts NAME ...] [--scale FRACTION]
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from PIL import Image
from playwright.sync_api import sync_playwright
from pydicom.uid import JPEGBaseline8Bit

from benchmarks.common.command_line import Table, add_subset_argument, create_parser
from benchmarks.common.input_files import replicate_annotations, replicate_files, write_synthetic_dataset
from benchmarks.common.processes import Command, ResourceUsage, measure_commands
from jobs.common.terminal import print_table
from pipeline.core.settings import ScreenSettings
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.models.registry import open_model
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.results.store import ResultStore
from pipeline.screening.model_set import ModelSet
from tests.support import scans
from tests.support.screening import make_file_result
from tests.support.simulated_results import write_simulated_results

_IMAGE_COUNTS = (1, 100, 1000, 10_000)
_ARCHIVE_FILE_COUNT = 100_000
_ARCHIVE_FILES_PER_DIRECTORY = 1000
_CINE_FRAME_COUNT = 2000
_CINE_SIZE_HW = (600, 800)
_CINE_BEST_FRAME_INDEX = 1337
_REPORT_FRAME_COUNT = 50_000
_REPORT_DAY_COUNT = 50


def measure_image_counts(directory: Path, scale: float) -> Table:
    """Run `screen`, then each command that reads its results."""
    image_counts = sorted({_scale_count(count, scale) for count in _IMAGE_COUNTS})
    paths = write_synthetic_dataset(directory, max(image_counts))
    rows = []
    for count in image_counts:
        input_directory = replicate_files(paths, count, directory / f"input-{count}")
        results_directory = directory / f"results-{count}"
        labels_path = directory / f"labels-{count}.json"
        replicate_annotations(directory / "boxes.json", count, labels_path)
        commands = {
            "screen": _build_screen_command(input_directory, results_directory),
            "evaluate": Command(["jobs.evaluate", results_directory, "--labels", labels_path]),
            "report": Command(["jobs.report", results_directory]),
            "export csv": Command(
                ["jobs.export", results_directory, "--format=csv", "--out", directory / f"{count}.csv"]
            ),
        }
        for name, command in commands.items():
            rows.append(_format_row(f"{name} {count:,}", measure_commands(command)))
    return rows


def measure_unchanged_archive(directory: Path, scale: float) -> Table:
    """Rerun `screen` on an archive without new files. The stored results are stubs, made without a detector."""
    file_count = _scale_count(_ARCHIVE_FILE_COUNT, scale)
    input_directory = directory / "input"
    content = scans.encode_image(np.zeros((8, 8), np.uint8))
    for index in range(file_count):
        directory_index, file_index = divmod(index, _ARCHIVE_FILES_PER_DIRECTORY)
        path = input_directory / str(directory_index) / f"{file_index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    model = open_model("phantom")
    config = RunConfig.from_models(ModelSet.from_model(model), ScreenSettings())
    with open_run(input_directory, directory / "results", config) as run:
        run.record_results([make_file_result(file) for file in run.pending_files])
    usage = measure_commands(_build_screen_command(input_directory, directory / "results"))
    return [_format_row(f"screen, {file_count:,} unchanged files", usage)]


def measure_cine(directory: Path, scale: float) -> Table:
    """Screen a long DICOM cine loop with and without keyframe selection."""
    frame_count = _scale_count(_CINE_FRAME_COUNT, scale)
    jpeg_frames = _generate_cine_frames(frame_count, best_frame_index=round(_CINE_BEST_FRAME_INDEX * scale))
    # Only its shape is used: the pixel data is `jpeg_frames`.
    template = np.zeros((1, *_CINE_SIZE_HW), np.uint8)
    for name, count in {"still": 1, "cine": frame_count}.items():
        content = scans.encode_encapsulated_dicom(template, jpeg_frames[:count], JPEGBaseline8Bit, NumberOfFrames=count)
        (directory / name).write_bytes(content)

    usage = measure_commands(_build_screen_command(directory / "still", directory / "results-still"))
    rows = [_format_row("first frame only", usage)]
    for selection in ("best", "all"):
        results_directory = directory / f"results-{selection}"
        usage = measure_commands(_build_screen_command(directory / "cine", results_directory, "--frames", selection))
        (best,) = ResultStore(results_directory).read_table("images").filter(pc.field("best")).to_pylist()
        note = f"best frame {best['frame']}, quality {best['quality']:.3f}"
        rows.append(_format_row(f"{frame_count:,} frames, --frames {selection}", usage, note))
    return rows


def measure_report(directory: Path, scale: float) -> Table:
    """Write a large report, and open it in Chromium."""
    frame_count = _scale_count(_REPORT_FRAME_COUNT, scale)
    write_simulated_results(directory, frame_count, _REPORT_DAY_COUNT)
    usage = measure_commands(Command(["jobs.report", directory]))

    with sync_playwright() as playwright:
        offline_flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_flags).new_page()
        start_time = time.monotonic()
        page.goto((directory / "report" / "index.html").as_uri())
        page.locator("#list tbody tr").first.wait_for()
        page_load = ResourceUsage(time.monotonic() - start_time, peak_memory_mb=0)
    return [
        _format_row(f"report of {frame_count:,} frames, without thumbnails", usage),
        _format_row("page load in Chromium", page_load),
    ]


def _generate_cine_frames(frame_count: int, best_frame_index: int) -> list[bytes]:
    """Simulate a drifting probe, as JPEG frames. A shadow hides part of the plane except near `best_frame_index`."""
    rng = np.random.default_rng(0)
    height, width = _CINE_SIZE_HW
    image, _ = generate_sample(SOURCE_SCANNER, 7, 0)
    plane = np.array(Image.fromarray(image).resize((width, height)))
    jpeg_frames = []
    for index in range(frame_count):
        shadow_strength = np.clip(abs(index - best_frame_index) / 40, 0, 0.92)
        shadow_center_x = width / 2 + 90 * np.sin(index / 60)
        shadow_profile = np.exp(-(((np.arange(width) - shadow_center_x) / 110) ** 4))
        noisy = plane * (1 - shadow_strength * shadow_profile) * rng.uniform(0.85, 1.15, _CINE_SIZE_HW)
        shifted = np.roll(noisy, round(30 * np.sin(index / 90)), axis=1)
        jpeg_frames.append(scans.encode_image(shifted.clip(0, 255).astype(np.uint8), "JPEG", quality=90))
    return jpeg_frames


def _scale_count(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def _build_screen_command(input_path: Path, results_directory: Path, *flags: str) -> Command:
    return Command(["jobs.screen", input_path, "--model", "phantom", "--out", results_directory, *flags])


def _format_row(name: str, usage: ResourceUsage, note: str = "") -> list[str]:
    memory_cell = f"{usage.peak_memory_mb:.0f}" if usage.peak_memory_mb else "-"
    return [name, f"{usage.duration_s:.1f}", memory_cell, note]


_PARTS = {
    "images": measure_image_counts,
    "unchanged": measure_unchanged_archive,
    "cine": measure_cine,
    "report": measure_report,
}


def main() -> None:
    parser = create_parser(__doc__)
    add_subset_argument(parser, "--parts", _PARTS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier for every file and frame count")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as directory:
            rows = _PARTS[part](Path(directory), options.scale)
        print_table([["workload", "seconds", "peak MB", ""], *rows])
        print(flush=True)
