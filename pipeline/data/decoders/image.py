"""Decode still and multi-page images with Pillow."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pipeline.core.errors import ErrorCode, InputError
from pipeline.data.decoders.base import Decoder, IndexedFrame
from pipeline.data.decoders.bit_depth import SampleScale, estimate_sample_scale, select_probe_indices
from pipeline.data.decoders.extended_codecs import decode_12_bit_jpeg, decode_jpeg_xl
from pipeline.data.decoders.file_types import HEADER_SIZE_BYTES, JPEG_MAGIC_BYTES, JPEG_XL_MAGIC_BYTES, FileType
from pipeline.data.decoders.grayscale import convert_to_grayscale, has_high_bit_depth
from pipeline.data.decoders.limits import check_frame_count, check_frame_size
from pipeline.data.decoders.pixel_aspect import select_pixel_aspect_ratio

_ALLOWED_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "AVIF")
_TRANSPOSING_EXIF_ORIENTATIONS = (5, 6, 7, 8)
_MAX_CHANNEL_COUNT = 4
_RESOLUTION_KEYS = ("dpi", "aspect", "jfif_density")


class ImageDecoder(Decoder):
    """Decodes each page as a frame, and applies its EXIF orientation. `exit_stack` closes the image."""

    file_type = FileType.IMAGE

    def __init__(self, stream: IO[bytes], exit_stack: ExitStack) -> None:
        self._image = exit_stack.enter_context(_open_image(stream))
        check_frame_size(self._image.height, self._image.width)
        # The second image of a camera's multi-picture JPEG is a preview or a depth map.
        self.frame_count = 1 if self._image.format == "MPO" else getattr(self._image, "n_frames", 1)
        check_frame_count(self.frame_count)
        self._aspect_ratios_by_page: dict[int, float | None] = {}

    def decode_frames(self, indices: Sequence[int] | None) -> Iterator[IndexedFrame]:
        if indices is None:
            indices = range(self.frame_count)
        for index in indices:
            self._seek_page(index)
            page = ImageOps.exif_transpose(self._image)
            self.pixel_aspect_ratio = self._aspect_ratios_by_page[index]
            if self.frame_count > 1 and has_high_bit_depth(page):
                scale = self._sample_scale or estimate_sample_scale([np.asarray(page)])
                yield index, scale.convert_to_uint8(np.asarray(page))
            else:
                yield index, convert_to_grayscale(page)

    def _seek_page(self, index: int) -> None:
        self._image.seek(index)
        check_frame_size(self._image.height, self._image.width)
        # Loading a TIFF page removes its orientation tag, so the ratio can be read only before that.
        if index not in self._aspect_ratios_by_page:
            self._aspect_ratios_by_page[index] = _read_pixel_aspect_ratio(self._image)

    @cached_property
    def _sample_scale(self) -> SampleScale | None:
        """The common scale of the pages with a high bit depth. None if no probed page has one."""
        probes = self._iter_high_bit_depth_probes()
        first_probe = next(probes, None)
        return None if first_probe is None else estimate_sample_scale(itertools.chain([first_probe], probes))

    def _iter_high_bit_depth_probes(self) -> Iterator[np.ndarray]:
        for index in select_probe_indices(self.frame_count):
            self._seek_page(index)
            if has_high_bit_depth(self._image):
                yield np.asarray(self._image)


def _open_image(stream: IO[bytes]) -> Image.Image:
    try:
        return Image.open(stream, formats=_ALLOWED_FORMATS)
    except UnidentifiedImageError:
        stream.seek(0)
        header = stream.read(HEADER_SIZE_BYTES)
        if header.startswith(JPEG_XL_MAGIC_BYTES):
            samples = decode_jpeg_xl(header + stream.read(), _check_still_image_shape)
        elif header.startswith(JPEG_MAGIC_BYTES):
            samples = decode_12_bit_jpeg(header + stream.read(), _check_still_image_shape, convert_color=True)
        else:
            raise
    return Image.fromarray(estimate_sample_scale([samples]).convert_to_uint8(samples))


def _check_still_image_shape(shape: tuple[int, ...]) -> None:
    height, width, *channel_shape = shape
    if len(channel_shape) > 1 or sum(channel_shape) > _MAX_CHANNEL_COUNT:
        message = f"JPEG XL with several frames or over {_MAX_CHANNEL_COUNT} channels is not supported"
        raise InputError(message, code=ErrorCode.DECODE_FAILED)
    check_frame_size(height, width)


def _read_pixel_aspect_ratio(image: Image.Image) -> float | None:
    """Return a pixel's height over its width in the upright page, from the resolution tags."""
    exif = image.getexif()
    exif_resolution_xy = (exif.get(ExifTags.Base.XResolution), exif.get(ExifTags.Base.YResolution))
    # Pillow keeps the `info` of a TIFF's earlier pages. Each page's own tags are its EXIF.
    info = {} if image.format == "TIFF" else image.info
    resolutions_xy = [info[key] for key in _RESOLUTION_KEYS if key in info]
    # The resolution is in pixels per unit of length, so it is the inverse of the pixel's size.
    ratio = select_pixel_aspect_ratio([*resolutions_xy, exif_resolution_xy])
    if ratio and exif.get(ExifTags.Base.Orientation) in _TRANSPOSING_EXIF_ORIENTATIONS:
        return 1 / ratio
    return ratio
