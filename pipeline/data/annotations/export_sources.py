"""`sources.json`, which relates the masked images of a COCO export to the frames that they were made from.

It is a file of its own, because labeling tools drop the keys of a COCO file that they do not know.
"""

import hashlib
from pathlib import Path

from pydantic import NonNegativeInt, ValidationError

from pipeline.core.errors import DataError
from pipeline.core.geometry import GrayImage
from pipeline.core.schema import FrozenModel, format_validation_error
from pipeline.data.annotations.files import read_annotation_bytes

EXPORT_SOURCES_FILE_NAME = "sources.json"
EXPORT_FORMAT = "sonofleet-export-1"

# Enough for a labeling tool's archive that was unpacked in the export: `corrected/annotations/instances.json`.
_MAX_SEARCH_DEPTH = 3


class ExportedFrame(FrozenModel):
    """One exported image.

    Attributes:
        file_name: The name of the masked image.
        pixel_digest: `compute_pixel_digest` of the masked image, which identifies it after a tool has renamed it.
        input_address: The directory that was screened, percent-encoded because it need not be UTF-8.
        source: The original file, relative to that directory.
        file_digest: `compute_file_digest` of the original file.
        frame_index: The frame in that file.
    """

    file_name: str
    pixel_digest: str
    input_address: str
    source: str
    file_digest: str
    frame_index: NonNegativeInt


class ExportSources(FrozenModel):
    """The content of `sources.json`. `annotations_digest` is the SHA-256 of the COCO file as it was exported."""

    format: str = EXPORT_FORMAT
    annotations_digest: str
    frames: tuple[ExportedFrame, ...]

    def is_unedited(self, coco_path: Path) -> bool:
        """Test whether `coco_path` still holds the model's own boxes."""
        return hashlib.sha256(read_annotation_bytes(coco_path)).hexdigest() == self.annotations_digest


def compute_pixel_digest(image: GrayImage) -> str:
    """Hash a decoded image, so that the result depends on neither its file name nor its container."""
    return hashlib.sha256(str(image.shape).encode() + image.tobytes()).hexdigest()


def read_export_sources(directory: Path) -> ExportSources | None:
    """Return None unless `directory` is a COCO export. Raises `DataError` if its `sources.json` is damaged."""
    path = directory / EXPORT_SOURCES_FILE_NAME
    content = read_annotation_bytes(path) if path.is_file() else b""
    if EXPORT_FORMAT.encode() not in content:
        return None
    try:
        return ExportSources.model_validate_json(content)
    except ValidationError as error:
        raise DataError(f"{path} is damaged: {format_validation_error(error)}") from error


def find_export_sources(labels_path: Path) -> ExportSources | None:
    """Read the `sources.json` of the export that contains `labels_path`, if any."""
    labels_path = labels_path.absolute()
    directories = (labels_path, *labels_path.parents[:_MAX_SEARCH_DEPTH])
    return next(filter(None, map(read_export_sources, directories)), None)
