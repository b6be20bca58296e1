"""The records that screening produces for a frame, a file and a run."""

import datetime
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

import numpy as np

from pipeline.core.detections import Detections
from pipeline.core.errors import ErrorCode
from pipeline.core.geometry import FloatArray, SizeHW, Window, compute_containment_mask, scale_window
from pipeline.core.orientation import OrientationCandidate
from pipeline.core.planes import STANDARD_PLANES

type FileStatus = Literal["ok", "skipped", "failed"]
type Verdict = Literal["standard", "non-standard", "review"]

VERDICTS_WORST_FIRST: tuple[Verdict, ...] = ("non-standard", "review", "standard")


class ReasonCode(StrEnum):
    """Why a frame is not standard, as stored in the `reason_codes` column."""

    OTHER_PLANE = "other_plane"
    FEW_STRUCTURES = "few_structures"
    STRUCTURE_MISSING = "structure_missing"
    STRUCTURE_UNCLEAR = "structure_unclear"
    VIEWS_DISAGREE = "views_disagree"
    UNUSUAL_LAYOUT = "unusual_layout"


@dataclass(frozen=True)
class Reason:
    """One cause of a verdict: its code, and its text for a reader."""

    code: ReasonCode
    text: str


def get_latest_current_date() -> datetime.date:
    """Return tomorrow's date, which is already current in some time zones. Any later acquisition date is wrong."""
    return datetime.date.today() + datetime.timedelta(days=1)


@dataclass(frozen=True)
class DicomTags:
    """The DICOM attributes by which results are grouped. None names a patient, but all stay at the site.

    `descriptions` holds the attributes from which an exam's type is recognized, as (DICOM keyword, text).
    """

    study: str | None = None
    series: str | None = None
    instance: str | None = None
    date: datetime.date | None = None
    make: str | None = None
    scanner_model: str | None = None
    station: str | None = None
    accession: str | None = None
    operator: str | None = None
    descriptions: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class UltrasoundRegion:
    """A 2D tissue region from the DICOM Sequence of Ultrasound Regions, in frame pixels."""

    window_xyxy: Window
    spacing_xy_mm: tuple[float, float] | None = None

    def scale(self, scale_xy: tuple[float, float]) -> "UltrasoundRegion":
        """Map the region to a frame that is resized by `scale_xy`."""
        spacing_xy_mm = self.spacing_xy_mm
        if spacing_xy_mm is not None:
            spacing_xy_mm = (spacing_xy_mm[0] / scale_xy[0], spacing_xy_mm[1] / scale_xy[1])
        return UltrasoundRegion(scale_window(self.window_xyxy, scale_xy), spacing_xy_mm)


@dataclass(frozen=True)
class FrameInfo:
    """The metadata of one decoded frame.

    Attributes:
        index: Zero-based position in its file.
        size_hw: Size of the whole frame.
        panes: The windows that show tissue. Each is screened as an image of its own.
        regions: The regions that the DICOM header declares.
        brightness: Mean gray level of the first pane.
        noise_level: Mean absolute horizontal gradient of the first pane, divided by its brightness.
        stored_size_hw: The frame's size in its file. It differs from `size_hw` if the frame was resampled to
            square pixels, until `to_stored_pixels`.
        orientation_candidates: For each pane that may be rotated or inverted, the orientations to try.
    """

    index: int
    size_hw: SizeHW
    panes: tuple[Window, ...]
    regions: tuple[UltrasoundRegion, ...] = ()
    brightness: float = 0
    noise_level: float = 0
    stored_size_hw: SizeHW | None = field(default=None, kw_only=True)
    orientation_candidates: dict[Window, tuple[OrientationCandidate, ...]] = field(default_factory=dict, hash=False)

    @property
    def stored_scale_xy(self) -> tuple[float, float]:
        """The factors that map this frame's coordinates to those of the frame in the file."""
        scale_y, scale_x = np.divide(self.stored_size_hw or self.size_hw, self.size_hw).tolist()
        return scale_x, scale_y

    def to_stored_pixels(self) -> "FrameInfo":
        """Map all coordinates from a frame that was resampled to square pixels back to the frame in the file."""
        if self.stored_size_hw is None or self.stored_size_hw == self.size_hw:
            return self
        scale_xy = self.stored_scale_xy
        return replace(
            self,
            size_hw=self.stored_size_hw,
            panes=tuple(scale_window(pane, scale_xy) for pane in self.panes),
            regions=tuple(region.scale(scale_xy) for region in self.regions),
        )


@dataclass(frozen=True)
class PlaneRecognition:
    """The plane of a pane, and the classifier's calibrated probability of it."""

    plane: str
    score: float


@dataclass(frozen=True)
class PlaneAssessment:
    """Whether one pane shows the standard plane.

    Attributes:
        verdict: The decision.
        quality: From 0 to 1.
        reasons: Why the verdict is not `standard`.
        missing_structures: Display names of the required structures that were not detected.
        confidence: Mean score of the required structures.
        agreement: Fraction of the detected structures on which the views agree. None for a single view.
    """

    verdict: Verdict
    quality: float
    reasons: tuple[Reason, ...]
    missing_structures: tuple[str, ...]
    confidence: float
    agreement: float | None

    @property
    def sort_key(self) -> tuple[int, float]:
        """Orders panes and frames from worst to best."""
        return VERDICTS_WORST_FIRST.index(self.verdict), self.quality


