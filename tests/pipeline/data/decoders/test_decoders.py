import datetime
import struct
import subprocess
import sys
import warnings
import zlib
from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError
from pipeline.data.decoders.dispatch import open_decoder, read_image
from tests.support import scans
from tests.support.environment import REAL_DATA


def replace_png_size(png, width, height):
    header_chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return png[:12] + header_chunk + struct.pack(">I", zlib.crc32(header_chunk)) + png[33:]


IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
LOSSLESS_FILES = scans.encode_lossless_variants(IMAGE)

# Frame i has the gray level 20 + 10 * i.
RAMP = np.broadcast_to(np.arange(20, 220, 10, np.uint8)[:, None, None], (20, 48, 64)).copy()
CLIPS = {
    "native": scans.encode_dicom(RAMP),
    "jpeg": scans.encode_encapsulated_dicom(
        RAMP, [scans.encode_image(frame, "JPEG") for frame in RAMP], uid.JPEGBaseline8Bit
    ),
    "h264 in dicom": scans.encode_encapsulated_dicom(RAMP, [scans.encode_video(RAMP, "h264", crf="5")], uid.MPEG4HP41),
    "mp4 in dicom": scans.encode_encapsulated_dicom(RAMP, [scans.encode_video(RAMP, crf="5")], uid.MPEG4HP41),
    "mpeg-2 in dicom": scans.encode_encapsulated_dicom(
        RAMP, [scans.encode_video(RAMP, "mpeg2video", "mpeg2video", bf="2", qmax="2")], uid.MPEG2MPML
    ),
    "mp4": scans.encode_video(RAMP, crf="5", bf="3"),
    "mov": scans.encode_video(RAMP, "mov", crf="5"),
    "avi": scans.encode_video(RAMP, "avi", "mpeg4"),
    "tiff": scans.encode_multi_page_tiff(RAMP),
}

