"""Locate and decompress the frames in DICOM pixel data. The data decides their number, since headers get it wrong."""

import io
import itertools
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError
from pydicom import uid
from pydicom.encaps import encapsulate, generate_fragments, parse_basic_offsets, parse_fragments
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder as PixelDecoder

from pipeline.core.errors import ErrorCode, InputError
from pipeline.core.geometry import SizeHW
from pipeline.data.decoders.base import create_corrupt_file_error
from pipeline.data.decoders.extended_codecs import ShapeCheck, decode_12_bit_jpeg, decode_jpeg_xl
from pipeline.data.decoders.file_types import JPEG_MAGIC_BYTES, JPEG_XL_MAGIC_BYTES, FileType
from pipeline.data.decoders.limits import check_frame_count

# pydicom 3.0 does not know these.
JPEG_XL_TRANSFER_SYNTAXES = ("1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112")
_LOSSY_JPEG_TRANSFER_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)

# Pillow raises an exception on corrupt data that makes GDCM abort the process. pydicom chooses for other syntaxes.
_PLUGIN_BY_TRANSFER_SYNTAX = {
    uid.JPEG2000Lossless: "pillow",
    uid.JPEG2000: "pillow",
    uid.RLELossless: "pydicom",
}

_ITEM_HEADER_BYTES = 8
_SIGNATURE_BYTES = 8
_JPEG_2000_MAGIC_BYTES = (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")
# JPEG-LS starts like JPEG.
_FRAME_SIGNATURES = (JPEG_MAGIC_BYTES, *_JPEG_2000_MAGIC_BYTES, *JPEG_XL_MAGIC_BYTES)
_JPEG_RGB_COMPONENT_IDS = (b"RGB", b"rgb")


class RawFrame(NamedTuple):
    """A frame's stored values.

    Attributes:
        samples: Shape (rows, columns) or (rows, columns, 3).
        is_declared_ybr: Whether the codestream, or else the header, declares three samples as YCbCr.
    """

    samples: np.ndarray
    is_declared_ybr: bool


class FrameSource(ABC):
    """Random access to the frames of one Pixel Data element.

    Args:
        stream: Positioned at the element's value.
        transfer_syntax: Its encoding.
        options: pydicom's decoding options, whose `number_of_frames` is the declared one.
    """

    frame_count: int

    def __init__(self, stream: BinaryIO, transfer_syntax: uid.UID, options: dict[str, Any]) -> None:
        self._stream = stream
        self._value_offset = stream.tell()
        self._transfer_syntax = transfer_syntax
        self._options = options

    @abstractmethod
    def read_raw_frame(self, index: int) -> RawFrame:
        """Decode one frame, without any color or grayscale transform."""

    def _decode_with_pydicom(self, source: bytes | BinaryIO, index: int, **option_overrides: Any) -> RawFrame:
        plugin = _PLUGIN_BY_TRANSFER_SYNTAX.get(self._transfer_syntax, "")
        options = self._options | option_overrides
        pixel_decoder = _get_pixel_decoder(self._transfer_syntax)
        samples, properties = pixel_decoder.as_array(source, index=index, raw=True, decoding_plugin=plugin, **options)
        return RawFrame(samples, _is_ybr_interpretation(str(properties["photometric_interpretation"])))


class NativeFrameSource(FrameSource):
    """Uncompressed pixel data of `value_length` bytes. Truncation is detected before any frame is decoded."""

    def __init__(self, stream: BinaryIO, transfer_syntax: uid.UID, options: dict[str, Any], value_length: int) -> None:
        super().__init__(stream, transfer_syntax, options)
        declared_count = options["number_of_frames"]
        plane_bits = options["rows"] * options["columns"] * options["bits_allocated"]
        frame_bits = plane_bits * options["samples_per_pixel"]
        if options["photometric_interpretation"] == "YBR_FULL_422":
            if _count_whole_frames(value_length, frame_bits) == declared_count:
                # A converter decompressed the frames, and kept the interpretation of the JPEG.
                self._options = options | {"photometric_interpretation": "YBR_FULL"}
            else:
                frame_bits = 2 * plane_bits

        available_bytes = min(value_length, stream.seek(0, io.SEEK_END) - self._value_offset)
        self.frame_count = _count_whole_frames(value_length, frame_bits) or declared_count
        if available_bytes < frame_bits * self.frame_count // 8:
            raise create_corrupt_file_error(FileType.DICOM)

    def read_raw_frame(self, index: int) -> RawFrame:
        self._stream.seek(self._value_offset)
        return self._decode_with_pydicom(self._stream, index, number_of_frames=self.frame_count)


class EncapsulatedFrameSource(FrameSource):
    """Compressed pixel data, in which a frame is one or more fragments."""

    def __init__(self, stream: BinaryIO, transfer_syntax: uid.UID, options: dict[str, Any]) -> None:
        # The codestream defines the order of the samples, whatever PlanarConfiguration says.
        super().__init__(stream, transfer_syntax, options | {"planar_configuration": 0, "extended_offsets": None})
        basic_offsets = set(parse_basic_offsets(stream))
        fragment_count, positions = parse_fragments(stream)
        if not fragment_count:
            raise create_corrupt_file_error(FileType.DICOM)
        has_one_fragment_per_frame = fragment_count == options["number_of_frames"] or transfer_syntax == uid.RLELossless

        self._positions_by_frame: list[list[int]] = []
        for position in positions:
            offset = position - positions[0]
            if has_one_fragment_per_frame or offset == 0 or offset in basic_offsets or self._has_signature(position):
                self._positions_by_frame.append([])
                check_frame_count(len(self._positions_by_frame))
            self._positions_by_frame[-1].append(position)
        self.frame_count = len(self._positions_by_frame)

    def read_raw_frame(self, index: int) -> RawFrame:
        positions = self._positions_by_frame[index]
        self._stream.seek(positions[0])
        codestream = b"".join(itertools.islice(generate_fragments(self._stream), len(positions)))

        check_shape = partial(_check_codestream_shape, size_hw=(self._options["rows"], self._options["columns"]))
        is_header_ybr = _is_ybr_interpretation(self._options["photometric_interpretation"])
        if self._transfer_syntax in _LOSSY_JPEG_TRANSFER_SYNTAXES:
            return _decode_jpeg(codestream, check_shape, is_header_ybr=is_header_ybr)
        if self._transfer_syntax in JPEG_XL_TRANSFER_SYNTAXES:
            return RawFrame(decode_jpeg_xl(codestream, check_shape), is_declared_ybr=False)
        return self._decode_with_pydicom(encapsulate([codestream]), 0, number_of_frames=1)

    def _has_signature(self, fragment_position: int) -> bool:
        self._stream.seek(fragment_position + _ITEM_HEADER_BYTES)
        return self._stream.read(_SIGNATURE_BYTES).startswith(_FRAME_SIGNATURES)


def get_standard_name(identifier: uid.UID) -> str:
    """Return a UID's name in the standard. An unknown UID is text from the file, so it must not enter a message."""
    return identifier.name if identifier.type else "unknown"


def _count_whole_frames(value_length: int, frame_bits: int) -> int | None:
    """Return the number of frames in `value_length` bytes, or None if more than a padding byte remains."""
    frame_count, remaining_bits = divmod(8 * value_length, frame_bits)
    return frame_count if remaining_bits <= 8 else None


def _is_ybr_interpretation(photometric_interpretation: str) -> bool:
    """YBR_RCT and YBR_ICT do not count, because a JPEG 2000 decoder returns them as RGB."""
    return photometric_interpretation.startswith(("YBR_FULL", "YBR_PARTIAL"))


def _get_pixel_decoder(transfer_syntax: uid.UID) -> PixelDecoder:
    message = f"the DICOM compression is not supported: {get_standard_name(transfer_syntax)}"
    try:
        pixel_decoder = get_decoder(transfer_syntax)
    except NotImplementedError as error:
        raise InputError(message, code=ErrorCode.DECODE_FAILED) from error
    if not pixel_decoder.is_available:
        raise InputError(message, code=ErrorCode.DECODE_FAILED)
    return pixel_decoder


def _check_codestream_shape(shape: tuple[int, ...], size_hw: SizeHW) -> None:
    """Only the header's size was checked against the limit, so this must precede decompression."""
    if shape not in (size_hw, (*size_hw, 3)):
        message = "the compressed frame does not have the Rows and Columns of the DICOM header, with 1 or 3 samples"
        raise InputError(message, code=ErrorCode.DECODE_FAILED)


def _decode_jpeg(codestream: bytes, check_shape: ShapeCheck, *, is_header_ybr: bool) -> RawFrame:
    """Return a JPEG's components as they are stored. libjpeg would convert them by markers that may be wrong."""
    try:
        image: Any = Image.open(io.BytesIO(codestream), formats=["JPEG"])
    except UnidentifiedImageError:
        return RawFrame(decode_12_bit_jpeg(codestream, check_shape, convert_color=False), is_header_ybr)
    channel_shape = () if image.layers == 1 else (image.layers,)
    check_shape((image.height, image.width, *channel_shape))
    if image.layers == 1:
        return RawFrame(np.asarray(image), is_declared_ybr=False)

    # The arguments are the color spaces of the output and of the codestream. If they are equal, nothing is converted.
    image.tile = [image.tile[0]._replace(args=("RGB", "RGB"))]
    component_ids = bytes(component[0] for component in image.layer)
    is_subsampled = len({component[1:3] for component in image.layer}) > 1
    if is_subsampled:
        is_ybr = True
    elif "adobe_transform" in image.info:
        is_ybr = image.info["adobe_transform"] != 0
    elif component_ids in _JPEG_RGB_COMPONENT_IDS:
        is_ybr = False
    else:
        is_ybr = "jfif" in image.info or is_header_ybr
    return RawFrame(np.asarray(image), is_ybr)
