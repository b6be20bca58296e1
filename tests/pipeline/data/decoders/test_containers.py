import io
import math

import av
import numpy as np
import pytest
from av.stream import Disposition
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from pipeline.core.errors import InputError, UnsupportedInputError
from pipeline.data.decoders.dispatch import read_image
from tests.support import scans
from tests.support.environment import REAL_DATA
from tests.support.scans import decode_content

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
# Frame i has the gray level 20 + 40 * i.
RAMP = np.broadcast_to(np.arange(20, 220, 40, np.uint8)[:, None, None], (5, 48, 64)).copy()


def encode_with_leading_track(leading_frames, disposition):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as output:
        leading_stream = output.add_stream("png", 25)
        leading_stream.cctx.pix_fmt = "rgb24"
        leading_stream.disposition = disposition
        tracks = [(leading_stream, leading_frames), (output.add_stream("libx264", 25, {"crf": "5"}), RAMP)]
        for stream, frames in tracks:
            stream.cctx.height, stream.cctx.width = frames.shape[1:]
        for stream, frames in tracks:
            for frame in frames:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(np.dstack([frame] * 3), "rgb24")))
            output.mux(stream.encode())
    return buffer.getvalue()


def move_metadata_before_tracks(mp4):
    """FFmpeg writes cover art after the tracks, so that it becomes the last stream."""
    tracks_start = mp4.index(b"trak") - 4
    metadata_start = mp4.rindex(b"udta") - 4
    return mp4[:tracks_start] + mp4[metadata_start:] + mp4[tracks_start:metadata_start]


@pytest.mark.parametrize(
    ("leading_shape", "disposition"),
    [((1, 96, 128), Disposition.attached_pic), ((1, 96, 128), Disposition.default), ((3, 16, 16), Disposition.default)],
    ids=["cover art", "poster track", "preview track"],
)
def test_main_video_stream_is_selected(leading_shape, disposition, tmp_path):
    content = encode_with_leading_track(np.zeros(leading_shape, np.uint8), disposition)
    if disposition == Disposition.attached_pic:
        content = move_metadata_before_tracks(content)
    with av.open(io.BytesIO(content)) as container:
        assert container.streams.video[0].codec_context.name == "png"
    assert_allclose(decode_content(content, tmp_path), RAMP, atol=3)


@pytest.mark.parametrize(
    ("display_matrix", "expected"),
    [
        ([[1, 0], [0, 1]], IMAGE),
        ([[-1, 0], [0, 1]], np.fliplr(IMAGE)),
        ([[1, 0], [0, -1]], np.flipud(IMAGE)),
        ([[-1, 0], [0, -1]], np.rot90(IMAGE, 2)),
        ([[0, 1], [-1, 0]], np.rot90(IMAGE, -1)),
        ([[0, -1], [1, 0]], np.rot90(IMAGE)),
        ([[0, 1], [1, 0]], IMAGE.T),
        ([[0, -1], [-1, 0]], np.rot90(IMAGE, 2).T),
        ([[0, 0], [0, 0]], IMAGE),
    ],
)
def test_display_matrix_is_applied_exactly(display_matrix, expected, tmp_path):
    content = scans.encode_video([IMAGE], "mov", "png", "rgb24", display_matrix=display_matrix)
    assert_array_equal(decode_content(content, tmp_path)[0], expected)


@pytest.mark.parametrize("clockwise_degrees", [30, 120, 200])
@pytest.mark.parametrize("mirror", [1, -1])
def test_oblique_display_matrix_moves_a_marker_as_specified(clockwise_degrees, mirror, tmp_path):
    image = np.zeros((49, 65), np.uint8)
    marker_offset_xy = (20, 10)
    image[33:36, 51:54] = 255
    cosine, sine = math.cos(math.radians(clockwise_degrees)), math.sin(math.radians(clockwise_degrees))
    display_matrix = np.array([[cosine, sine], [-sine, cosine]]) * [mirror, 1]
    [frame] = decode_content(
        scans.encode_video([image], "mov", "png", "rgb24", display_matrix=display_matrix), tmp_path
    )
    offset_yx = np.argwhere(frame > 128).mean(axis=0) - (np.array(frame.shape) - 1) / 2
    assert_allclose(offset_yx[::-1], marker_offset_xy @ display_matrix, atol=1)


@pytest.mark.parametrize("variant", ["ts", "m2ts", "partial first packet"])
def test_transport_stream_is_decoded(variant, tmp_path):
    content = scans.encode_video(RAMP, "mpegts", crf="5")
    if variant == "m2ts":
        content = b"".join(b"\0\0\0\0" + content[start : start + 188] for start in range(0, len(content), 188))
    elif variant == "partial first packet":
        content = content[100:]
    assert_allclose(decode_content(content, tmp_path), RAMP, atol=3)


@pytest.mark.parametrize("content", [b"export const answer = 42;\n" * 50, b"G" * 2000])
def test_text_with_ts_suffix_is_skipped(content, tmp_path):
    (tmp_path / "viewer.ts").write_bytes(content)
    with pytest.raises(UnsupportedInputError):
        read_image(tmp_path / "viewer.ts")


def test_avif_is_decoded_as_image_with_its_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = scans.encode_image(np.rot90(IMAGE), "AVIF", quality=100, exif=exif)
    assert_allclose(decode_content(content, tmp_path)[0], IMAGE, atol=2)


@pytest.mark.real_data
def test_tiled_heic_is_refused():
    with pytest.raises(InputError, match="tiled HEIC images are not supported"):
        read_image(REAL_DATA.parent / "cases" / "decoding" / "tiled.heic")
