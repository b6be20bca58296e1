"""Run sonofleet's models on arrays and files.

Function-level imports keep `import pipeline.api` fast and free of torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, overload

import numpy as np
from PIL import Image

from pipeline.api.boxes import Boxes, validate_image
from pipeline.core.detections import Detections
from pipeline.core.errors import ErrorCode, UnsupportedInputError
from pipeline.core.geometry import GrayImage
from pipeline.core.records import FrameResult, Verdict
from pipeline.core.settings import ScreenSettings, ViewSetName

if TYPE_CHECKING:
    import torch

    from pipeline.data.decoders.pixel_aspect import SquarePixelFrame
    from pipeline.screening.local import LocalScreener

type Scan = np.ndarray | Image.Image | str | Path

_DEFAULT_PLOT_MIN_SCORE = 0.3


class Result(Boxes):
    """One image's `Boxes`, with its plane and verdict. It unpacks to `(xyxy, scores, labels)`.

    Attributes:
        image: The image in gray levels, in the pixels of the boxes.
        plane: None if the model names no plane, or the image shows no scan.
        plane_score: The calibrated probability of `plane`.
        verdict: None if no model grades the plane, or the image shows no scan.
        quality: From 0 to 1, or None without a verdict.
        reasons: Why the verdict is not `standard`.
    """

    image: GrayImage
    plane: str | None = None
    plane_score: float | None = None
    verdict: Verdict | None = None
    quality: float | None = None
    reasons: tuple[str, ...] = ()
    _class_names: tuple[str, ...] = ()

    def plot(self, min_score: float = _DEFAULT_PLOT_MIN_SCORE) -> Image.Image:
        """Draw the image with the boxes that reach `min_score`, below its plane, verdict and reasons."""
        from pipeline.inference.visualization import draw_annotated_frame

        label_indices = [self._class_names.index(name) for name in self.labels]
        detections = Detections.from_arrays(self.xyxy, self.scores, label_indices)
        verdict = self.verdict or ("not graded" if self.plane else "no scan")
        title = ", ".join(filter(None, [self.plane, verdict, *self.reasons]))
        return draw_annotated_frame(self.image, detections[detections.scores >= min_score], self._class_names, title)


class LoadedModel:
    """Screens images as `sonofleet screen` does. Use `load` to get one."""

    def __init__(self, screener: "LocalScreener", settings: ScreenSettings) -> None:
        self._screener = screener
        self._settings = settings

    @overload
    def __call__(self, scans: Scan, views: ViewSetName | None = None) -> Result: ...

    @overload
    def __call__(self, scans: list[Scan] | tuple[Scan, ...], views: ViewSetName | None = None) -> list[Result]: ...

    def __call__(self, scans: Scan | Sequence[Scan], views: ViewSetName | None = None) -> Result | list[Result]:
        """Screen one scan, or a list of them, which gives a list.

        Args:
            scans: Each is a uint8 array, a PIL image, or the path of a file whose first frame is used.
            views: Overrides that of `load`.
        """
        settings = replace(self._settings, views=views) if views else self._settings
        if isinstance(scans, np.ndarray | Image.Image | str | Path):
            return next(self._screen_batch([scans], settings))
        batches = batched(scans, self._screener.batch_size)
        return [result for batch in batches for result in self._screen_batch(batch, settings)]

    def _screen_batch(self, scans: Sequence[Scan], settings: ScreenSettings) -> Iterator[Result]:
        from pipeline.screening.dispatch import require_output, screen_frames
        from pipeline.screening.local import prepare_frame

        frames = [_read_scan(scan) for scan in scans]
        prepared_frames = {}
        for index, frame in enumerate(frames):
            try:
                prepared_frames[index] = prepare_frame(frame.image, frame.regions, frame.stored_size_hw)
            except UnsupportedInputError as error:
                if error.code is not ErrorCode.NO_SCAN:
                    raise
        outputs = screen_frames(prepared_frames.values(), self._screener, settings.views, settings.fusion)
        frame_results = dict(zip(prepared_frames, map(require_output, outputs), strict=True))
        for index, frame in enumerate(frames):
            yield self._build_result(frame, frame_results.get(index))

    def _build_result(self, frame: "SquarePixelFrame", frame_result: FrameResult | None) -> Result:
        detections = frame_result.detections.sort_by_score() if frame_result else Detections.empty()
        grader = self._screener.models.get_grader(frame_result.plane if frame_result else None)
        class_names = grader.model.manifest.class_names if grader else ()
        result = Result(detections.xyxy, detections.scores, np.array(class_names, str)[detections.labels])
        result._class_names = class_names
        result.image = np.asarray(Image.fromarray(frame.image).resize(frame.stored_size_hw[::-1]))
        if frame_result and frame_result.recognition:
            result.plane = frame_result.recognition.plane
            result.plane_score = frame_result.recognition.score
        if frame_result and frame_result.assessment:
            result.verdict = frame_result.assessment.verdict
            result.quality = frame_result.assessment.quality
            result.reasons = tuple(reason.text for reason in frame_result.assessment.reasons)
        return result


def load(
    model: str | Path | None = None, *, views: ViewSetName = "fast", device: "str | torch.device | None" = None
) -> LoadedModel:
    """Load sonofleet's models.

    Args:
        model: A bundled name, a model directory or a model store, which then grades every image. By default, each
            image goes to the bundled model of its plane.
        views: `fast`, `paper` or `single`, as for `--views`.
        device: Such as `cpu` or `cuda:1`. By default, CUDA if it is available.

    Raises:
        ConfigError: If `model` or `views` is unknown.
        ValueError: If `device` is not available.
    """
    from pipeline.screening.exam_protocol import load_exam_protocol
    from pipeline.screening.local import LocalScreener
    from pipeline.screening.model_selection import select_models

    settings = ScreenSettings(views)
    models = select_models(model=model, protocol=None, exam_protocol=load_exam_protocol(), store=None)
    return LoadedModel(LocalScreener(models, models.resolve_precision(settings), device), settings)


def _read_scan(scan: Scan) -> "SquarePixelFrame":
    from pipeline.data.decoders.dispatch import read_square_pixel_frame
    from pipeline.data.decoders.grayscale import convert_to_grayscale
    from pipeline.data.decoders.pixel_aspect import resample_to_square_pixels

    if isinstance(scan, str | Path):
        return read_square_pixel_frame(Path(scan))
    image = scan if isinstance(scan, Image.Image) else Image.fromarray(validate_image(scan))
    return resample_to_square_pixels(0, convert_to_grayscale(image), (), None)
