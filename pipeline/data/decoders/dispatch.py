"""Open any supported file with the decoder for its type."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from pipeline.core.errors import ErrorCode, InputError
from pipeline.core.geometry import GrayImage
from pipeline.core.records import DicomTags, UltrasoundRegion
from pipeline.data.decoders.base import Decoder, translate_decoder_errors
from pipeline.data.decoders.file_types import HEADER_SIZE_BYTES, FileType, require_file_type
from pipeline.data.decoders.image import ImageDecoder
from pipeline.data.decoders.limits import check_file_size
from pipeline.data.decoders.pixel_aspect import SquarePixelFrame


@contextmanager
def open_decoder(path: Path) -> Iterator[Decoder]:
    """Open an image, video or DICOM file, whose type is detected from its content.

    Raises:
        UnsupportedInputError: If the file is intact but is not an ultrasound image.
        InputError: If it is unreadable or corrupt, or exceeds a limit.
    """
    with ExitStack() as exit_stack:
        stream, file_type = _open_stream(path, exit_stack)
        with translate_decoder_errors(file_type):
            decoder = _create_decoder(file_type, path, stream, exit_stack)
        yield decoder


def read_tags(path: Path) -> DicomTags:
    """Return a file's tags, which are empty unless it is DICOM. No frame is decoded. Raises like `open_decoder`."""
    with ExitStack() as exit_stack:
        _, file_type = _open_stream(path, exit_stack)
    if file_type != FileType.DICOM:
        return DicomTags()
    from pipeline.data.decoders.dicom import read_dicom_tags

    with translate_decoder_errors(file_type):
        return read_dicom_tags(path)


def _open_stream(path: Path, exit_stack: ExitStack) -> tuple[IO[bytes], FileType]:
    with translate_decoder_errors(None):
        stream = exit_stack.enter_context(path.open("rb"))
        file_type = require_file_type(stream.read(HEADER_SIZE_BYTES), path.suffix)
        check_file_size(path.stat().st_size)
    return stream, file_type


def _create_decoder(file_type: FileType, path: Path, stream: IO[bytes], exit_stack: ExitStack) -> Decoder:
    # PyAV and pydicom are slow to import, so each is loaded with the first file that needs it.
    match file_type:
        case FileType.IMAGE:
            return ImageDecoder(stream, exit_stack)
        case FileType.VIDEO:
            from pipeline.data.decoders.video import VideoDecoder

            return VideoDecoder(stream)
        case FileType.DICOM:
            from pipeline.data.decoders.dicom import DicomDecoder

            return DicomDecoder(path, exit_stack)


def read_square_pixel_frame(path: Path, frame_index: int = 0) -> SquarePixelFrame:
    """Decode one frame of a file, upright and with square pixels.

    Raises:
        InputError: If the file cannot be decoded, or has no frame at `frame_index`.
    """
    with open_decoder(path) as decoder:
        if frame_index < decoder.frame_count:
            for frame in decoder.iter_square_pixel_frames([frame_index]):
                return frame
    raise InputError(f"the file has no frame {frame_index}", code=ErrorCode.DECODE_FAILED)


def read_frame(path: Path, frame_index: int = 0) -> tuple[GrayImage, tuple[UltrasoundRegion, ...]]:
    """Return the image and the regions of `read_square_pixel_frame`."""
    frame = read_square_pixel_frame(path, frame_index)
    return frame.image, frame.regions


def read_image(path: Path, frame_index: int = 0) -> GrayImage:
    """Return the image of `read_square_pixel_frame`."""
    return read_square_pixel_frame(path, frame_index).image
