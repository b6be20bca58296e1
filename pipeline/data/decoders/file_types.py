"""Identify a file's type by its magic bytes. Scanner exports often have no suffix, or a wrong one."""

from enum import StrEnum

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError


class FileType(StrEnum):
    """The supported file types. Each value is the noun that error messages use."""

    IMAGE = "image"
    DICOM = "DICOM file"
    VIDEO = "video"


HEADER_SIZE_BYTES = 1024
"""The number of leading bytes that identify a type. An MPEG transport stream needs the most, five packets."""

_SUFFIXES_BY_TYPE = {
    FileType.IMAGE: (
        ".png",
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".tif",
        ".tiff",
        ".bmp",
        ".webp",
        ".gif",
        ".avif",
        ".jxl",
    ),
    FileType.DICOM: (".dcm", ".dicom", ".dic", ".ima"),
    FileType.VIDEO: (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".m2ts"),
}
_TYPE_BY_SUFFIX = {suffix: file_type for file_type, suffixes in _SUFFIXES_BY_TYPE.items() for suffix in suffixes}

JPEG_MAGIC_BYTES = b"\xff\xd8\xff"
JPEG_XL_MAGIC_BYTES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
# Both byte orders, and BigTIFF.
_TIFF_MAGIC_BYTES = (b"II*\0", b"MM\0*", b"II+\0")
_IMAGE_MAGIC_BYTES = (b"\x89PNG", b"GIF87a", b"GIF89a", JPEG_MAGIC_BYTES, *JPEG_XL_MAGIC_BYTES, *_TIFF_MAGIC_BYTES)
# Matroska, ASF and MPEG program stream.
_VIDEO_MAGIC_BYTES = (b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75", b"\0\0\x01\xba")
_MP4_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"wide")
_AVIF_BRANDS = (b"avif", b"avis")
# MPEG-TS, M2TS with its 4-byte timestamps, and MPEG-TS with error correction.
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
_TRANSPORT_SYNC_BYTE = 0x47
_TRANSPORT_PAYLOAD_FLAGS = 0x30
_MIN_TRANSPORT_PACKET_COUNT = 4
# Without a preamble, a DICOM file starts with a tag of group 2 or 8, in either byte order.
_DICOM_FIRST_GROUPS = (b"\x02\0", b"\x08\0", b"\0\x08")


def get_file_type_by_suffix(suffix: str) -> FileType | None:
    """Return the type that a suffix such as `.PNG` implies, or None."""
    return _TYPE_BY_SUFFIX.get(suffix.lower())


def detect_file_type(header: bytes) -> FileType | None:
    """Return the type of a file whose first `HEADER_SIZE_BYTES` are `header`, or None if it is not supported."""
    if header[128:132] == b"DICM":
        return FileType.DICOM

    riff_form_type = header[8:12]
    # "BM" alone matches text files, so the high bytes of the info header's size are checked too.
    is_bmp = header.startswith(b"BM") and header[15:18] == b"\0\0\0"
    if header.startswith(_IMAGE_MAGIC_BYTES) or riff_form_type == b"WEBP" or is_bmp or _is_avif(header):
        return FileType.IMAGE
    if header.startswith(_VIDEO_MAGIC_BYTES) or riff_form_type == b"AVI " or header[4:8] in _MP4_BOX_TYPES:
        return FileType.VIDEO

    has_small_element_number = 0 in header[2:4]
    if header.startswith(_DICOM_FIRST_GROUPS) and has_small_element_number:
        return FileType.DICOM
    return FileType.VIDEO if _is_transport_stream(header) else None


def _is_avif(header: bytes) -> bool:
    """FFmpeg would read each tile of an AVIF image as a video stream, so its brand must be told from MP4's."""
    brands = header[8 : int.from_bytes(header[:4])]
    return header[4:8] == b"ftyp" and any(brand in brands for brand in _AVIF_BRANDS)


def _is_transport_stream(header: bytes) -> bool:
    """Look for consecutive packet headers at any offset, since a capture may start within a packet."""
    for packet_size in _TRANSPORT_PACKET_SIZES:
        for offset in range(packet_size):
            positions = range(offset, len(header) - 3, packet_size)
            if len(positions) >= _MIN_TRANSPORT_PACKET_COUNT and all(
                header[position] == _TRANSPORT_SYNC_BYTE and header[position + 3] & _TRANSPORT_PAYLOAD_FLAGS
                for position in positions
            ):
                return True
    return False


def require_file_type(header: bytes, suffix: str) -> FileType:
    """Return the type that `header` identifies. `suffix` only decides whether an unknown type is a failure.

    Raises:
        InputError: If the content is of no known type, but the file's name implies that it is.
        UnsupportedInputError: If neither the content nor the name is of a known type.
    """
    file_type = detect_file_type(header)
    if file_type is not None:
        return file_type
    expected_type = get_file_type_by_suffix(suffix)
    # DICOM files often have no suffix.
    if not header and (expected_type or not suffix):
        raise InputError("the file is empty", code=ErrorCode.FILE_EMPTY)
    if expected_type:
        article = "an" if expected_type is FileType.IMAGE else "a"
        raise InputError(f"the content is not {article} {expected_type}", code=ErrorCode.DECODE_FAILED)
    raise UnsupportedInputError("not an image, video or DICOM file")
