"""Screen a clip: find its best frame of each plane without running a detector on every frame."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pipeline.core.planes import STANDARD_PLANES
from pipeline.core.records import FrameResult, select_best_frames
from pipeline.core.settings import FusionName, ScreenSettings
from pipeline.data.keyframes import MAX_SHORT_CLIP_FRAMES, DistinctFrames, select_keyframes
from pipeline.inference.tta import PREVIEW_VIEW_SET
from pipeline.screening.dispatch import require_output, route_frames, screen_frames
from pipeline.screening.interfaces import FrameReader, Screener
from pipeline.screening.plane_confirmation import find_confirmed_planes, mark_unconfirmed_planes
from pipeline.screening.routing import Route


def screen_clip(
    reader: FrameReader, frame_count: int, screener: Screener, settings: ScreenSettings
) -> list[FrameResult]:
    """Return the results to store for the clip that `reader` holds open, in frame order.

    Raises:
        InputError: If a frame cannot be decoded or screened.
    """
    router = screener.router
    if settings.frames == "all" or frame_count <= MAX_SHORT_CLIP_FRAMES:
        results = _ClipSearch(reader, screener, settings).screen_in_full(None)
        if router is None or router.grades_every_frame:
            return results
        recognitions_by_index = {result.frame.index: result.pane_recognitions for result in results}
        confirmed_planes = find_confirmed_planes(recognitions_by_index, range(frame_count), frame_count)
        return mark_unconfirmed_planes(results, confirmed_planes, router.graded_planes)

    frames = reader.find_distinct_frames()
    if router is None:
        return _ClipSearch(reader, screener, settings).screen_keyframes(frames)
    routes = [require_output(route) for route in route_frames(reader.read_frames(frames.indices), screener, router)]
    search = _ClipSearch(reader, screener, settings, {route.frame.index: route for route in routes})
    if router.grades_every_frame:
        attempt_indices = [route.frame.index for route in routes if route.recognition.plane == route.grader_plane]
        return search.screen_keyframes(frames.select(attempt_indices) if attempt_indices else frames)

    results = [route.build_result() for route in _select_ungraded_routes(routes)]
    for indices in _group_indices_by_grader(routes).values():
        results += select_best_frames(search.screen_keyframes(frames.select(indices))).values()
    results.sort(key=lambda result: result.frame.index)
    recognitions_by_index = {route.frame.index: route.pane_recognitions for route in routes}
    confirmed_planes = find_confirmed_planes(recognitions_by_index, frames.indices, frame_count)
    return mark_unconfirmed_planes(results, confirmed_planes, router.graded_planes)


@dataclass(frozen=True)
class _ClipSearch:
    """Reads and screens chosen frames of the open clip. `routes_by_index` is None until it has been classified."""

    reader: FrameReader
    screener: Screener
    settings: ScreenSettings
    routes_by_index: Mapping[int, Route] | None = None

    def screen_in_full(self, indices: Sequence[int] | None) -> list[FrameResult]:
        """Screen the frames at `indices`, or all frames, with the run's views."""
        return self._screen_frames_at(indices, self.settings.views, self.settings.fusion)

    def screen_keyframes(self, candidates: DistinctFrames) -> list[FrameResult]:
        """Preview some of `candidates`, and screen the best of them in full."""
        return self.screen_in_full(select_keyframes(candidates, self._score_previews))

    def _score_previews(self, indices: list[int]) -> dict[int, float]:
        previews = self._screen_frames_at(indices, PREVIEW_VIEW_SET, "t3a")
        return {preview.frame.index: preview.assessment.confidence for preview in previews if preview.assessment}

    def _screen_frames_at(self, indices: Sequence[int] | None, view_set: str, fusion: FusionName) -> list[FrameResult]:
        frames = self.reader.read_frames(indices)
        outputs = screen_frames(frames, self.screener, view_set, fusion, self.routes_by_index)
        return [require_output(output) for output in outputs]


def _group_indices_by_grader(routes: Sequence[Route]) -> dict[str, list[int]]:
    indices_by_plane = defaultdict(list)
    for route in routes:
        if route.grader_plane is not None:
            indices_by_plane[route.grader_plane].append(route.frame.index)
    return indices_by_plane


def _select_ungraded_routes(routes: Sequence[Route]) -> list[Route]:
    """Return the most probable frame of each plane that is recognized only.

    A clip without any standard plane keeps one frame, so that it has a result.
    """
    ungraded_routes = [route for route in routes if route.grader_plane is None]
    best_routes = {}
    for plane in STANDARD_PLANES:
        best_route = max(ungraded_routes, key=partial(_get_plane_score, plane), default=None)
        if best_route is not None and _get_plane_score(plane, best_route):
            best_routes[best_route.frame.index] = best_route
    if best_routes or len(ungraded_routes) < len(routes):
        return list(best_routes.values())
    return sorted(routes, key=lambda route: route.recognition.score)[-1:]


def _get_plane_score(plane: str, route: Route) -> float:
    """Return the score of the frame's best pane of `plane`, or 0 if it has none."""
    return max((recognition.score for recognition in route.pane_recognitions if recognition.plane == plane), default=0)