NOISE_AVI = scans.encode_video(np.random.default_rng(0).integers(0, 256, (30, 48, 64), np.uint8), "avi", "mpeg4")
# Each value is the content and the expected message.
CORRUPT_FILES = {
    "text.dcm": (b"some text", "not a DICOM file"),
    "text.png": (b"some text", "not an image"),
    "playlist.mp4": (b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
    "truncated.png": (LOSSLESS_FILES["L.png"][:600], "truncated"),
    "truncated.jpg": (scans.encode_image(IMAGE, "JPEG")[:700], "truncated"),
    "truncated.dcm": (LOSSLESS_FILES["plain.dcm"][:-100], "truncated"),
    "truncated cine.dcm": (CLIPS["native"][:-100], "truncated"),
    "truncated jpeg cine.dcm": (CLIPS["jpeg"][:-900], "ends before its pixels"),
    "header only.dcm": (LOSSLESS_FILES["plain.dcm"][:400], "ends before its pixels"),
    "truncated.mp4": (CLIPS["mp4"][:900], "truncated"),
    "header only.mp4": (CLIPS["mp4"][:32] + b"\0\0\0\x08moov", "truncated"),
    "truncated.avi": (NOISE_AVI[: len(NOISE_AVI) // 2], "truncated"),
}
OVERSIZED_FILES = {
    "huge.png": (replace_png_size(LOSSLESS_FILES["L.png"], 60_000, 60_000), "limit of 50,000,000 pixels"),
    "just too large.png": (replace_png_size(LOSSLESS_FILES["L.png"], 8_000, 8_000), "limit of 50,000,000 pixels"),
    "huge.dcm": (scans.encode_dicom(IMAGE[None], Rows=60_000, Columns=60_000), "limit of 50,000,000 pixels"),
    "too long.dcm": (scans.encode_dicom(IMAGE[None], NumberOfFrames=10**6), "limit of 100,000 frames"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="secret.dcm"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write_content


def assert_read_fails(path, expected_message, expected_code):
    """The file's name contains "secret", which must not appear in the message."""
    with pytest.raises(InputError, match=expected_message) as error_info:
        read_image(path)
    assert type(error_info.value) is InputError
    assert error_info.value.code == expected_code
    assert "secret" not in str(error_info.value).lower()


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_lossless_formats_decode_to_identical_pixels(name, write_file):
    np.testing.assert_array_equal(read_image(write_file(LOSSLESS_FILES[name], name)), IMAGE)


def test_transparent_pixels_decode_to_black(write_file):
    transparent_white = np.full((4, 4, 4), (255, 255, 255, 0), np.uint8)
    assert read_image(write_file(scans.encode_image(transparent_white))).max() == 0


@pytest.mark.parametrize("encoding", ["jpeg", "planar", "ybr"])
def test_color_space_is_converted_exactly_once(encoding, write_file):
    rgb = np.full((16, 16, 3), (250, 20, 0), np.uint8)
    ybr = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    jpeg = scans.encode_image(rgb, "JPEG")
    planar_bytes = rgb.transpose(2, 0, 1).tobytes()
    content_by_encoding = {
        "jpeg": scans.encode_encapsulated_dicom(rgb[None], [jpeg], uid.JPEGBaseline8Bit, "YBR_FULL_422"),
        "planar": scans.encode_dicom(rgb[None], "RGB", PlanarConfiguration=1, PixelData=planar_bytes),
        "ybr": scans.encode_dicom(ybr[None], "YBR_FULL"),
    }
    expected_luminance = 0.299 * 250 + 0.587 * 20
    assert read_image(write_file(content_by_encoding[encoding])) == pytest.approx(expected_luminance, abs=2)


@pytest.mark.parametrize("indices", [None, [3, 4, 17]])
@pytest.mark.parametrize("clip_format", CLIPS)
def test_clip_yields_frames_with_their_indices(clip_format, indices, write_file):
    with open_decoder(write_file(CLIPS[clip_format], "clip")) as decoder:
        assert decoder.frame_count == 20
        actual = [(index, round((image.mean() - 20) / 10)) for index, image in decoder.iter_frames(indices)]
    assert actual == [(index, index) for index in indices or range(20)]


def test_frame_index_past_end_is_rejected(write_file):
    with pytest.raises(InputError, match="no frame 20"):
        read_image(write_file(CLIPS["native"]), 20)


def test_empty_file_fails(write_file):
    assert_read_fails(write_file(b""), "empty", ErrorCode.FILE_EMPTY)


@pytest.mark.parametrize("name", CORRUPT_FILES)
def test_corrupt_file_error_names_cause_and_not_file(name, write_file):
    content, expected_message = CORRUPT_FILES[name]
    assert_read_fails(write_file(content, f"secret {name}"), expected_message, ErrorCode.DECODE_FAILED)


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_file_error_names_limit_and_not_file(name, write_file):
    content, expected_message = OVERSIZED_FILES[name]
    assert_read_fails(write_file(content, f"secret {name}"), expected_message, ErrorCode.LIMIT_EXCEEDED)


def test_file_over_size_limit_is_rejected_without_reading(write_file):
    path = write_file(LOSSLESS_FILES["plain.dcm"])
    with path.open("ab") as file:
        file.truncate(17 * 2**30)
    assert_read_fails(path, "limit of 16 GiB", ErrorCode.LIMIT_EXCEEDED)


def test_iter_frames_keeps_library_exception_as_cause(write_file):
    content, _ = CORRUPT_FILES["truncated.png"]
    with open_decoder(write_file(content)) as decoder, pytest.raises(InputError) as error_info:
        list(decoder.iter_frames())
    assert str(error_info.value) == "the image is truncated or damaged"
    assert isinstance(error_info.value.__cause__, OSError)


def test_iter_frames_does_not_suppress_warnings_of_caller(write_file):
    with open_decoder(write_file(CLIPS["native"])) as decoder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in decoder.iter_frames([0]):
            warnings.warn("from the caller", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["from the caller"]


def test_import_configures_no_logger_and_loads_no_heavy_library():
    script = """
import logging, sys
import pipeline.data.reader
assert not {"av", "pydicom", "s3fs", "torch"} & set(sys.modules)
for logger in map(logging.getLogger, ("pydicom", "PIL", "libav")):
    assert logger.propagate and not logger.handlers
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("sop_class", "expected_name"),
    [
        (uid.CTImageStorage, "CT Image"),
        (uid.EncapsulatedPDFStorage, "Encapsulated PDF"),
        (uid.ComprehensiveSRStorage, "Comprehensive SR"),
        (uid.MediaStorageDirectoryStorage, "Media Storage Directory"),
    ],
)
def test_unsupported_sop_class_is_named(sop_class, expected_name, write_file):
    with pytest.raises(UnsupportedInputError, match=expected_name):
        read_image(write_file(scans.encode_dicom(IMAGE[None], SOPClassUID=sop_class)))


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("study_date", "expected_date"),
    [("20260304", datetime.date(2026, 3, 4)), ("1997.04.24", datetime.date(1997, 4, 24)), ("x", None)],
)
def test_tags_include_grouping_attributes_and_no_patient_attributes(study_date, expected_date, write_file):
    with open_decoder(write_file(scans.encode_dicom(IMAGE[None], StudyDate=study_date))) as decoder:
        expected_tags = ("1.2.3", "1.2.3.1", "1.2.3.4", expected_date, "Synthetic", "Phantom", "ROOM1", None, None, ())
        assert astuple(decoder.tags) == expected_tags


@pytest.mark.parametrize(
    ("region_arguments", "expected_regions"),
    [
        pytest.param(
            [(0, 0, 32, 48, 0.02), (32, 0, 64, 48, 0.05)],
            [((0, 0, 32, 48), (0.2, 0.4)), ((32, 0, 64, 48), (0.5, 1))],
            id="two panes",
        ),
        pytest.param(
            [(0, 0, 64, 33), (0, 10, 64, 48, 0.02, 3, 3)], [((0, 0, 64, 33), (0.2, 0.4))], id="spectral Doppler"
        ),
        pytest.param(
            [(8, 8, 44, 44, 0.02, 1, 2), (0, 0, 65, 48)], [((0, 0, 64, 48), (0.2, 0.4))], id="nested color flow"
        ),
        pytest.param([(0, 0, 48, 48), (32, 0, 64, 48)], [((0, 0, 48, 48), (0.2, 0.4))], id="center on right edge"),
        pytest.param([(10, 10, 120, 90)], [], id="outside image"),
        pytest.param([(0, 0, 64, 48, 1e200)], [((0, 0, 64, 48), None)], id="implausible spacing"),
    ],
)
def test_only_valid_tissue_regions_are_returned(region_arguments, expected_regions, write_file):
    items = [scans.build_region(*arguments, pixel_aspect_ratio=2) for arguments in region_arguments]
    with open_decoder(write_file(scans.encode_dicom(IMAGE[None], SequenceOfUltrasoundRegions=items))) as decoder:
        assert [astuple(region) for region in decoder.regions] == expected_regions


def test_pixel_spacing_gives_full_frame_region_in_xy_order(write_file):
    with open_decoder(write_file(scans.encode_dicom(IMAGE[None], PixelSpacing=[0.5, 0.25]))) as decoder:
        assert [astuple(region) for region in decoder.regions] == [((0, 0, 64, 48), (0.25, 0.5))]


@pytest.mark.real_data
def test_pydicom_samples_decode_identically_across_encodings():
    images = {path.stem: read_image(path) for path in (REAL_DATA / "dicom").glob("*.dcm")}
    assert len(images) == 12
    assert all(image.std() > 10 for image in images.values())
    for reference_name, *equivalent_names in (
        ("US1_UNCR", "US1_J2KR"),
        ("color-px", "color-pl"),
        ("OBXXXX1A", "OBXXXX1A_expb", "OBXXXX1A_rle_2frame"),
    ):
        for name in equivalent_names:
            np.testing.assert_array_equal(images[name], images[reference_name])


def test_random_access_without_offset_table_matches_sequential_decoding(write_file, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (5, 16, 16), np.uint8)
    fragments = [scans.encode_image(frame, "JPEG") for frame in frames]
    with open_decoder(write_file(scans.encode_encapsulated_dicom(frames, fragments, uid.JPEGBaseline8Bit))) as decoder:
        sequential_frames = dict(decoder.iter_frames())
        # Without an offset table, pydicom would call this to parse the whole file for each frame.
        monkeypatch.setattr("pydicom.encaps.parse_fragments", None)
        selected_frames = dict(decoder.iter_frames([0, 2, 4]))
    for index in (0, 2, 4):
        np.testing.assert_array_equal(selected_frames[index], sequential_frames[index])
