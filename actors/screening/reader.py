"""Reader actors. Decoding runs in separate processes, because a damaged file can crash or hang a decoder."""

import logging
import queue
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from actors.runtime.remote_errors import RemoteError, capture_errors, unwrap_result
from actors.runtime.resources import configure_actor, get_node_selector
from pipeline.core.errors import ErrorCode, InputError, WorkerError
from pipeline.core.geometry import GrayImage
from pipeline.core.records import DicomTags, FileResult, FrameInfo
from pipeline.data.decoders.error_tags import attach_tags_to_errors
from pipeline.data.keyframes import DistinctFrames
from pipeline.data.sources import InputFile, InputSource
from pipeline.screening.frame_reader import LocalFrameReader
from pipeline.screening.interfaces import DecodedFrame
from pipeline.storage.site_log import configure_logging

logger = logging.getLogger(__name__)

_MAX_MEMORY_BYTES = 6 * 2**30
_START_TIMEOUT_S = 300
_START_ATTEMPTS = 3
_DECODE_TIMEOUT_S = 60
_MIN_BYTES_PER_SECOND = 500_000
_MIN_FRAMES_PER_SECOND = 100
_DECODE_ATTEMPTS = 2


@dataclass(frozen=True)
class _ReadMetadata:
    """What the coordinator needs of one read. The pixels are a second return value, which it never fetches."""

    file_result: FileResult | None
    frame_info: FrameInfo | None
    duration_s: float


type _ReadOutput = tuple[_ReadMetadata | RemoteError, GrayImage | None]


class ReaderActor:
    """Exposes a `LocalFrameReader`."""

    def __repr__(self) -> str:
        return "reads and decodes"

    def initialize(self, source: InputSource) -> None:
        """Not the constructor, whose arguments pass through the head node: an S3 source holds credentials."""
        configure_logging()
        self._reader = LocalFrameReader(source)
        # A core dump would contain pixels.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, hard_limit))

    def open_file(self, file: InputFile) -> _ReadOutput:
        return self._split_output(lambda: self._reader.open_file(file))

    def read_next_frame(self) -> _ReadOutput:
        return self._split_output(lambda: (None, self._reader.read_next_frame()))

    @capture_errors("decoding")
    def read_tags(self, file: InputFile) -> DicomTags:
        return self._reader.read_tags(file)

    @capture_errors("decoding")
    def select_frames(self, indices: Sequence[int] | None) -> None:
        self._reader.select_frames(indices)

    @capture_errors("decoding")
    def find_distinct_frames(self) -> DistinctFrames:
        return self._reader.find_distinct_frames()

    @capture_errors("decoding")
    def sample_panes(self, file: InputFile, max_frames: int) -> list[GrayImage]:
        return self._reader.sample_panes(file, max_frames)

    def _split_output(self, read: Callable[[], tuple[FileResult | None, DecodedFrame | None]]) -> _ReadOutput:
        """Call `read`, and separate the metadata from the pixels."""
        start_time = time.monotonic()
        result = capture_errors("decoding")(read)()
        if isinstance(result, RemoteError):
            return result, None
        file_result, frame = result
        duration_s = time.monotonic() - start_time
        if frame is None:
            return _ReadMetadata(file_result, None, duration_s), None
        return _ReadMetadata(file_result, frame.info, duration_s), frame.image


class RemoteFrameReader:
    """Implements `FrameReader` on one `ReaderActor`. Methods raise `RayError` if the actor dies or times out.

    Attributes:
        read_seconds: Time that the actor has spent decoding frames.
        timeout_s: Limit of each call for the current file.
    """

    def __init__(self, actor_name: str, source: InputSource) -> None:
        self.read_seconds = 0.0
        self.timeout_s: float = _DECODE_TIMEOUT_S
        self._actor_name = actor_name
        self._source = source
        self.start_actor()

    def start_actor(self) -> None:
        # On the node that listed the files, since a local path may not exist on another.
        actor_class = configure_actor(ReaderActor, self._actor_name, num_cpus=0, label_selector=get_node_selector())
        self._actor = actor_class.remote()
        self._initialization_ref: ray.ObjectRef | None = self._actor.initialize.remote(self._source)

    def stop_actor(self) -> None:
        ray.kill(self._actor)

    def prepare_for_file(self, file: InputFile) -> None:
        """Wait until the actor has started, so that its start-up does not count against the timeout of `file`."""
        self._wait_until_initialized()
        # A file takes up to two requests, and each may be retried through an outage.
        retry_allowance_s = 2 * self._source.outage_timeout_s
        self.timeout_s = _DECODE_TIMEOUT_S + file.size_bytes / _MIN_BYTES_PER_SECOND + retry_allowance_s

    def open_file(self, file: InputFile) -> tuple[FileResult, DecodedFrame | None]:
        result, frame = self._read_frame(self._actor.open_file, file)
        # One call may decode every frame, and a static video has many frames for its size.
        self.timeout_s += result.frame_count // _MIN_FRAMES_PER_SECOND
        return result, frame

    def read_tags(self, file: InputFile) -> DicomTags:
        return self._get_result(self._actor.read_tags.remote(file))

    def read_frames(self, indices: Sequence[int] | None) -> Iterator[DecodedFrame]:
        self._get_result(self._actor.select_frames.remote(indices))
        while True:
            _, frame = self._read_frame(self._actor.read_next_frame)
            if frame is None:
                return
            yield frame

    def find_distinct_frames(self) -> DistinctFrames:
        return self._get_result(self._actor.find_distinct_frames.remote())

    def sample_panes(self, file: InputFile, max_frames: int) -> list[GrayImage]:
        return self._get_result(self._actor.sample_panes.remote(file, max_frames))

    def _wait_until_initialized(self) -> None:
        for _ in range(_START_ATTEMPTS):
            if self._initialization_ref is None:
                return
            try:
                ray.get(self._initialization_ref, timeout=_START_TIMEOUT_S)
                self._initialization_ref = None
                return
            except RayError:
                logger.warning("a reader actor died at start-up", exc_info=True)
                self.start_actor()
        raise WorkerError("reader actors crash at start-up; check the node's free memory")

    def _read_frame(self, actor_method: Any, *args: Any) -> tuple[Any, DecodedFrame | None]:
        metadata_ref, image_ref = actor_method.options(num_returns=2).remote(*args)
        metadata: _ReadMetadata = self._get_result(metadata_ref)
        self.read_seconds += metadata.duration_s
        frame = None if metadata.frame_info is None else DecodedFrame(metadata.frame_info, image_ref)
        return metadata.file_result, frame

    def _get_result(self, result_ref: ray.ObjectRef) -> Any:
        return unwrap_result(ray.get(result_ref, timeout=self.timeout_s))


