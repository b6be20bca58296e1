"""Sample a site's images for adaptation, for any number of planes in one pass over its files."""

import hashlib
import io
import logging
import random
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from pipeline.core.errors import ConfigError, ErrorCode, InputError, UnsupportedInputError
from pipeline.core.geometry import GrayImage
from pipeline.core.records import FileResult
from pipeline.data.decoders.dispatch import open_decoder
from pipeline.data.reader import compute_file_digest
from pipeline.data.sources import InputFile
from pipeline.storage.paths import write_bytes
from pipeline.training.dataset import DetectionDataset

logger = logging.getLogger(__name__)

MAX_IMAGES = 300
"""A sample is complete after the file that reaches this count."""
MAX_OTHER_PLANE_IMAGES = 10_000
"""It is also complete after this many images of other planes, so that a rare plane does not read a whole archive."""

_MIN_FRAMES_PER_CLIP = 3
_CONTENT_HASH_LENGTH = 24

type PlaneRecognizer = Callable[[GrayImage], str]
"""Returns the most probable plane of a pane."""


class ImageSample:
    """Collects the images for one model, as PNG files that are named by their content. Duplicates count once.

    Args:
        output_directory: Receives the files, so that training decodes no input file again.
        plane: If given, the images of other planes are excluded, and do not count toward `MAX_IMAGES`.
        validation_dataset: Labeled images for the gate. They and their studies are excluded.

    Attributes:
        files: For each sampled file, its study or else its digest, and its images.
        other_plane_count: The number of images that were excluded for their plane.
        failure_counts: The number of unreadable input files, by reason.
    """

    def __init__(
        self, output_directory: Path, plane: str | None = None, validation_dataset: DetectionDataset | None = None
    ) -> None:
        self.plane = plane
        self.validation_dataset = validation_dataset
        self.files: list[tuple[str | None, list[Path]]] = []
        self.other_plane_count = 0
        self.failure_counts: Counter[str] = Counter()
        self._output_directory = output_directory
        self._paths: set[Path] = set()
        self._validation_paths: set[Path] = set()
        self._validation_group_keys: set[str] = set()
        if validation_dataset is not None:
            self._validation_group_keys = {_read_group_key(path) for path in set(validation_dataset.paths)}
            for index, pane in validation_dataset.list_labeled_panes():
                validation_image, _ = validation_dataset.load_pane(index, pane)
                self._validation_paths.add(self._get_content_path(validation_image))

    @property
    def is_complete(self) -> bool:
        return len(self._paths) >= MAX_IMAGES or self.other_plane_count >= MAX_OTHER_PLANE_IMAGES

    def list_paths(self) -> tuple[Path, ...]:
        """Return the images in the order of their hashes."""
        return tuple(sorted(self._paths))

    def require_image_count(self, min_count: int) -> None:
        """Raise `ConfigError` if the sample has fewer than `min_count` images."""
        image_count = len(self._paths)
        if image_count < min_count:
            qualifier = "" if self.validation_dataset is None else " besides the studies of --val"
            message = f"adaptation needs at least {min_count} distinct, readable images{qualifier}; found {image_count}"
            if self.other_plane_count:
                message += f" of the {self.plane} plane, and {self.other_plane_count} of another anatomy or plane"
            raise ConfigError(message, code=ErrorCode.INVALID_DATA)

    def add_file(self, group_key: str | None, images: Sequence[GrayImage], planes: Sequence[str | None]) -> None:
        """Add the images of one file. `planes` has the plane of each, or None where no classifier ran."""
        if group_key in self._validation_group_keys:
            return
        new_paths = []
        for image, plane in zip(images, planes, strict=True):
            if self.plane is not None and plane != self.plane:
                self.other_plane_count += 1
                continue
            path = self._get_content_path(image)
            if path not in self._paths and path not in self._validation_paths:
                _save_image(image, path)
                self._paths.add(path)
                new_paths.append(path)
        if new_paths:
            self.files.append((group_key, new_paths))

    def _get_content_path(self, image: GrayImage) -> Path:
        content_hash = hashlib.sha256(image.tobytes()).hexdigest()
        return self._output_directory / f"{content_hash[:_CONTENT_HASH_LENGTH]}.png"


def fill_samples(
    samples: Sequence[ImageSample],
    files: Sequence[InputFile],
    open_file: Callable[[InputFile], FileResult],
    sample_panes: Callable[[InputFile, int], list[GrayImage]],
    recognize_plane: PlaneRecognizer | None = None,
) -> None:
    """Read `files` in a deterministic order until all `samples` are complete. Each is decoded and classified once.

    Args:
        samples: They are updated in place.
        files: The site's input files.
        open_file: Returns a file's DICOM tags and digest.
        sample_panes: Takes a file and a maximum frame count, and returns the panes of the sampled frames.
        recognize_plane: Required if a sample has a plane.
    """
    for sample in samples:
        sample.failure_counts.update(
            str(file.error) for file in files if file.error and not isinstance(file.error, UnsupportedInputError)
        )
    readable_files = [file for file in files if file.error is None]
    # A seeded shuffle samples every date of a large archive without reading all of it.
    random.Random(0).shuffle(readable_files)
    max_frames = max(_MIN_FRAMES_PER_CLIP, MAX_IMAGES // max(1, len(readable_files)))

    for file in readable_files:
        incomplete_samples = [sample for sample in samples if not sample.is_complete]
        if not incomplete_samples:
            return
        try:
            file_result = open_file(file)
            images = sample_panes(file, max_frames)
        except UnsupportedInputError:
            continue
        except InputError as error:
            logger.warning("Cannot read %r for adaptation", file.name, exc_info=True)
            for sample in incomplete_samples:
                sample.failure_counts[str(error)] += 1
            continue
        planes = [recognize_plane(image) if recognize_plane else None for image in images]
        for sample in incomplete_samples:
            sample.add_file(file_result.tags.study or file_result.digest, images, planes)


def _read_group_key(path: Path) -> str:
    with open_decoder(path) as decoder:
        return decoder.tags.study or compute_file_digest(path)


def _save_image(image: GrayImage, path: Path) -> None:
    if not path.exists():
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "PNG", compress_level=0)
        write_bytes(path, buffer.getvalue())
