"""The interfaces of the screening flow.

`pipeline.screening.local` implements them in one process, and `actors.screening` on Ray actors.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.core.errors import InputError
from pipeline.core.geometry import FloatArray
from pipeline.core.records import FileResult, FrameInfo, FrameResult
from pipeline.core.settings import FusionName
from pipeline.data.keyframes import DistinctFrames
from pipeline.data.sources import InputFile
from pipeline.screening.routing import Router


@dataclass(frozen=True)
class DecodedFrame:
    """A frame's metadata and pixels. `image` is a `GrayImage`, or on Ray a reference to one in the object store."""

    info: FrameInfo
    image: Any


class FrameReader(Protocol):
    """Decodes one file at a time. Every method raises `InputError` if the file is at fault."""

    def open_file(self, file: InputFile) -> tuple[FileResult, DecodedFrame | None]:
        """Return the file's metadata, without frame results, and its frame if it has exactly one."""

    def read_frames(self, indices: Sequence[int] | None) -> Iterator[DecodedFrame]:
        """Stream the open file's frames at the ascending `indices`, or all of them."""

    def find_distinct_frames(self) -> DistinctFrames:
        """Return the open file's frames without runs of near-duplicates."""


class ReaderPool(Protocol):
    """Lends readers to the flow's threads."""

    def run_with_reader[T](self, file: InputFile, operation: Callable[[FrameReader], T]) -> T:
        """Call `operation`, which reads `file`, with exclusive use of a reader."""


class Screener(Protocol):
    """Classifies, detects, fuses and assesses decoded frames.

    Each method yields one output per frame, in order, which is an `InputError` if that frame alone fails.
    """

    @property
    def router(self) -> Router | None:
        """None if there is no classifier."""

    @property
    def batch_size(self) -> int:
        """Maximum number of frames that are processed together."""

    @property
    def max_batches_in_flight(self) -> int:
        """Number of concurrent batches that keeps all detectors busy."""

    def classify_frames(self, frames: Iterable[DecodedFrame]) -> Iterator[FloatArray | InputError]:
        """Yield each frame's probabilities, of shape (panes, planes). Call it only if there is a `router`."""

    def grade_frames(
        self, frames: Iterable[DecodedFrame], plane: str | None, view_set: str, fusion: FusionName
    ) -> Iterator[FrameResult | InputError]:
        """Yield each frame's result from the grader of `plane`, which is None for a model that names no plane."""
