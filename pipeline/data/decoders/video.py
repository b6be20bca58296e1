"""Decode video with PyAV, from a video file or from a stream embedded in DICOM."""

import math
from collections.abc import Iterator, Sequence
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError
from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.base import Decoder, IndexedFrame, create_corrupt_file_error
from pipeline.data.decoders.file_types import FileType
from pipeline.data.decoders.grayscale import convert_to_grayscale
from pipeline.data.decoders.limits import MAX_FRAME_PIXELS, check_frame_count, check_frame_size
from pipeline.data.decoders.pixel_aspect import select_pixel_aspect_ratio

# Without the allowlists, FFmpeg also reads playlists, and opens the files and URLs that they name.
_FFMPEG_OPTIONS = {
    "format_whitelist": "mov,avi,matroska,asf,mpeg,mpegts,mpegvideo,h264,hevc",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_FRAME_PIXELS),
}
# A stream is truncated if it is shorter than its header declares by more than this many frames.
_DURATION_TOLERANCE_FRAMES = 3
_MIN_ROTATION_DEGREES = 1
_THUMBNAIL_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails


class VideoDecoder(Decoder):
    """Decodes the main video stream of a seekable file, and applies its display matrix."""

    file_type = FileType.VIDEO

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        with self._open_container() as container:
            video_stream = _get_video_stream(container)
            check_frame_size(video_stream.codec_context.height, video_stream.codec_context.width)
            check_frame_count(video_stream.frames)
            self.frame_count = _count_frames(container, video_stream)

    def decode_frames(self, indices: Sequence[int] | None) -> Iterator[IndexedFrame]:
        selected_indices = None if indices is None else set(indices)
        with self._open_container() as container:
            # One reformatter for all frames: initializing it costs more than converting a frame.
            reformatter = VideoReformatter()
            video_stream = _get_video_stream(container)
            for index, frame in enumerate(container.decode(video_stream)):
                if frame.is_corrupt:
                    raise create_corrupt_file_error(FileType.VIDEO)
                if selected_indices is None or index in selected_indices:
                    display_matrix = _read_display_matrix(frame)
                    self.pixel_aspect_ratio = _get_pixel_aspect_ratio(video_stream, display_matrix)
                    yield index, _apply_display_matrix(_convert_frame(frame, reformatter), display_matrix)
                if indices and index == indices[-1]:
                    return

    def _open_container(self) -> InputContainer:
        self._stream.seek(0)
        return av.open(self._stream, "r", options=_FFMPEG_OPTIONS)


def _get_video_stream(container: InputContainer) -> VideoStream:
    """Select the main stream. Cover art, thumbnails and previews may precede it."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _THUMBNAIL_DISPOSITIONS]
    if not streams:
        if container.streams.audio:
            raise UnsupportedInputError("audio-only recording")
        raise create_corrupt_file_error(FileType.VIDEO)
    is_tile = [bool(stream.disposition & Disposition.dependent) for stream in streams]
    if any(is_tile) and all(stream.frames == 1 for stream in streams):
        message = "tiled HEIC images are not supported; export the image as JPEG or PNG"
        raise InputError(message, code=ErrorCode.DECODE_FAILED)
    video_stream = max(streams, key=_rank_video_stream)
    if video_stream.codec_context is None:
        raise InputError("the video's codec is unknown", code=ErrorCode.DECODE_FAILED)
    return video_stream


def _rank_video_stream(stream: VideoStream) -> tuple[bool, int]:
    """A clip outranks a still image, and then the larger frame does. `frames` is 0 if the header has no count."""
    codec = stream.codec_context
    return stream.frames != 1, 0 if codec is None else codec.height * codec.width


def _get_pixel_aspect_ratio(stream: VideoStream, display_matrix: np.ndarray) -> float | None:
    """Return a pixel's height over its width after `display_matrix`. FFmpeg's SAR is width over height before it."""
    pixel_size_hw = (1, stream.sample_aspect_ratio)
    return select_pixel_aspect_ratio([pixel_size_hw[::-1] if _is_transposing(display_matrix) else pixel_size_hw])


def _count_frames(container: InputContainer, video_stream: VideoStream) -> int:
    """Count packets without decoding them, which detects a truncated file before any of its frames is screened."""
    frame_count = 0
    start_time = math.inf
    end_time = -math.inf
    for packet in container.demux(video_stream):
        if packet.is_corrupt:
            raise create_corrupt_file_error(FileType.VIDEO)
        if packet.size and not packet.is_discard:
            frame_count += 1
            check_frame_count(frame_count)
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None:
            start_time = min(start_time, timestamp)
            end_time = max(end_time, timestamp + (packet.duration or 1))
    if not frame_count:
        raise create_corrupt_file_error(FileType.VIDEO)

    duration_with_tolerance = (end_time - start_time) * (1 + _DURATION_TOLERANCE_FRAMES / frame_count)
    if frame_count < video_stream.frames and duration_with_tolerance < _get_declared_duration(container, video_stream):
        raise create_corrupt_file_error(FileType.VIDEO)
    return frame_count


def _get_declared_duration(container: InputContainer, video_stream: VideoStream) -> int:
    """Return the duration in the header, in the stream's time base. It is 0 for formats other than AVI and MP4."""
    if container.format.name.startswith("avi"):
        # AVI's time base is one frame.
        return video_stream.frames
    if container.format.name.startswith("mov"):
        return video_stream.duration or 0
    return 0


def _convert_frame(frame: av.VideoFrame, reformatter: VideoReformatter) -> GrayImage:
    check_frame_size(frame.height, frame.width)
    rgb_array = reformatter.reformat(frame, format="rgb24").to_ndarray()
    return convert_to_grayscale(Image.fromarray(rgb_array))


def _read_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the 2x2 matrix that maps a stored row vector (x, y) to the display, up to a positive factor."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].astype(float)
    return matrix if np.linalg.det(matrix) else np.eye(2)


def _is_transposing(display_matrix: np.ndarray) -> bool:
    magnitudes = np.abs(display_matrix)
    return bool(np.trace(magnitudes[::-1]) > np.trace(magnitudes))


def _apply_display_matrix(image: GrayImage, display_matrix: np.ndarray) -> GrayImage:
    """Apply the nearest of the eight exact transforms, then any remaining rotation. FFmpeg reports a scale as SAR."""
    if _is_transposing(display_matrix):
        image = image.T
        display_matrix = display_matrix[::-1]
    step_x, step_y = np.where(np.diag(display_matrix) < 0, -1, 1)
    image = np.ascontiguousarray(image[::step_y, ::step_x])

    x_axis_x, x_axis_y = display_matrix[0] * step_x
    clockwise_degrees = math.degrees(math.atan2(x_axis_y, x_axis_x))
    if abs(clockwise_degrees) < _MIN_ROTATION_DEGREES:
        return image
    return np.array(Image.fromarray(image).rotate(-clockwise_degrees, Image.Resampling.BICUBIC, expand=True))
