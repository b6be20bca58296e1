"""Split a site's sampled images into a training set and a held-out set for the gate."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pipeline.core.errors import ConfigError, ErrorCode
from pipeline.core.geometry import GrayImage
from pipeline.core.records import FileResult
from pipeline.data.sources import InputFile
from pipeline.training.adaptation.sampling import ImageSample, fill_samples

MIN_IMAGES = 24
MIN_CLASSIFIER_IMAGES = 16
"""Fewer than a detector needs, because the plane classifier's gate holds none out."""
MAX_HELD_OUT_IMAGES = 60

_HELD_OUT_FRACTION = 0.25
_MIN_HELD_OUT_IMAGES = 6
_MIN_TRAINING_IMAGES = MIN_IMAGES // 2


@dataclass(frozen=True)
class ImageSplit:
    """The decoded panes of a site's images, as PNG files."""

    training_paths: tuple[Path, ...]
    held_out_paths: tuple[Path, ...]
    failure_counts: Counter[str]
    """The number of unreadable input files, by reason."""
    other_plane_count: int = 0
    """The number of sampled images that were excluded for their plane."""

    @property
    def image_count(self) -> int:
        return len(self.training_paths) + len(self.held_out_paths)


def select_images(
    files: Sequence[InputFile],
    open_file: Callable[[InputFile], FileResult],
    sample_panes: Callable[[InputFile, int], list[GrayImage]],
    output_directory: Path,
) -> ImageSplit:
    """Sample images of any plane with `fill_samples`, and apply `split_sample`."""
    sample = ImageSample(output_directory)
    fill_samples([sample], files, open_file, sample_panes)
    return split_sample(sample)


def split_sample(sample: ImageSample) -> ImageSplit:
    """Split by study, or by file where there is none or only one. With a validation dataset, nothing is held out.

    Raises:
        ConfigError: There are fewer than `MIN_IMAGES` images, or they cannot be split.
    """
    sample.require_image_count(MIN_IMAGES)
    paths_by_group: dict[str | None, list[Path]] = defaultdict(list)
    for group_key, paths in sample.files:
        paths_by_group[group_key] += paths
    # Some anonymizers give every file the same study UID, which then says nothing about the patient.
    unsorted_groups = paths_by_group.values() if len(paths_by_group) > 1 else [paths for _, paths in sample.files]
    # Sorting by content hash makes the split independent of file names.
    groups = sorted(map(sorted, unsorted_groups))
    held_out_paths = _select_held_out_paths(groups) if sample.validation_dataset is None else []
    training_paths = tuple(path for path in chain.from_iterable(groups) if path not in held_out_paths)
    return ImageSplit(
        training_paths, tuple(held_out_paths[:MAX_HELD_OUT_IMAGES]), sample.failure_counts, sample.other_plane_count
    )


def _select_held_out_paths(groups: Sequence[list[Path]]) -> list[Path]:
    """Select whole groups up to the held-out fraction, or beyond it if the gate would have too few images."""
    image_count = sum(map(len, groups))
    target_count = min(MAX_HELD_OUT_IMAGES, round(_HELD_OUT_FRACTION * image_count))
    held_out_paths: list[Path] = []
    remaining_groups = []
    for group in groups:
        if len(held_out_paths) + len(group) <= target_count:
            held_out_paths += group
        else:
            remaining_groups.append(group)
    if len(held_out_paths) < _MIN_HELD_OUT_IMAGES:
        smallest_group = min(remaining_groups, key=len)
        held_out_paths += smallest_group
    if image_count - len(held_out_paths) < _MIN_TRAINING_IMAGES:
        raise ConfigError(
            f"the {image_count} images come from too few studies or clips ({len(groups)}) to hold out"
            f" {_MIN_HELD_OUT_IMAGES} and train on {_MIN_TRAINING_IMAGES} from the others; add studies, or pass --val",
            code=ErrorCode.INVALID_DATA,
        )
    return held_out_paths
