"""Reopening the input files that stored rows refer to."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeline.core.errors import ErrorCode, InputError
from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.dispatch import open_decoder
from pipeline.data.decoders.file_types import HEADER_SIZE_BYTES
from pipeline.data.masking import mask_stored_frame
from pipeline.data.reader import compute_file_digest
from pipeline.data.sources import InputFile, InputSource, create_input_source
from pipeline.results.queries import get_panes, group_rows_by_source
from pipeline.results.schema import ImageRow
from pipeline.results.store import ResultStore
from pipeline.storage.paths import Location

logger = logging.getLogger(__name__)

SOURCE_FRAME_COLUMNS = ("source", "path", "frame", "input", "digest", "panes")
"""The `images` columns that `SourceFrameReader` needs."""

# How `InputFile.source` spells a byte that is not valid UTF-8.
_ESCAPED_BYTE_PATTERN = re.compile(rb"\\x([89a-f][0-9a-f])")


class SourceFrameReader:
    """Reads the files and frames of `images` rows.

    Args:
        store: The results that the rows are from.
        input_location: Overrides the recorded input directory, for when the files have moved.
    """

    def __init__(self, store: ResultStore, input_location: Location | None = None) -> None:
        self._store = store
        self._input_location = input_location
        self._sources_by_input_id: dict[str, InputSource | None] = {}

    @contextmanager
    def open_file(self, row: ImageRow) -> Iterator[Path]:
        """Yield a local path to the file that was screened.

        Raises:
            InputError: If the file is missing, or its content differs, so that the stored boxes would not apply.
        """
        source = self._get_source(row["input"])
        if source is None:
            raise InputError("the input directory is not recorded", code=ErrorCode.FILE_UNREADABLE)
        with ExitStack() as stack:
            # An S3 key is always UTF-8.
            original_name = row["path"] if source.is_remote else _unescape_name(row["path"])
            try:
                path = _open_unchanged_file(stack, source, original_name, row["digest"])
            except InputError:
                if original_name == row["path"]:
                    raise
                # The name may contain a literal backslash instead.
                path = _open_unchanged_file(stack, source, row["path"], row["digest"])
            yield path

    def iter_masked_frames(self, rows: Iterable[ImageRow]) -> Iterator[tuple[ImageRow, GrayImage]]:
        """Yield each row with its frame, masked outside the tissue.

        Files that are missing or changed are omitted, and so are frames without tissue.
        """
        for source, file_rows in group_rows_by_source(rows).items():
            try:
                yield from self._iter_file_frames(file_rows)
            except InputError as error:
                # No traceback: an archived input directory gives one record for each of its files.
                logger.info("cannot reopen %r: %s", source, error)

    def _iter_file_frames(self, file_rows: Sequence[ImageRow]) -> Iterator[tuple[ImageRow, GrayImage]]:
        with self.open_file(file_rows[0]) as path, open_decoder(path) as decoder:
            frames = decoder.iter_frames([row["frame"] for row in file_rows])
            for row, (_, image) in zip(file_rows, frames, strict=False):
                masked_image = mask_stored_frame(image, get_panes(row), decoder.pixel_aspect_ratio)
                # Format version 1 also stored frames that contain no scan.
                if masked_image.any():
                    yield row, masked_image

    def _get_source(self, input_id: str) -> InputSource | None:
        if input_id not in self._sources_by_input_id:
            location = self._input_location or self._store.read_input_location(input_id)
            self._sources_by_input_id[input_id] = None if location is None else create_input_source(location)
        return self._sources_by_input_id[input_id]


def _unescape_name(stored_path: str) -> str:
    """Invert `InputFile.source`."""
    name_bytes = _ESCAPED_BYTE_PATTERN.sub(lambda match: bytes([int(match[1], 16)]), stored_path.encode())
    return os.fsdecode(name_bytes)


def _open_unchanged_file(stack: ExitStack, source: InputSource, name: str, digest: str) -> Path:
    # The size is not stored. This value lets a remote source fetch the header.
    path = stack.enter_context(source.open_file(InputFile(name, size_bytes=HEADER_SIZE_BYTES)))
    if compute_file_digest(path) != digest:
        raise InputError("the file has changed since it was screened", code=ErrorCode.FILE_CHANGED)
    return path
