import itertools

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from pipeline.core.errors import InputError
from tests.support import scans
from tests.support.scans import decode_content

IMAGE = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
IMAGE_UINT16 = IMAGE.astype(np.uint16)
RGB = np.dstack([IMAGE] * 3)
YBR = np.dstack([IMAGE, np.full((*IMAGE.shape, 2), 128, np.uint8)])
CINE = np.array([np.roll(IMAGE, shift) for shift in range(5)])
JFIF_SEGMENT = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
JPEG_XL_LOSSLESS = "1.2.840.10008.1.2.4.110"


def encode_jpeg_components(components, *, has_jfif, adobe_transform, component_ids):
    """Store three channels without conversion or subsampling, with any markers."""
    jpeg = bytearray(
        imagecodecs.jpeg8_encode(components, 100, colorspace="YCbCr", outcolorspace="YCbCr", subsampling="444")
    )
    assert jpeg[2:4] == JFIF_SEGMENT[:2]
    frame_header = jpeg.index(b"\xff\xc0\0\x11")
    jpeg[frame_header + 10 : frame_header + 19 : 3] = component_ids
    scan_header = jpeg.index(b"\xff\xda\0\x0c")
    jpeg[scan_header + 5 : scan_header + 11 : 2] = component_ids
    markers = JFIF_SEGMENT if has_jfif else b""
    if adobe_transform is not None:
        markers += b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([adobe_transform])
    return bytes(jpeg[:2] + markers + jpeg[2 + len(JFIF_SEGMENT) :])


def encode_with_transfer_syntax(frames, fragments, transfer_syntax, photometric="MONOCHROME2", **tags):
    """pydicom refuses to write a transfer syntax that it does not know, so one of the same length is replaced."""
    placeholder = uid.HTJ2KLossless
    content = scans.encode_encapsulated_dicom(frames, fragments, placeholder, photometric, **tags)
    return content.replace(placeholder.encode(), transfer_syntax.encode())


def build_lookup_table(first_value, entries, declared_bits):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first_value, declared_bits])
    item.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [item]


@pytest.mark.parametrize("components", [RGB, YBR], ids=["RGB", "YCbCr"])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL", "YBR_FULL_422", "MONOCHROME2"])
def test_gray_jpeg_is_decoded_under_all_markers(components, photometric, tmp_path):
    combinations = itertools.product([False, True], [None, 0, 1], [b"\1\2\3", b"\0\1\2", b"RGB"], [0, 1])
    for has_jfif, adobe_transform, component_ids, planar in combinations:
        jpeg = encode_jpeg_components(
            components, has_jfif=has_jfif, adobe_transform=adobe_transform, component_ids=component_ids
        )
        content = scans.encode_encapsulated_dicom(
            RGB[None], [jpeg], uid.JPEGBaseline8Bit, photometric, PlanarConfiguration=planar
        )
        assert_allclose(decode_content(content, tmp_path)[0], IMAGE, atol=2)


@pytest.mark.parametrize(
    ("mode", "has_jfif", "adobe_transform", "component_ids", "photometric"),
    [
        ("YCbCr", True, 1, b"\1\2\3", "YBR_FULL_422"),
        ("YCbCr", True, None, b"\1\2\3", "RGB"),
        ("YCbCr", False, None, b"\1\2\3", "YBR_FULL"),
        ("RGB", False, 0, b"\1\2\3", "YBR_FULL"),
        ("RGB", False, None, b"RGB", "YBR_FULL"),
        ("RGB", False, None, b"\1\2\3", "RGB"),
    ],
)
def test_markers_decide_color_space_without_gray_pixels(
    mode, has_jfif, adobe_transform, component_ids, photometric, tmp_path
):
    red = Image.new("RGB", (16, 16), (250, 20, 0))
    components = np.asarray(red.convert(mode))
    jpeg = encode_jpeg_components(
        components, has_jfif=has_jfif, adobe_transform=adobe_transform, component_ids=component_ids
    )
    content = scans.encode_encapsulated_dicom(components[None], [jpeg], uid.JPEGBaseline8Bit, photometric)
    assert_allclose(decode_content(content, tmp_path)[0], red.convert("L"), atol=2)


@pytest.mark.parametrize("photometric", ["YBR_FULL", "YBR_FULL_422"])
def test_decompressed_rgb_with_stale_interpretation(photometric, tmp_path):
    assert_array_equal(decode_content(scans.encode_dicom(RGB[None], photometric), tmp_path)[0], IMAGE)


