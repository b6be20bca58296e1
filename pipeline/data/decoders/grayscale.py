"""Convert any bit depth or color format to the 8-bit gray levels of the original B-mode image."""

import numpy as np
from PIL import Image

from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.bit_depth import MAX_GRAY_LEVEL, estimate_sample_scale

_TINT_SAMPLE_SIZE_WH = (96, 72)
_MAX_BACKGROUND_LEVEL = 24
# Both are fractions of a pixel's brightest channel.
_MIN_TINT_CHANNEL_DIFFERENCE = 0.04
_MIN_TINT_DIMMEST_CHANNEL = 0.2
# Of the foreground pixels.
_MIN_TINTED_FRACTION = 0.6
# A channel is clipped if it is 255 in at least this many pixels, whose dimmest channel spans this many levels.
_MIN_CLIPPED_PIXEL_COUNT = 3
_MIN_CLIPPED_LEVEL_RANGE = 8


def has_high_bit_depth(image: Image.Image) -> bool:
    """Test whether `image` has one channel of integer or floating-point samples of more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def convert_to_grayscale(image: Image.Image) -> GrayImage:
    """Convert a Pillow image of any mode to a (height, width) uint8 array.

    Transparent pixels become black, and a tint such as sepia is removed.
    """
    if has_high_bit_depth(image):
        samples = np.asarray(image)
        return estimate_sample_scale([samples]).convert_to_uint8(samples)
    if image.has_transparency_data:
        black_background = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black_background, image.convert("RGBA"))
    if image.mode not in ("L", "1"):
        if image.mode != "RGB":
            image = image.convert("RGB")
        channel_name = _select_untinted_channel(image)
        if channel_name:
            image = image.getchannel(channel_name)
    return np.array(image.convert("L"))


def _select_untinted_channel(image: Image.Image) -> str | None:
    """Return the name of the channel that holds a tinted image's gray levels, or None if it is not tinted.

    A tint attenuates some channels, and the luminance with them. The brightest unclipped channel is unchanged.
    """
    thumbnail = image.resize(_TINT_SAMPLE_SIZE_WH, Image.Resampling.NEAREST)
    channels = np.asarray(thumbnail, np.int16).reshape(-1, 3).T
    max_levels = channels.max(axis=0)
    min_levels = channels.min(axis=0)
    brightest, middle, dimmest = np.argsort(-channels.sum(axis=1), kind="stable")

    is_foreground = max_levels > _MAX_BACKGROUND_LEVEL
    is_colored = channels[brightest] - channels[dimmest] > _MIN_TINT_CHANNEL_DIFFERENCE * max_levels
    # Doppler overlays are saturated, and tints are not.
    is_unsaturated = min_levels > _MIN_TINT_DIMMEST_CHANNEL * max_levels
    is_tinted = is_foreground & is_colored & is_unsaturated
    if is_tinted.sum() <= _MIN_TINTED_FRACTION * is_foreground.sum():
        return None

    for channel in (brightest, middle):
        levels_at_peak = min_levels[is_tinted & (channels[channel] == MAX_GRAY_LEVEL)]
        has_peak = len(levels_at_peak) >= _MIN_CLIPPED_PIXEL_COUNT
        is_clipped = has_peak and np.ptp(levels_at_peak) >= _MIN_CLIPPED_LEVEL_RANGE
        if not is_clipped:
            return "RGB"[channel]
    return "RGB"[dimmest]