class RemoteReaderPool:
    """Implements `ReaderPool` on reader actors. Thread-safe."""

    def __init__(self, reader_count: int, source: InputSource, site_name: str) -> None:
        self._readers = [RemoteFrameReader(f"{site_name} reader {index + 1}", source) for index in range(reader_count)]
        self._idle_readers: queue.SimpleQueue[RemoteFrameReader] = queue.SimpleQueue()
        for reader in self._readers:
            self._idle_readers.put(reader)
        self._is_closed = False

    @property
    def read_seconds(self) -> float:
        """Time spent decoding, summed over the actors."""
        return sum(reader.read_seconds for reader in self._readers)

    def run_with_reader[T](self, file: InputFile, operation: Callable[[RemoteFrameReader], T]) -> T:
        """Call `operation` with exclusive use of a reader. If the actor dies, replace it and retry once.

        Raises:
            InputError: If `file` crashes the reader twice, or its decoding times out. It has the file's tags if
                the header alone can be read.
        """
        reader = self._idle_readers.get()
        try:
            error = InputError("the decoder crashes on this file", code=ErrorCode.READER_CRASHED)
            for _ in range(_DECODE_ATTEMPTS):
                self._require_open()
                try:
                    reader.prepare_for_file(file)
                    return operation(reader)
                except GetTimeoutError:
                    self._restart_reader(reader)
                    message = f"decoding timed out after {reader.timeout_s:.0f} s"
                    error = InputError(message, code=ErrorCode.DECODE_TIMEOUT)
                    break
                except RayError:
                    self._restart_reader(reader)
                    logger.warning("a reader actor died while decoding %r", file.source, exc_info=True)
            # Without its tags, the file would not count for its exam, which could then be falsely incomplete.
            with attach_tags_to_errors(self._try_read_tags(file, reader)):
                raise error
        finally:
            self._idle_readers.put(reader)

    def sample_panes(self, file: InputFile, max_frames: int) -> list[GrayImage]:
        """Return the panes of up to `max_frames` dissimilar frames of `file`."""
        return self.run_with_reader(file, lambda reader: reader.sample_panes(file, max_frames))

    def close(self) -> None:
        """Kill all actors."""
        self._is_closed = True
        for reader in self._readers:
            reader.stop_actor()

    def _try_read_tags(self, file: InputFile, reader: RemoteFrameReader) -> DicomTags:
        """Return empty tags on failure. The actor reads them, since the header may be what crashes or hangs."""
        try:
            reader.prepare_for_file(file)
            return reader.read_tags(file)
        except InputError as error:
            logger.warning("cannot read the header of %r: %s", file.source, error)
        except RayError:
            self._restart_reader(reader)
            logger.warning("a reader actor died or hung on the header of %r", file.source, exc_info=True)
        return DicomTags()

    def _restart_reader(self, reader: RemoteFrameReader) -> None:
        self._require_open()
        reader.stop_actor()
        reader.start_actor()

    def _require_open(self) -> None:
        if self._is_closed:
            raise WorkerError("the reader pool has been stopped")


@contextmanager
def start_reader_pool(reader_count: int, source: InputSource, site_name: str) -> Iterator[RemoteReaderPool]:
    """Run `reader_count` reader actors on this node until exit."""
    readers = RemoteReaderPool(reader_count, source, site_name)
    try:
        yield readers
    finally:
        readers.close()