def test_native_subsampled_frames(tmp_path):
    luma_pairs = CINE.reshape(-1, 2)
    pixel_data = np.hstack([luma_pairs, np.full_like(luma_pairs, 128)]).tobytes()
    content = scans.encode_dicom(np.stack([CINE] * 3, axis=-1), "YBR_FULL_422", PixelData=pixel_data)
    assert_array_equal(decode_content(content, tmp_path), CINE)


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize("codec", ["jpeg 2000", "jpeg-ls", "planar jpeg-ls", "lossless jpeg", "rle"])
def test_planar_configuration_is_ignored_for_compressed_frames(codec, planar, tmp_path):
    dataset = scans.build_dicom_dataset(RGB[None], "RGB")
    if codec == "rle":
        dataset.compress(uid.RLELossless)
    else:
        transfer_syntax, codestream = {
            "jpeg 2000": (uid.JPEG2000Lossless, scans.encode_image(RGB, "JPEG2000", no_jp2=True)),
            "jpeg-ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode(RGB)),
            "planar jpeg-ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode(np.array([IMAGE] * 3), planar=True)),
            "lossless jpeg": (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(RGB, lossless=True, predictor=1)),
        }[codec]
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
        dataset.PixelData = encapsulate([codestream])
    dataset.PlanarConfiguration = planar
    assert_array_equal(decode_content(scans.serialize_dicom(dataset), tmp_path)[0], IMAGE)


@pytest.mark.parametrize("declared_count", [None, "", 0, -1, 1, 3, 5, 8])
@pytest.mark.parametrize("encoding", ["native", "rle", "one fragment", "three fragments", "offset table"])
def test_frame_count_comes_from_pixel_data(encoding, declared_count, tmp_path):
    dataset = scans.build_dicom_dataset(CINE)
    if encoding == "rle":
        dataset.compress(uid.RLELossless)
    elif encoding != "native":
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
        codestreams = [scans.encode_image(frame, "JPEG2000", no_jp2=True) for frame in CINE]
        fragment_count = 1 if encoding == "one fragment" else 3
        dataset.PixelData = encapsulate(codestreams, fragment_count, has_bot=encoding == "offset table")
    dataset.NumberOfFrames = declared_count
    if declared_count is None:
        del dataset.NumberOfFrames
    content = scans.serialize_dicom(dataset)
    assert_array_equal(decode_content(content, tmp_path), CINE)
    assert_array_equal(decode_content(content, tmp_path, [3]), CINE[[3]])


def test_cine_truncated_at_frame_boundary_fails(tmp_path):
    with pytest.raises(InputError, match="truncated"):
        decode_content(scans.encode_dicom(CINE)[: -IMAGE.size], tmp_path, [0])


