"""The screening flow: from listed files to one `FileResult` each."""

import logging
import math
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, islice

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError
from pipeline.core.records import FileResult
from pipeline.core.settings import ScreenSettings
from pipeline.data.decoders.error_tags import attach_tags_to_errors
from pipeline.data.reader import build_error_result
from pipeline.data.sources import InputFile
from pipeline.screening.clips import screen_clip
from pipeline.screening.dispatch import screen_frames
from pipeline.screening.interfaces import DecodedFrame, FrameReader, ReaderPool, Screener

logger = logging.getLogger(__name__)

_IDLE_INTERVAL_S = 1


def screen_files(
    files: Sequence[InputFile], readers: ReaderPool, screener: Screener, settings: ScreenSettings
) -> Generator[list[FileResult], None, None]:
    """Screen files in concurrent batches.

    A batch starts only when the caller has consumed another's results, so a slow consumer applies backpressure.

    Yields:
        Finished results, in any order. An empty list is yielded after each second without one, so that the caller
        can do periodic work.

    Raises:
        SonofleetError: For any failure that is not the fault of one file.
    """
    if not files:
        return
    # A short list is spread over all detectors instead of filling one batch.
    batch_size = min(screener.batch_size, math.ceil(len(files) / screener.max_batches_in_flight))
    remaining_batches = batched(files, batch_size)
    batch_queue: queue.SimpleQueue[Sequence[InputFile] | None] = queue.SimpleQueue()
    result_queue: queue.SimpleQueue[list[FileResult] | BaseException] = queue.SimpleQueue()

    def run_worker() -> None:
        try:
            for batch in iter(batch_queue.get, None):
                for results in screen_batch(batch, readers, screener, settings):
                    result_queue.put(results)
        except BaseException as error:
            result_queue.put(error)

    initial_batches = list(islice(remaining_batches, screener.max_batches_in_flight))
    for batch in initial_batches:
        batch_queue.put(batch)
        # Unlike an executor's threads, daemon threads cannot delay the exit after Ctrl-C.
        threading.Thread(target=run_worker, daemon=True).start()

    started_batch_count = len(initial_batches)
    finished_file_count = 0
    try:
        while finished_file_count < len(files):
            results = _wait_for_results(result_queue)
            finished_file_count += len(results)
            while started_batch_count < len(initial_batches) + finished_file_count // batch_size:
                batch_queue.put(next(remaining_batches, None))
                started_batch_count += 1
            yield results
    finally:
        for _ in initial_batches:
            batch_queue.put(None)


def _wait_for_results(result_queue: queue.SimpleQueue[list[FileResult] | BaseException]) -> list[FileResult]:
    try:
        results = result_queue.get(timeout=_IDLE_INTERVAL_S)
    except queue.Empty:
        return []
    if isinstance(results, BaseException):
        raise results
    return results


def screen_batch(
    files: Sequence[InputFile], readers: ReaderPool, screener: Screener, settings: ScreenSettings
) -> Iterator[list[FileResult]]:
    """Screen one batch of files, and yield exactly one result for each.

    Single-frame files are screened together. A clip is streamed while its reader holds it open, and its result is
    yielded at once.
    """
    stills: list[tuple[InputFile, FileResult, DecodedFrame]] = []
    for file in files:
        try:
            result, frame = readers.run_with_reader(file, partial(_read_file, file, screener, settings))
        except InputError as error:
            yield [_handle_input_error(file, error)]
            continue
        if frame is None:
            yield [result]
        else:
            stills.append((file, result, frame))
    if not stills:
        return

    frame_results = screen_frames([frame for _, _, frame in stills], screener, settings.views, settings.fusion)
    results = []
    for (file, result, _), frame_result in zip(stills, frame_results, strict=True):
        if isinstance(frame_result, InputError):
            results.append(replace(_handle_input_error(file, frame_result), tags=result.tags, date=result.date))
        else:
            results.append(replace(result, frames=(frame_result,)))
    yield results


def _read_file(
    file: InputFile, screener: Screener, settings: ScreenSettings, reader: FrameReader
) -> tuple[FileResult, DecodedFrame | None]:
    """Return a still's metadata and frame, or a clip's complete result and None."""
    result, frame = reader.open_file(file)
    if frame is not None:
        return result, frame
    with attach_tags_to_errors(result.tags):
        frame_results = screen_clip(reader, result.frame_count, screener, settings)
        if not frame_results:
            raise InputError("the file contains no frame", code=ErrorCode.FILE_EMPTY)
    return replace(result, frames=tuple(frame_results)), None


def _handle_input_error(file: InputFile, error: InputError) -> FileResult:
    if isinstance(error, UnsupportedInputError):
        logger.info("skipped %r: %s", file.source, error)
    else:
        logger.warning("failed %r (%s): %s", file.source, error.code, error, exc_info=error)
    return build_error_result(file, error)
