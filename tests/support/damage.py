"""Seeded truncations and byte flips of every supported file format."""

import imagecodecs
import numpy as np
from pydicom import uid

from tests.support import scans

_TRUNCATION_PROBABILITY = 0.3
# One flipped byte does the most damage in a header.
_HEADER_FLIP_PROBABILITY = 0.5
_HEADER_BYTES = 900
_MAX_FLIPPED_BYTES = 5


def generate_damaged_files(file_count):
    """Yield `file_count` pairs of a unique file name and its content, cycling through the formats."""
    rng = np.random.default_rng(0)
    intact_files = _encode_intact_files(rng.integers(0, 256, (2, 32, 48), np.uint8))
    names = list(intact_files)
    for index in range(file_count):
        name = names[index % len(names)]
        yield f"{index} {name}", _damage_content(intact_files[name], rng)


def _encode_intact_files(frames):
    jpeg_fragments = [scans.encode_image(frame, "JPEG") for frame in frames]
    frames_12_bit = frames.astype(np.uint16) * 16
    jpeg_12_bit = imagecodecs.jpeg8_encode(frames_12_bit[0], bitspersample=12)
    return scans.encode_lossless_variants(frames[0]) | {
        "plain.jpg": jpeg_fragments[0],
        "regions.dcm": scans.encode_dicom(frames, SequenceOfUltrasoundRegions=[scans.build_region(0, 0, 48, 32)]),
        "jpeg cine.dcm": scans.encode_encapsulated_dicom(frames, jpeg_fragments, uid.JPEGBaseline8Bit),
        "h264.dcm": scans.encode_encapsulated_dicom(frames, [scans.encode_video(frames, "h264")], uid.MPEG4HP41),
        "h264.mp4": scans.encode_video(frames),
        "h264.ts": scans.encode_video(frames, "mpegts"),
        "12-bit jpeg.dcm": scans.encode_encapsulated_dicom(
            frames_12_bit[:1], [jpeg_12_bit], uid.JPEGExtended12Bit, BitsStored=12, WindowCenter=999, WindowWidth=2000
        ),
        "mpeg4.avi": scans.encode_video(frames, "avi", "mpeg4"),
    }


def _damage_content(content, rng):
    if rng.random() < _TRUNCATION_PROBABILITY:
        return content[: rng.integers(len(content))]
    is_header_flip = rng.random() < _HEADER_FLIP_PROBABILITY
    end_offset = min(len(content), _HEADER_BYTES) if is_header_flip else len(content)
    offsets = rng.integers(end_offset, size=rng.integers(1, _MAX_FLIPPED_BYTES + 1))
    damaged = np.frombuffer(content, np.uint8).copy()
    damaged[offsets] ^= rng.integers(1, 256, len(offsets), np.uint8)
    return damaged.tobytes()
