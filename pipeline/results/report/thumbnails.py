"""The masked JPEG thumbnails of a report's frames."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from pipeline.core.geometry import GrayImage
from pipeline.data.masking import MASKING_VERSION, mask_non_tissue
from pipeline.results.queries import get_panes
from pipeline.results.report.bundle import THUMBNAIL_SUBDIRECTORY, ReportBundle
from pipeline.results.schema import ImageRow
from pipeline.results.source_frames import SOURCE_FRAME_COLUMNS, SourceFrameReader

_MAX_SIDE_PX = 900
_JPEG_QUALITY = 85
_PRIORITY_ORDER = (
    ("is_recent", "descending"),
    ("best_of_exam_plane", "descending"),
    ("best", "descending"),
    ("screening_date", "descending"),
    ("quality", "ascending"),
)


def write_thumbnails(
    bundle: ReportBundle, frame_reader: SourceFrameReader, frames: pa.Table, max_new_count: int
) -> list[str | None]:
    """Keep the existing thumbnails of `frames`, and add up to `max_new_count` missing ones, in `_PRIORITY_ORDER`.

    Args:
        bundle: The report.
        frame_reader: Opens the input files.
        frames: The result of `read_report_frames`.
        max_new_count: Limits the frames that are decoded.

    Returns:
        The URL of each row's thumbnail, or None if it has none.
    """
    keys = list(zip(frames["digest"].to_pylist(), frames["frame"].to_pylist(), strict=True))
    urls = [_format_url(*key) for key in keys]
    bundle.retain_files(urls)

    dated_frames = frames.append_column("screening_date", pc.floor_temporal(frames["screened_at"], unit="day"))
    # Copies of one file share a thumbnail.
    missing_indices_by_url = {
        urls[index]: index
        for index in pc.sort_indices(dated_frames, _PRIORITY_ORDER).to_pylist()
        if not bundle.has_file(urls[index])
    }
    missing_indices = list(missing_indices_by_url.values())
    candidates = frames.select(list(dict.fromkeys([*SOURCE_FRAME_COLUMNS, "width", "height"])))
    new_rows = candidates.take(pa.array(missing_indices[:max_new_count], pa.int64())).to_pylist()
    for row, image in frame_reader.iter_masked_frames(new_rows):
        bundle.add_file(_format_url(row["digest"], row["frame"]), _encode_thumbnail(image))

    for index in missing_indices:
        outdated_url = _find_outdated_url(bundle, *keys[index])
        if outdated_url and not bundle.has_file(urls[index]):
            [row] = candidates.slice(index, 1).to_pylist()
            _remask_thumbnail(bundle, row, outdated_url)
    return [url if bundle.has_file(url) else None for url in urls]


def _format_url(digest: str, frame_index: int, masking_version: int = MASKING_VERSION) -> str:
    suffix = f"-m{masking_version}" if masking_version > 1 else ""
    return f"{THUMBNAIL_SUBDIRECTORY}/{digest}-{frame_index}{suffix}.jpg"


def _find_outdated_url(bundle: ReportBundle, digest: str, frame_index: int) -> str | None:
    urls = (_format_url(digest, frame_index, version) for version in reversed(range(1, MASKING_VERSION)))
    return next(filter(bundle.has_file, urls), None)


def _remask_thumbnail(bundle: ReportBundle, row: ImageRow, outdated_url: str) -> None:
    """Apply the current masking to a thumbnail of an older version, which may be the frame's last copy."""
    try:
        thumbnail = Image.open(io.BytesIO(bundle.read_file(outdated_url))).convert("L")
    except OSError:
        return
    # The stored panes are in pixels of the whole frame.
    image = np.array(thumbnail.resize((row["width"], row["height"]), Image.Resampling.LANCZOS))
    masked_image = mask_non_tissue(image, get_panes(row))
    if masked_image.any():
        bundle.add_file(_format_url(row["digest"], row["frame"]), _encode_thumbnail(masked_image))


def _encode_thumbnail(image: GrayImage) -> bytes:
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((_MAX_SIDE_PX, _MAX_SIDE_PX))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
