"""The interface of an open file of any type, and the translation of decoder exceptions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import ClassVar

from PIL import Image

from pipeline.core.errors import ErrorCode, InputError, SonofleetError
from pipeline.core.geometry import GrayImage
from pipeline.core.records import DicomTags, UltrasoundRegion
from pipeline.data.decoders.file_types import FileType
from pipeline.data.decoders.limits import create_frame_size_error
from pipeline.data.decoders.pixel_aspect import SquarePixelFrame, resample_to_square_pixels
from pipeline.storage.paths import describe_os_error

type IndexedFrame = tuple[int, GrayImage]
"""A frame's zero-based index in its file, and its pixels."""


class Decoder(ABC):
    """An open file. Its metadata is read on construction, and its frames are decoded one at a time.

    Attributes:
        file_type: The type that the class decodes.
        frame_count: The number of frames, which is 1 for a still image.
        tags: Empty unless the file is DICOM.
        regions: The tissue regions that a DICOM header declares.
        pixel_aspect_ratio: A pixel's height over its width in the frame that was decoded last. None if it is square.
    """

    file_type: ClassVar[FileType]
    frame_count: int
    tags = DicomTags()
    regions: tuple[UltrasoundRegion, ...] = ()
    pixel_aspect_ratio: float | None = None

    def iter_frames(self, indices: Sequence[int] | None = None) -> Iterator[IndexedFrame]:
        """Yield upright grayscale frames. Only one iterator may be in use at a time, since they share the file.

        Args:
            indices: Ascending frame indices. The default is all frames.

        Raises:
            InputError: If a frame cannot be decoded or exceeds a limit.
        """
        frames = self.decode_frames(indices)
        while True:
            # The context must not span the `yield`, or its warning filter would apply to the caller's code.
            with translate_decoder_errors(self.file_type):
                frame = next(frames, None)
            if frame is None:
                return
            yield frame

    def iter_square_pixel_frames(self, indices: Sequence[int] | None = None) -> Iterator[SquarePixelFrame]:
        """Yield the frames of `iter_frames`, resampled if their pixels are not square."""
        for index, image in self.iter_frames(indices):
            yield resample_to_square_pixels(index, image, self.regions, self.pixel_aspect_ratio)

    @abstractmethod
    def decode_frames(self, indices: Sequence[int] | None) -> Iterator[IndexedFrame]:
        """Implement `iter_frames` as a generator. It may raise any exception of the underlying library."""


def create_corrupt_file_error(file_type: FileType) -> InputError:
    """Return the error for a file that has valid magic bytes and invalid content."""
    return InputError(f"the {file_type} is truncated or damaged", code=ErrorCode.DECODE_FAILED)


@contextmanager
def translate_library_errors(create_error: Callable[[Exception], InputError]) -> Iterator[None]:
    """Replace a library's exception with the result of `create_error`, and suppress its warnings.

    A library's text may quote the file's name or a tag value. The original exception remains the `__cause__`, which
    may be written to the site's log only.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (SonofleetError, ImportError):
        raise
    except Exception as error:  # Libraries raise exceptions of any type on corrupt data.
        raise create_error(error) from error


def translate_decoder_errors(file_type: FileType | None) -> AbstractContextManager[None]:
    """Convert a decoder's exception to an `InputError` with a constant message. See `translate_library_errors`.

    Args:
        file_type: The type being decoded, or None if the file is only being opened or read.
    """
    return translate_library_errors(partial(_create_decoder_error, file_type))


def _create_decoder_error(file_type: FileType | None, cause: Exception) -> InputError:
    if isinstance(cause, Image.DecompressionBombError):
        return create_frame_size_error()
    if isinstance(cause, MemoryError):
        return InputError("decoding exceeded the memory limit", code=ErrorCode.OUT_OF_MEMORY)
    if file_type is not None:
        return create_corrupt_file_error(file_type)
    return InputError(f"cannot open the file: {describe_os_error(cause)}", code=ErrorCode.FILE_UNREADABLE)
