"""The in-process `FrameReader`. Reader actors wrap it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pipeline.core.errors import SonofleetError, create_internal_input_error
from pipeline.core.geometry import GrayImage
from pipeline.core.records import DicomTags, FileResult
from pipeline.data.decoders.error_tags import attach_tags_to_errors
from pipeline.data.keyframes import DistinctFrames
from pipeline.data.orientation.estimator import add_orientation_candidates
from pipeline.data.reader import FileReader
from pipeline.data.sources import InputFile, InputSource
from pipeline.screening.interfaces import DecodedFrame


@contextmanager
def _isolate_file_errors() -> Iterator[None]:
    """Turn an unexpected exception into an `InputError`, so that one unusual file cannot stop every run."""
    try:
        yield
    except (SonofleetError, ImportError, OSError):
        # A missing decoder or a full temporary directory is not the file's fault.
        raise
    except Exception as error:
        raise create_internal_input_error("decoding", error) from None


class LocalFrameReader:
    """Implements `FrameReader` on the files of `source`."""

    def __init__(self, source: InputSource) -> None:
        self._file_reader = FileReader(source)

    @_isolate_file_errors()
    def open_file(self, file: InputFile) -> tuple[FileResult, DecodedFrame | None]:
        result = self._file_reader.open_file(file)
        with attach_tags_to_errors(result.tags):
            frame = self.read_next_frame() if result.frame_count == 1 else None
        return result, frame

    @_isolate_file_errors()
    def read_tags(self, file: InputFile) -> DicomTags:
        """Return the tags of `file` without decoding any frame."""
        return self._file_reader.read_tags(file)

    def read_frames(self, indices: Sequence[int] | None) -> Iterator[DecodedFrame]:
        self.select_frames(indices)
        return iter(self.read_next_frame, None)

    @_isolate_file_errors()
    def select_frames(self, indices: Sequence[int] | None) -> None:
        """Choose the frames that `read_next_frame` returns."""
        self._file_reader.select_frames(indices)

    @_isolate_file_errors()
    def read_next_frame(self) -> DecodedFrame | None:
        """Return the next selected frame, or None after the last."""
        frame = self._file_reader.read_next_frame()
        if frame is None:
            return None
        frame_info, image = frame
        return DecodedFrame(add_orientation_candidates(frame_info, image), image)

    @_isolate_file_errors()
    def find_distinct_frames(self) -> DistinctFrames:
        return self._file_reader.find_distinct_frames()

    @_isolate_file_errors()
    def sample_panes(self, file: InputFile, max_frames: int) -> list[GrayImage]:
        """Return the panes of up to `max_frames` dissimilar frames of `file`."""
        return self._file_reader.sample_panes(file, max_frames)

    def close(self) -> None:
        """Close the open file."""
        self._file_reader.close()