WINDOW_CASES = {
    "8 of 12 bits": (IMAGE_UINT16, {"BitsStored": 12, "WindowCenter": 128, "WindowWidth": 256}),
    "8 of 12 bits without window": (IMAGE_UINT16, {"BitsStored": 12}),
    "offset": (IMAGE_UINT16 * 3 + 1000, {"BitsStored": 12, "WindowCenter": [1384, 5], "WindowWidth": [768, 9]}),
    "signed": (
        IMAGE.astype(np.int16) * 2 - 700,
        {"PixelRepresentation": 1, "WindowCenter": -444, "WindowWidth": 512},
    ),
    "rescale": (
        IMAGE_UINT16 + 300,
        {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": -144, "WindowWidth": 512},
    ),
    "monochrome1": (
        2255 - IMAGE_UINT16,
        {"PhotometricInterpretation": "MONOCHROME1", "WindowCenter": 2128, "WindowWidth": 256},
    ),
    "voi lut": (IMAGE_UINT16 + 500, {"VOILUTSequence": build_lookup_table(500, np.arange(256) * 257, 16)}),
    "12-bit voi lut": (255 - IMAGE, {"VOILUTSequence": build_lookup_table(0, np.arange(256)[::-1] * 16, 16)}),
    "empty voi lut item": (
        IMAGE_UINT16 + 500,
        {"VOILUTSequence": [Dataset()], "WindowCenter": 628, "WindowWidth": 256},
    ),
    "near identity": (IMAGE, {"WindowCenter": 127, "WindowWidth": 254}),
    "stale 12-bit window": (IMAGE, {"WindowCenter": 2048, "WindowWidth": 4096}),
    "stale 8-bit window": (IMAGE_UINT16 * 16, {"BitsStored": 12, "WindowCenter": 128, "WindowWidth": 256}),
    "full 16-bit window": (IMAGE_UINT16 * 16, {"WindowCenter": 32768, "WindowWidth": 65536}),
    "zero width": (IMAGE, {"WindowCenter": 0, "WindowWidth": 0}),
    "empty window": (IMAGE, {"WindowCenter": "", "WindowWidth": ""}),
}


@pytest.mark.parametrize("name", WINDOW_CASES)
def test_window_recovers_displayed_levels(name, tmp_path):
    samples, tags = WINDOW_CASES[name]
    assert_array_equal(decode_content(scans.encode_dicom(samples[None], **tags), tmp_path)[0], IMAGE)


def test_sigmoid_window_in_functional_group(tmp_path):
    window = Dataset()
    window.update({"WindowCenter": 1128, "WindowWidth": 100, "VOILUTFunction": "SIGMOID"})
    groups = Dataset()
    groups.FrameVOILUTSequence = [window]
    content = scans.encode_dicom(IMAGE_UINT16[None] + 1000, SharedFunctionalGroupsSequence=[groups])
    assert_allclose(decode_content(content, tmp_path)[0], 255 / (1 + np.exp(-4 * (IMAGE - 128.0) / 100)), atol=1)


@pytest.mark.parametrize("encode", [scans.encode_dicom, scans.encode_multi_page_tiff])
@pytest.mark.parametrize("unused_bits", [0, 4])
def test_all_frames_share_one_bit_depth(encode, unused_bits, tmp_path):
    expected = np.array([IMAGE // 8, IMAGE, IMAGE])
    samples = expected.astype(np.uint16) << unused_bits
    samples[2, 5, 5] = 300 << unused_bits
    expected[2, 5, 5] = 255
    assert_array_equal(decode_content(encode(samples), tmp_path), expected)
    assert_array_equal(decode_content(encode(samples), tmp_path, [0]), expected[:1])


@pytest.mark.parametrize(("image", "photometric"), [(IMAGE, "MONOCHROME2"), (RGB, "YBR_FULL_422")])
def test_12_bit_jpeg(image, photometric, tmp_path):
    samples = image.astype(np.uint16) * 16
    jpeg = imagecodecs.jpeg8_encode(samples, 100, bitspersample=12)

    def encode(codestream):
        return scans.encode_encapsulated_dicom(
            samples[None], [codestream], uid.JPEGExtended12Bit, photometric, BitsStored=12
        )

    assert_allclose(decode_content(encode(jpeg), tmp_path)[0], IMAGE, atol=1)
    assert_allclose(decode_content(jpeg, tmp_path)[0], IMAGE, atol=1)
    with pytest.raises(InputError, match="truncated"):
        decode_content(encode(jpeg[:-500]), tmp_path)


@pytest.mark.parametrize(
    ("samples", "photometric", "bits_stored"),
    [(IMAGE, "MONOCHROME2", 8), (RGB, "RGB", 8), (IMAGE_UINT16 * 16, "MONOCHROME2", 12)],
)
def test_jpeg_xl(samples, photometric, bits_stored, tmp_path):
    codestream = imagecodecs.jpegxl_encode(samples, lossless=True, bitspersample=bits_stored)
    content = encode_with_transfer_syntax(
        samples[None], [codestream], JPEG_XL_LOSSLESS, photometric, BitsStored=bits_stored
    )
    assert_array_equal(decode_content(content, tmp_path)[0], IMAGE)


@pytest.mark.parametrize(
    ("transfer_syntax", "expected_message"),
    [
        (uid.HTJ2KLossless, "not supported: High-Throughput JPEG 2000"),
        ("1.2.840.10008.1.2.4.199", "1.2.840.10008.1.2.4.199 is not supported"),
        ("1.2.999.10008.1.2.4.199", "is private or damaged"),
    ],
)
def test_unsupported_transfer_syntax_is_named(transfer_syntax, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        decode_content(encode_with_transfer_syntax(IMAGE[None], [b"data"], transfer_syntax), tmp_path)


def test_codestream_larger_than_header_is_rejected(tmp_path):
    jpeg = scans.encode_image(IMAGE, "JPEG")
    with pytest.raises(InputError, match="Rows and Columns"):
        decode_content(scans.encode_encapsulated_dicom(IMAGE[None, :8], [jpeg], uid.JPEGBaseline8Bit), tmp_path)