@dataclass(frozen=True)
class FrameResult:
    """The result of screening one frame. All boxes are in pixels of the whole frame.

    Attributes:
        frame: The frame's metadata.
        detections: The fused boxes of all panes.
        assessment: That of the best graded pane. None if no model grades the frame's plane.
        view_descriptions: The scale and transforms of each fused view.
        heatmap_boxes: A sample of the views' boxes, each scored by its weight in the T³A heatmap.
        recognition: The frame's plane. None if the run has no classifier.
        pane_recognitions: The plane of each of `frame.panes`, if the run has a classifier.
        unconfirmed_planes: Those of them that are recognized only, and that the rest of the clip does not confirm.
    """

    frame: FrameInfo
    detections: Detections
    assessment: PlaneAssessment | None
    view_descriptions: tuple[str, ...] = ()
    heatmap_boxes: Detections = field(default_factory=Detections.empty)
    recognition: PlaneRecognition | None = None
    pane_recognitions: tuple[PlaneRecognition, ...] = ()
    unconfirmed_planes: tuple[str, ...] = ()

    @property
    def plane(self) -> str | None:
        return self.recognition.plane if self.recognition else None

    def require_assessment(self) -> PlaneAssessment:
        """Return `assessment`, for a caller that has every frame graded. Raises `ValueError` if there is none."""
        if self.assessment is None:
            raise ValueError(f"no model grades the frame's plane, {self.plane}")
        return self.assessment

    @property
    def sort_key(self) -> tuple[float, ...]:
        """Orders frames from worst to best: no standard plane, a plane that is only recognized, and a graded one."""
        if self.assessment is not None:
            return (2, *self.assessment.sort_key)
        return (self.plane in STANDARD_PLANES, self.recognition.score if self.recognition else 0)

    def to_stored_pixels(self) -> "FrameResult":
        """See `FrameInfo.to_stored_pixels`."""
        scale_xyxy = np.tile(self.frame.stored_scale_xy, 2)
        return replace(
            self,
            frame=self.frame.to_stored_pixels(),
            detections=self.detections.with_boxes(self.detections.xyxy * scale_xyxy),
            heatmap_boxes=self.heatmap_boxes.with_boxes(self.heatmap_boxes.xyxy * scale_xyxy),
        )

    def get_box_spacing_mm(self) -> FloatArray:
        """Return the (x, y) pixel spacing of the region that contains each box's center, or NaN. Shape (N, 2)."""
        spacing_xy_mm = np.full((len(self.detections), 2), np.nan)
        centers_xy = self.detections.centers_xy
        for region in self.frame.regions:
            is_inside = compute_containment_mask(centers_xy, region.window_xyxy)
            spacing_xy_mm[is_inside] = region.spacing_xy_mm or np.nan
        return spacing_xy_mm


@dataclass(frozen=True)
class FileResult:
    """The result for one input file. Every listed file gets exactly one.

    Attributes:
        source: Path relative to the input directory.
        status: Whether the file was screened.
        reason: Why it was skipped or failed. It never names the file.
        error_code: The same cause, machine-readable.
        signature: Size and modification time or ETag, which tell a rerun that the file is unchanged.
        digest: Hash of the content, which identifies the file after a rename.
        date: Acquisition date, from the tags or else from the modification time.
        tags: Empty unless the file is DICOM.
        frame_count: Number of frames in the file, screened or not.
        frames: The results of the screened frames.
    """

    source: str
    status: FileStatus
    reason: str | None = None
    error_code: ErrorCode | None = None
    signature: str = ""
    digest: str = ""
    date: datetime.date | None = None
    tags: DicomTags = field(default_factory=DicomTags)
    frame_count: int = 0
    frames: tuple[FrameResult, ...] = ()

    @property
    def best_frame(self) -> FrameResult | None:
        """None if the file was not screened."""
        return max(self.frames, key=lambda result: result.sort_key, default=None)

    @property
    def best_frames_by_plane(self) -> dict[str | None, FrameResult]:
        """The best frame of each plane that the file shows."""
        return select_best_frames(self.frames)


def select_best_frames(results: Iterable[FrameResult]) -> dict[str | None, FrameResult]:
    """Return the best of `results` for each plane, and the first of equally good ones."""
    best_by_plane: dict[str | None, FrameResult] = {}
    for result in sorted(results, key=lambda result: result.sort_key, reverse=True):
        best_by_plane.setdefault(result.plane, result)
    return best_by_plane


@dataclass
class RunCounts:
    """Totals of one run. They hold nothing that must stay at the site.

    Attributes:
        screened: Files screened.
        frames: Frames screened.
        unchanged: Files whose stored result is still current.
        boxes: Boxes stored.
        verdicts: Files by the verdict of their best frame.
        ungraded: Files without a graded frame, by the plane of their best frame.
        skipped: Skipped files by reason.
        failed: Failed files by reason, other than the persistently failed ones.
        persistently_failed: Files that have failed in the same way on several days, by reason. They do not fail a job.
    """

    screened: int = 0
    frames: int = 0
    unchanged: int = 0
    boxes: int = 0
    verdicts: Counter[str] = field(default_factory=Counter)
    ungraded: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)
    persistently_failed: Counter[str] = field(default_factory=Counter)

    def add(self, result: FileResult) -> None:
        """Count one file."""
        best_frame = result.best_frame
        if best_frame is None:
            counts_by_reason = self.failed if result.status == "failed" else self.skipped
            counts_by_reason[result.reason or ""] += 1
            return
        self.screened += 1
        self.frames += len(result.frames)
        self.boxes += sum(len(frame.detections) for frame in result.frames)
        if best_frame.assessment is None:
            self.ungraded[best_frame.plane or ""] += 1
        else:
            self.verdicts[best_frame.assessment.verdict] += 1
