"""Time and memory for DICOM, video and S3 input, and for `train` and `adapt`, on synthetic images.

python -m benchmarks.kinds [--workloads NAME ...] [--counts N ...]

The `s3` workload needs SeaweedFS.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common.command_line import add_subset_argument, create_parser
from benchmarks.common.input_files import replicate_annotations, replicate_files, write_synthetic_dataset
from benchmarks.common.processes import Command, ResourceUsage, measure_commands
from jobs.common.terminal import print_table
from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.dispatch import read_image
from pipeline.training.adaptation.split import MIN_IMAGES
from tests.support import s3_server, scans

_SCREEN_SIZE_HW = (768, 1024)
_IMAGE_ORIGIN_XY = (200, 150)
_CLIP_FRAME_COUNT = 30


def measure_dicom(paths: Sequence[Path], file_count: int, directory: Path) -> ResourceUsage:
    """Screen DICOM files that show the image on a larger screen with a patient banner."""

    def encode_screen(image: GrayImage) -> bytes:
        screen = scans.render_screen(_SCREEN_SIZE_HW, (image, _IMAGE_ORIGIN_XY))
        return scans.encode_dicom(screen[None])

    return _screen_encoded_files(paths, file_count, directory, ".dcm", encode_screen)


def measure_clips(paths: Sequence[Path], file_count: int, directory: Path) -> ResourceUsage:
    """Screen MP4 clips in which the image moves by one pixel per frame."""

    def encode_clip(image: GrayImage) -> bytes:
        frames = [np.roll(image, shift_px, axis=1) for shift_px in range(_CLIP_FRAME_COUNT)]
        return scans.encode_video(frames, preset="ultrafast")

    return _screen_encoded_files(paths, file_count, directory, ".mp4", encode_clip)


def measure_s3(paths: Sequence[Path], file_count: int, directory: Path) -> ResourceUsage:
    """Screen from and to a local S3 server, which shares the cores."""
    server = s3_server.SeaweedServer(directory)
    server.start()
    try:
        input_location = server.get_location("input")
        input_location.fs.mkdir(s3_server.BUCKET)
        contents = [path.read_bytes() for path in paths]
        files = {f"{index}.png": contents[index % len(contents)] for index in range(file_count)}
        s3_server.upload_files(input_location, files)
        flags = ["--model", "phantom", "--out", server.get_location("results")]
        return measure_commands(Command(["jobs.screen", input_location, *flags], environment=server.variables))
    finally:
        server.stop()


def measure_training(paths: Sequence[Path], file_count: int, directory: Path) -> ResourceUsage:
    """Train for one step. Only the validation of the labels and images grows with their number."""
    dataset_directory = directory / "dataset"
    replicate_files(paths, file_count, dataset_directory / "images")
    replicate_annotations(paths[0].parents[1] / "boxes.json", file_count, dataset_directory / "boxes.json")
    flags = ["--backbone", "none", "--steps", 1, "--out", directory / "model"]
    return measure_commands(Command(["jobs.train", dataset_directory, *flags]))


def measure_adaptation(paths: Sequence[Path], file_count: int, directory: Path) -> ResourceUsage:
    """Adapt for one step, on at least the minimum number of images."""
    input_directory = replicate_files(paths, max(file_count, MIN_IMAGES), directory / "input")
    flags = ["--model", "phantom", "--steps", 1, "--out", directory / "model"]
    return measure_commands(Command(["jobs.adapt", input_directory, *flags]))


def _screen_encoded_files(
    paths: Sequence[Path], file_count: int, directory: Path, suffix: str, encode: Callable[[GrayImage], bytes]
) -> ResourceUsage:
    encoded_paths = []
    for path in paths[:file_count]:
        encoded_path = directory / f"{path.stem}{suffix}"
        encoded_path.write_bytes(encode(read_image(path)))
        encoded_paths.append(encoded_path)
    input_directory = replicate_files(encoded_paths, file_count, directory / "input")
    flags = ["--model", "phantom", "--out", directory / "results"]
    return measure_commands(Command(["jobs.screen", input_directory, *flags]))


_WORKLOADS = {
    "dicom": measure_dicom,
    "clips": measure_clips,
    "s3": measure_s3,
    "train": measure_training,
    "adapt": measure_adaptation,
}


def main() -> None:
    parser = create_parser(__doc__)
    add_subset_argument(parser, "--workloads", _WORKLOADS)
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 100, 10_000], help="numbers of input files")
    options = parser.parse_args()

    table = [["seconds, peak MB", *(f"{count:,}" for count in options.counts)]]
    with tempfile.TemporaryDirectory() as dataset_directory:
        paths = write_synthetic_dataset(Path(dataset_directory), max(*options.counts, MIN_IMAGES))
        for name in options.workloads:
            row = [name]
            for file_count in options.counts:
                with tempfile.TemporaryDirectory() as directory:
                    usage = _WORKLOADS[name](paths, file_count, Path(directory))
                row.append(f"{usage.duration_s:.1f}, {usage.peak_memory_mb:.0f}")
            table.append(row)
    print_table(table)
