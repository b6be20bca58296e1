"""Read the frames of one input file after another, from any `InputSource`."""

import datetime
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError
from pipeline.core.geometry import GrayImage, crop_image
from pipeline.core.records import DicomTags, FileResult, FrameInfo, UltrasoundRegion
from pipeline.data import keyframes
from pipeline.data.decoders.base import Decoder, translate_decoder_errors
from pipeline.data.decoders.dispatch import open_decoder, read_tags
from pipeline.data.decoders.error_tags import attach_tags_to_errors, get_error_tags
from pipeline.data.decoders.file_types import FileType
from pipeline.data.decoders.pixel_aspect import SquarePixelFrame
from pipeline.data.panes import MIN_SCAN_SIDE_PX, locate_panes
from pipeline.data.sources import InputFile, InputSource
from pipeline.data.speckle import MIN_MEASURABLE_SIDE_PX

_DIGEST_LENGTH = 32
# The year 2242. `date.fromtimestamp` raises for the absurd modification times that some file systems hold.
_MAX_TIMESTAMP = 2**33
_STATISTICS_ROW_STRIDE = 8
_TOO_SMALL_REASON = f"too small to be a scan: a side is under {MIN_SCAN_SIDE_PX} px"
_NO_SCAN_REASON = "no ultrasound scan in the image: it is blank, or shows only text or graphics"


class FileReader:
    """Holds one file open at a time, and decodes its frames on demand.

    A method raises `InputError` if the file is at fault, and the reader remains usable for the next file. Any other
    exception ends the run.
    """

    def __init__(self, source: InputSource) -> None:
        self._source = source
        self._exit_stack = ExitStack()
        self._decoder: Decoder | None = None
        self._selected_frames: Iterator[SquarePixelFrame] = iter(())
        self._has_read_scan = False

    def open_file(self, file: InputFile) -> FileResult:
        """Close the previous file, open `file`, and select all of its frames.

        Returns:
            The file's result, with status `ok` and no frame results yet.
        """
        self.close()
        path = self._exit_stack.enter_context(self._source.open_file(file))
        decoder = self._exit_stack.enter_context(open_decoder(path))
        self._decoder = decoder
        self.select_frames(None)
        return FileResult(
            source=file.source,
            status="ok",
            signature=file.signature,
            digest=compute_file_digest(path),
            date=decoder.tags.date or _get_modification_date(file),
            tags=decoder.tags,
            frame_count=decoder.frame_count,
        )

    def read_tags(self, file: InputFile) -> DicomTags:
        """Return the tags of `file` without decoding any frame. The open file is not affected."""
        with self._source.open_file(file) as path:
            return read_tags(path)

    def select_frames(self, indices: Sequence[int] | None) -> None:
        """Restart `read_next_frame` on the ascending frame `indices`, or on all frames if it is None."""
        self._selected_frames = _iter_frames(self._get_decoder(), indices)

    def read_next_frame(self) -> tuple[FrameInfo, GrayImage] | None:
        """Decode the next selected frame that shows a scan, and find its panes. Return None after the last one.

        Raises:
            UnsupportedInputError: If the selection ends, and no frame read from this file has shown a scan.
        """
        no_scan_error = None
        is_dicom = self._decoder is not None and self._decoder.file_type == FileType.DICOM
        for frame in self._selected_frames:
            try:
                info = describe_frame(frame.frame_index, frame.image, frame.regions, is_dicom=is_dicom)
            except UnsupportedInputError as error:
                no_scan_error = error
                continue
            self._has_read_scan = True
            return replace(info, stored_size_hw=frame.stored_size_hw), frame.image
        if no_scan_error is not None and not self._has_read_scan:
            raise no_scan_error
        return None

    def find_distinct_frames(self) -> keyframes.DistinctFrames:
        """Drop the open file's near-duplicate frames. Call `select_frames` before reading more frames."""
        decoder = self._get_decoder()
        with attach_tags_to_errors(decoder.tags), translate_decoder_errors(decoder.file_type):
            return keyframes.find_distinct_frames(decoder)

    def sample_panes(self, file: InputFile, max_frames: int) -> list[GrayImage]:
        """Open `file`, and return the panes of its `max_frames` most distinct frames."""
        if self.open_file(file).frame_count > 1:
            representative_indices = list(self.find_distinct_frames().cluster())
            self.select_frames(sorted(representative_indices[:max_frames]))
        pane_images = []
        for frame, image in iter(self.read_next_frame, None):
            pane_images += [np.array(crop_image(image, pane)) for pane in frame.panes]
        return pane_images

    def close(self) -> None:
        """Close the open file, if any, and delete its temporary copy."""
        self._selected_frames = iter(())
        self._has_read_scan = False
        self._decoder = None
        self._exit_stack.close()

    def _get_decoder(self) -> Decoder:
        if self._decoder is None:
            raise RuntimeError("no file is open; call open_file first")
        return self._decoder


def _iter_frames(decoder: Decoder, indices: Sequence[int] | None) -> Iterator[SquarePixelFrame]:
    with attach_tags_to_errors(decoder.tags):
        yield from decoder.iter_square_pixel_frames(indices)


def describe_frame(
    index: int, image: GrayImage, regions: tuple[UltrasoundRegion, ...] = (), *, is_dicom: bool = False
) -> FrameInfo:
    """Find a frame's panes, and measure the brightness and noise level of the first one.

    Raises:
        UnsupportedInputError: If the frame shows no scan.
    """
    if min(image.shape) < MIN_SCAN_SIDE_PX:
        raise UnsupportedInputError(_TOO_SMALL_REASON, code=ErrorCode.NO_SCAN)
    panes = locate_panes(image, [region.window_xyxy for region in regions])
    if not panes and regions:
        # The regions are stale if the frame was cropped or rescaled after they were written.
        panes = locate_panes(image)
    if not panes and is_dicom and max(image.shape) < MIN_MEASURABLE_SIDE_PX and np.ptp(image):
        # Too small for a data page, so the header, which declares an ultrasound image, decides.
        panes = ((0, 0, image.shape[1], image.shape[0]),)
    if not panes:
        raise UnsupportedInputError(_NO_SCAN_REASON, code=ErrorCode.NO_SCAN)
    sampled_rows = crop_image(image, panes[0])[::_STATISTICS_ROW_STRIDE].astype(np.int16)
    brightness = float(sampled_rows.mean())
    mean_gradient = np.abs(np.diff(sampled_rows)).sum() / sampled_rows.size
    noise_level = float(mean_gradient / (brightness + 1))
    return FrameInfo(index, image.shape, panes, regions, brightness, noise_level)


def build_error_result(file: InputFile, error: InputError) -> FileResult:
    """Return a `skipped` result for an `UnsupportedInputError`, and a `failed` result for any other error."""
    tags = get_error_tags(error)
    return FileResult(
        source=file.source,
        status="skipped" if isinstance(error, UnsupportedInputError) else "failed",
        reason=str(error),
        error_code=error.code,
        signature=file.signature,
        date=tags.date,
        tags=tags,
    )


def compute_file_digest(path: Path) -> str:
    """Return a truncated SHA-256 of the content, which identifies a file after a rename.

    Raises:
        InputError: If the file cannot be read.
    """
    with translate_decoder_errors(None), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGEST_LENGTH]


def _get_modification_date(file: InputFile) -> datetime.date:
    return datetime.date.fromtimestamp(min(max(file.modified_at, 0), _MAX_TIMESTAMP))
