"""Decide, from the classifier's probabilities, a frame's plane and the detector that grades it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.core.detections import Detections
from pipeline.core.geometry import FloatArray
from pipeline.core.planes import NON_STANDARD_PLANES, PLANE_NAMES, STANDARD_PLANES
from pipeline.core.records import FrameInfo, FrameResult, PlaneAssessment, PlaneRecognition, Reason, ReasonCode

MIN_ATTEMPT_PROBABILITY = 0.3
"""With this probability of a graded plane, a pane can be an attempt at it even if another class is more probable."""


@dataclass(frozen=True)
class Route:
    """Where one frame goes.

    Attributes:
        frame: The whole frame.
        recognition: The frame's plane. If its panes differ, a graded plane precedes a recognized one.
        pane_recognitions: The plane of each pane.
        grader_plane: The plane whose detector grades the frame, or None if no detector sees it.
        grader_probability: The highest probability of that plane in any pane.
    """

    frame: FrameInfo
    recognition: PlaneRecognition
    pane_recognitions: tuple[PlaneRecognition, ...]
    grader_plane: str | None = None
    grader_probability: float = 0

    @property
    def graded_frame(self) -> FrameInfo:
        """The frame as its detector sees it: without the panes of other planes, unless it has only those."""
        recognitions = zip(self.frame.panes, self.pane_recognitions, strict=True)
        panes = tuple(pane for pane, recognition in recognitions if recognition.plane == self.grader_plane)
        return replace(self.frame, panes=panes or self.frame.panes)

    def build_result(self, graded_result: FrameResult | None = None) -> FrameResult:
        """Return the result of the whole frame. `graded_result` is that of `graded_frame`, if there is a grader."""
        result = graded_result or FrameResult(self.frame, Detections.empty(), assessment=None)
        assessment = result.assessment
        if assessment is not None and self.recognition.plane != self.grader_plane:
            assessment = self._reject_other_plane(assessment)
        return replace(
            result,
            frame=self.frame.to_stored_pixels(),
            assessment=assessment,
            recognition=self.recognition,
            pane_recognitions=self.pane_recognitions,
        )

    def _reject_other_plane(self, assessment: PlaneAssessment) -> PlaneAssessment:
        """The detector's own reasons are dropped: they would list the structures of a plane that nobody attempted."""
        reason = Reason(ReasonCode.OTHER_PLANE, f"shows another plane: {self.recognition.plane}")
        quality = assessment.quality * self.grader_probability
        return replace(assessment, verdict="non-standard", quality=quality, reasons=(reason,))


@dataclass(frozen=True)
class Router:
    """Assigns planes and detectors.

    Attributes:
        graded_planes: The planes that have a detector.
        grades_every_frame: Whether the one detector also sees frames of other planes, which are then non-standard.
    """

    graded_planes: tuple[str, ...]
    grades_every_frame: bool = False

    def route_frame(self, frame: FrameInfo, probabilities: FloatArray) -> Route:
        """Route a frame, given one row of `probabilities` for each pane, with a column for each of `PLANE_NAMES`."""
        pane_recognitions = tuple(self._recognize_pane(row.tolist()) for row in probabilities)
        recognition = max(pane_recognitions, key=self._get_priority)
        if self.grades_every_frame:
            [grader_plane] = self.graded_planes
        elif recognition.plane in self.graded_planes:
            grader_plane = recognition.plane
        else:
            return Route(frame, recognition, pane_recognitions)
        grader_probability = float(probabilities[:, PLANE_NAMES.index(grader_plane)].max())
        return Route(frame, recognition, pane_recognitions, grader_plane, grader_probability)

    def _recognize_pane(self, probabilities: Sequence[float]) -> PlaneRecognition:
        candidates = [PlaneRecognition(*pair) for pair in zip(PLANE_NAMES, probabilities, strict=True)]
        candidates.sort(key=lambda candidate: candidate.score, reverse=True)
        top_candidate = candidates[0]
        # The classifier learned near misses as `other`, but a poor attempt at a graded plane needs its reasons.
        if self.grades_every_frame or top_candidate.plane in NON_STANDARD_PLANES:
            for candidate in candidates:
                if candidate.plane in self.graded_planes and candidate.score >= MIN_ATTEMPT_PROBABILITY:
                    return candidate
        return top_candidate

    def _get_priority(self, recognition: PlaneRecognition) -> tuple[bool, bool, float]:
        return recognition.plane in self.graded_planes, recognition.plane in STANDARD_PLANES, recognition.score
