"""`Screener` and `ReaderPool` in the calling process, without Ray."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import batched
from typing import Self

import torch

from pipeline.core.errors import InputError
from pipeline.core.geometry import FloatArray, GrayImage, SizeHW
from pipeline.core.records import FrameResult, UltrasoundRegion
from pipeline.core.settings import FusionName, Precision, ScreenSettings, get_frame_batch_size
from pipeline.data.orientation.estimator import add_orientation_candidates
from pipeline.data.reader import describe_frame
from pipeline.data.sources import InputFile, InputSource
from pipeline.inference.sharding import plan_shards
from pipeline.models.artifact import Model
from pipeline.screening.detection_stage import detect_shards
from pipeline.screening.dispatch import require_output, screen_frames
from pipeline.screening.frame_reader import LocalFrameReader
from pipeline.screening.fusion_stage import assess_batch
from pipeline.screening.interfaces import DecodedFrame, FrameReader
from pipeline.screening.model_set import ModelSet
from pipeline.screening.networks import LoadedNetworks
from pipeline.screening.protocol import PlaneProtocol

_DEFAULT_SETTINGS = ScreenSettings()


class LocalScreener:
    """Runs the stages that the detector and fusion actors run, with one detector."""

    max_batches_in_flight = 1

    def __init__(
        self, models: ModelSet, precision: Precision = "auto", device: str | torch.device | None = None
    ) -> None:
        self.models = models
        self.router = models.router
        self.networks = LoadedNetworks(models, precision, device)
        self.batch_size = get_frame_batch_size(on_gpu=self.networks.device.type == "cuda")
        self._assessors = models.create_assessors()

    @classmethod
    def from_model(cls, model: Model, protocol: PlaneProtocol | None = None, precision: Precision = "auto") -> Self:
        """Grade every frame with `model`. The default protocol is the one that fits its classes."""
        return cls(ModelSet.from_model(model, protocol), precision)

    def classify_frames(self, frames: Iterable[DecodedFrame]) -> Iterator[FloatArray | InputError]:
        """See `Screener.classify_frames`."""
        for batch in batched(frames, self.batch_size):
            yield from self.networks.classify_frames([frame.info for frame in batch], [frame.image for frame in batch])

    def grade_frames(
        self, frames: Iterable[DecodedFrame], plane: str | None, view_set: str, fusion: FusionName
    ) -> Iterator[FrameResult | InputError]:
        """See `Screener.grade_frames`."""
        predictor = self.networks.predictors[plane]
        for batch in batched(frames, self.batch_size):
            frame_infos = [frame.info for frame in batch]
            images = {batch_index: frame.image for batch_index, frame in enumerate(batch)}
            [shards] = plan_shards(frame_infos, view_set, predictor.manifest, backlogs=[0])
            shard_outputs = detect_shards(predictor, images, shards, view_set)
            yield from assess_batch(self._assessors[plane], frame_infos, shard_outputs, fusion)

    def screen_image(
        self,
        image: GrayImage,
        regions: tuple[UltrasoundRegion, ...] = (),
        settings: ScreenSettings = _DEFAULT_SETTINGS,
    ) -> FrameResult:
        """Screen one (height, width) uint8 image, whose DICOM header declared `regions`.

        Raises:
            InputError: If the image cannot be screened.
        """
        [frame_result] = screen_frames([prepare_frame(image, regions)], self, settings.views, settings.fusion)
        return require_output(frame_result)


def prepare_frame(
    image: GrayImage, regions: tuple[UltrasoundRegion, ...] = (), stored_size_hw: SizeHW | None = None
) -> DecodedFrame:
    """Find the panes of an image, as a reader does. `stored_size_hw` is its size before resampling to square pixels.

    Raises:
        UnsupportedInputError: If the image shows no scan.
    """
    frame_info = replace(describe_frame(0, image, regions), stored_size_hw=stored_size_hw)
    return DecodedFrame(add_orientation_candidates(frame_info, image), image)


class LocalReaderPool:
    """Decodes in the calling thread. Unlike reader actors, it cannot survive a decoder that crashes or hangs."""

    def __init__(self, source: InputSource) -> None:
        self._source = source

    def run_with_reader[T](self, file: InputFile, operation: Callable[[FrameReader], T]) -> T:
        """See `ReaderPool.run_with_reader`."""
        with closing(LocalFrameReader(self._source)) as reader:
            return operation(reader)
