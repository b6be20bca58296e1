"""Classify decoded frames, and send each to the detector of its plane."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched

from pipeline.core.errors import InputError
from pipeline.core.records import FrameInfo, FrameResult
from pipeline.core.settings import FusionName
from pipeline.screening.interfaces import DecodedFrame, Screener
from pipeline.screening.routing import Route, Router


def screen_frames(
    frames: Iterable[DecodedFrame],
    screener: Screener,
    view_set: str,
    fusion: FusionName,
    routes_by_index: Mapping[int, Route] | None = None,
) -> Iterator[FrameResult | InputError]:
    """Yield each frame's result in order, or an `InputError` if that frame alone cannot be screened.

    Frames of a clip that has been classified are not classified again, if `routes_by_index` holds their routes.
    """
    router = screener.router
    if router is None:
        yield from screener.grade_frames(frames, None, view_set, fusion)
        return
    # Pixels are held from classification to detection, so a long clip is taken in chunks.
    for chunk in batched(frames, screener.batch_size * screener.max_batches_in_flight):
        if routes_by_index is None:
            routes = list(route_frames(chunk, screener, router))
        else:
            routes = [routes_by_index[frame.info.index] for frame in chunk]
        yield from _grade_routed_frames(chunk, routes, screener, view_set, fusion)


def route_frames(frames: Iterable[DecodedFrame], screener: Screener, router: Router) -> Iterator[Route | InputError]:
    """Classify a stream of frames, and yield their routes in order. No pixels are retained."""
    pending_infos: deque[FrameInfo] = deque()

    def record_frames() -> Iterator[DecodedFrame]:
        for frame in frames:
            pending_infos.append(frame.info)
            yield frame

    for probabilities in screener.classify_frames(record_frames()):
        frame_info = pending_infos.popleft()
        yield probabilities if isinstance(probabilities, InputError) else router.route_frame(frame_info, probabilities)


def _grade_routed_frames(
    frames: Sequence[DecodedFrame],
    routes: Sequence[Route | InputError],
    screener: Screener,
    view_set: str,
    fusion: FusionName,
) -> list[FrameResult | InputError]:
    results: dict[int, FrameResult | InputError] = {}
    routes_by_plane: dict[str, dict[int, Route]] = defaultdict(dict)
    for index, route in enumerate(routes):
        if isinstance(route, InputError):
            results[index] = route
        elif route.grader_plane is None:
            results[index] = route.build_result()
        else:
            routes_by_plane[route.grader_plane][index] = route

    for plane, plane_routes in routes_by_plane.items():
        graded_frames = [DecodedFrame(route.graded_frame, frames[index].image) for index, route in plane_routes.items()]
        outputs = screener.grade_frames(graded_frames, plane, view_set, fusion)
        for (index, route), output in zip(plane_routes.items(), outputs, strict=True):
            results[index] = output if isinstance(output, InputError) else route.build_result(output)
    return [results[index] for index in range(len(frames))]


def require_output[T](output: T | InputError) -> T:
    """Return one frame's output, or raise it if it is an error."""
    if isinstance(output, InputError):
        raise output
    return output
