"""Decode single-frame and multi-frame DICOM with pydicom. Pixel data is read one frame at a time."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, cast

import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import generate_fragments, parse_basic_offsets
from pydicom.pixels import as_pixel_options

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError
from pipeline.core.records import DicomTags
from pipeline.data.decoders.base import Decoder, IndexedFrame, translate_decoder_errors
from pipeline.data.decoders.dicom_display import DisplayPipeline
from pipeline.data.decoders.dicom_frames import (
    JPEG_XL_TRANSFER_SYNTAXES,
    EncapsulatedFrameSource,
    FrameSource,
    NativeFrameSource,
    get_standard_name,
)
from pipeline.data.decoders.dicom_metadata import (
    extract_pixel_aspect_ratio,
    extract_regions,
    extract_tags,
    read_declared_frame_count,
)
from pipeline.data.decoders.error_tags import attach_tags_to_errors
from pipeline.data.decoders.file_types import FileType
from pipeline.data.decoders.limits import check_frame_count, check_frame_size

_PIXEL_DATA_TAG = 0x7FE00010
_DEFERRED_VALUE_BYTES = 1024
_STANDARD_TRANSFER_SYNTAX_PATTERN = re.compile(r"1\.2\.840\.10008\.1\.2(\.\d{1,3}){1,3}")

_SUPPORTED_SOP_CLASS_KEYWORDS = ("Ultrasound", "US Volume", "Secondary Capture")
_OTHER_IMAGING_MODALITIES = ("CT", "MR", "CR", "DX", "MG", "PT", "NM", "XA")


class DicomDecoder(Decoder):
    """Decodes ultrasound and secondary capture objects. `exit_stack` closes the files that it opens."""

    file_type = FileType.DICOM

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        dataset = read_dicom_header(path)
        _require_ultrasound_image(dataset)
        self.tags = extract_tags(dataset)
        with attach_tags_to_errors(self.tags), translate_decoder_errors(self.file_type):
            self._open_pixels(dataset, path, exit_stack)

    def _open_pixels(self, dataset: pydicom.FileDataset, path: Path, exit_stack: ExitStack) -> None:
        pixel_element: Any = dataset.get_item(_PIXEL_DATA_TAG, keep_deferred=True)
        if pixel_element is None:
            raise InputError("the DICOM file ends before its pixels, or has none", code=ErrorCode.DECODE_FAILED)

        transfer_syntax = _get_transfer_syntax(dataset)
        check_frame_size(dataset.Rows, dataset.Columns)
        self.regions = extract_regions(dataset, (dataset.Rows, dataset.Columns))
        self.pixel_aspect_ratio = extract_pixel_aspect_ratio(dataset, self.regions)

        if transfer_syntax == uid.DeflatedExplicitVRLittleEndian:
            # pydicom inflates the file into this buffer, and element offsets refer to the buffer.
            stream = cast(BinaryIO, dataset.buffer)
        else:
            stream = exit_stack.enter_context(path.open("rb"))
        stream.seek(pixel_element.value_tell)

        self._content: Decoder | DisplayPipeline
        if transfer_syntax in uid.MPEGTransferSyntaxes:
            self._content = _open_embedded_video(stream, exit_stack)
            self.frame_count = self._content.frame_count
        else:
            frames = _open_frame_source(dataset, pixel_element, stream, transfer_syntax)
            self._content = DisplayPipeline(dataset, frames)
            self.frame_count = frames.frame_count
        check_frame_count(self.frame_count)

    def decode_frames(self, indices: Sequence[int] | None) -> Iterator[IndexedFrame]:
        if isinstance(self._content, DisplayPipeline):
            for index in range(self.frame_count) if indices is None else indices:
                yield index, self._content.render_frame(index)
            return
        for frame in self._content.decode_frames(indices):
            self.pixel_aspect_ratio = self.pixel_aspect_ratio or self._content.pixel_aspect_ratio
            yield frame


def _open_frame_source(dataset: Dataset, pixel_element: Any, stream: BinaryIO, transfer_syntax: uid.UID) -> FrameSource:
    declared_count = read_declared_frame_count(dataset)
    check_frame_count(declared_count)
    # pydicom would parse a malformed value again.
    dataset.pop("NumberOfFrames", None)
    options = as_pixel_options(
        dataset, pixel_keyword="PixelData", pixel_vr=pixel_element.VR or "OW", number_of_frames=declared_count
    )
    if transfer_syntax in JPEG_XL_TRANSFER_SYNTAXES or transfer_syntax.is_encapsulated:
        return EncapsulatedFrameSource(stream, transfer_syntax, options)
    return NativeFrameSource(stream, transfer_syntax, options, pixel_element.length)


def _open_embedded_video(stream: BinaryIO, exit_stack: ExitStack) -> Decoder:
    """Join the fragments of an MPEG stream into a temporary file, and open that."""
    # PyAV is slow to import, and most DICOM files do not need it.
    from pipeline.data.decoders.video import VideoDecoder

    video_file = exit_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    parse_basic_offsets(stream)  # Skips the Basic Offset Table.
    video_file.writelines(generate_fragments(stream))
    return VideoDecoder(video_file)


def read_dicom_header(path: Path) -> pydicom.FileDataset:
    """Parse a DICOM file, with or without a preamble. Values over 1 KiB are read on first access."""
    return pydicom.dcmread(path, force=True, defer_size=_DEFERRED_VALUE_BYTES)


def read_dicom_tags(path: Path) -> DicomTags:
    """Return the tags that `DicomDecoder` would have, without running a pixel decoder."""
    dataset = read_dicom_header(path)
    _require_ultrasound_image(dataset)
    return extract_tags(dataset)


def _require_ultrasound_image(dataset: Dataset) -> None:
    """Raise `UnsupportedInputError` for another SOP class, or for a secondary capture of another modality."""
    sop_class_value = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or ""
    sop_class = uid.UID(str(sop_class_value))
    sop_class_name = get_standard_name(sop_class)
    is_standard_class = sop_class.type == "SOP Class"
    if is_standard_class and not any(keyword in sop_class_name for keyword in _SUPPORTED_SOP_CLASS_KEYWORDS):
        raise UnsupportedInputError(f"DICOM, but not an ultrasound image: {sop_class_name.removesuffix(' Storage')}")
    if "Ultrasound" not in sop_class_name and dataset.get("Modality") in _OTHER_IMAGING_MODALITIES:
        raise UnsupportedInputError(f"DICOM, but not an ultrasound image: a capture from {dataset.Modality}")


def _get_transfer_syntax(dataset: Dataset) -> uid.UID:
    """Return the declared transfer syntax or, without file meta information, the encoding that pydicom detected."""
    declared_syntax = dataset.file_meta.get("TransferSyntaxUID")
    if declared_syntax:
        if not declared_syntax.is_transfer_syntax and declared_syntax not in JPEG_XL_TRANSFER_SYNTAXES:
            # A UID under the standard's own root cannot identify a patient.
            is_standard = _STANDARD_TRANSFER_SYNTAX_PATTERN.fullmatch(declared_syntax)
            cause = f"{declared_syntax} is not supported" if is_standard else "is private or damaged"
            raise InputError(f"the DICOM transfer syntax {cause}", code=ErrorCode.DECODE_FAILED)
        return uid.UID(declared_syntax)
    is_implicit_vr, is_little_endian = dataset.original_encoding
    if is_implicit_vr:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
