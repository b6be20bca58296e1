"""Decode 12-bit JPEG and JPEG XL, which Pillow cannot. imagecodecs is slow to import, and few files need it.

Each function calls `check_shape` with (height, width) or (height, width, channels) before it decompresses anything.
"""

from collections.abc import Callable

import numpy as np

type ShapeCheck = Callable[[tuple[int, ...]], None]

_JPEG_END_OF_IMAGE = b"\xff\xd9"


def decode_12_bit_jpeg(codestream: bytes, check_shape: ShapeCheck, *, convert_color: bool) -> np.ndarray:
    """Return uint16 samples. Three components are RGB if `convert_color`, and otherwise as they are stored."""
    import imagecodecs

    # libjpeg fills in the rest of a truncated image without an error.
    if not codestream.rstrip(b"\0\xff").endswith(_JPEG_END_OF_IMAGE):
        raise EOFError("the JPEG has no end-of-image marker")
    shape = tuple(imagecodecs.jpeg_info(codestream)["shape"])
    check_shape(shape)
    # libjpeg converts nothing if both color spaces are the same.
    color_space = None if convert_color or len(shape) == 2 else "RGB"
    return imagecodecs.jpeg8_decode(codestream, colorspace=color_space, outcolorspace=color_space)


def decode_jpeg_xl(codestream: bytes, check_shape: ShapeCheck) -> np.ndarray:
    """Return upright gray or RGB samples at their stored bit depth. An animation has a leading frame axis."""
    import imagecodecs

    check_shape(tuple(imagecodecs.jpegxl_info(codestream)["shape"]))
    return imagecodecs.jpegxl_decode(codestream, numthreads=1)
