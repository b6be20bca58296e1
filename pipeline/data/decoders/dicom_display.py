"""Convert DICOM stored values to the gray levels that the scanner displayed."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

from pipeline.core.geometry import GrayImage
from pipeline.data.decoders.bit_depth import MAX_GRAY_LEVEL, SampleScale, estimate_sample_scale, select_probe_indices
from pipeline.data.decoders.dicom_frames import FrameSource
from pipeline.data.decoders.dicom_metadata import get_functional_group
from pipeline.data.decoders.grayscale import convert_to_grayscale

type _Transform = Callable[[np.ndarray], np.ndarray]
"""Maps stored values to uint8 levels of the same shape."""

_PALETTE_TAGS = slice(0x00281101, 0x00281225)
_GRAY_LEVEL_COUNT = MAX_GRAY_LEVEL + 1
_ALL_LEVELS = np.arange(_GRAY_LEVEL_COUNT, dtype=np.uint8)
_PROBE_SIDE_PX = 256

# A window within this many levels of the default scale only differs by rounding.
_WINDOW_TOLERANCE_LEVELS = 2
# A converter that changes the bit depth often keeps the window, which then leaves the tissue all black or all white.
_MIN_WINDOWED_LEVEL_RANGE = 40
_MAX_SATURATED_FRACTION = 0.5

_COLOR_PROBE_STRIDE = 8
_NEUTRAL_CHROMA = 128
_NEUTRAL_TOLERANCE_LEVELS = 4
_MIN_NEUTRAL_FRACTION = 0.1
# How many times more pixels must be gray in one color space than in the other.
_MIN_NEUTRAL_RATIO = 4


class DisplayPipeline:
    """Applies one file's palette, color space, window and bit depth, identically to all of its `frames`."""

    def __init__(self, dataset: Dataset, frames: FrameSource) -> None:
        self._dataset = dataset
        self._frames = frames
        photometric = dataset.PhotometricInterpretation
        self._palette = _build_palette(dataset) if photometric == "PALETTE COLOR" else None
        self._is_inverted = photometric == "MONOCHROME1"

    def render_frame(self, index: int) -> GrayImage:
        """Decode the frame at `index`, and convert it to grayscale."""
        samples, is_declared_ybr = self._frames.read_raw_frame(index)
        if samples.ndim == 3:
            levels = self._sample_scale.convert_to_uint8(samples)
            mode = "YCbCr" if _is_ybr(levels, default=is_declared_ybr) else "RGB"
            height, width = levels.shape[:2]
            return convert_to_grayscale(Image.frombytes(mode, (width, height), levels.tobytes()))
        if self._palette is not None:
            return convert_to_grayscale(Image.fromarray(self._palette.take(samples, axis=0, mode="clip")))
        levels = self._grayscale_transform(samples)
        return MAX_GRAY_LEVEL - levels if self._is_inverted else np.require(levels, requirements="W")

    @cached_property
    def _probes(self) -> list[np.ndarray]:
        """Subsampled frames from the whole file, so that a frame's levels do not depend on which frames are read."""
        probes = []
        for index in select_probe_indices(self._frames.frame_count):
            samples = self._frames.read_raw_frame(index).samples
            stride = max(1, min(samples.shape[:2]) // _PROBE_SIDE_PX)
            probes.append(samples[::stride, ::stride].copy())
        return probes

    @cached_property
    def _sample_scale(self) -> SampleScale:
        bits_stored = self._dataset.BitsStored
        is_signed = self._dataset.PixelRepresentation == 1
        if bits_stored <= 8 and not is_signed:
            return SampleScale(bits_stored)
        estimated_scale = estimate_sample_scale(self._probes)
        # Many converters write a BitsStored of 16 whatever the original depth, or widen 8 bits without scaling them.
        if bits_stored >= 16 or is_signed or estimated_scale.bit_depth == 8:
            return estimated_scale
        return SampleScale(bits_stored)

    @cached_property
    def _grayscale_transform(self) -> _Transform:
        """The first of the VOI LUT and the window that suits the samples, or else the scale of their bit depth."""
        default_transform = self._sample_scale.convert_to_uint8
        for build_transform in (_build_lookup_transform, _build_window_transform):
            try:
                transform = build_transform(self._dataset)
                if transform is None:
                    continue
                is_identity = _is_equivalent(transform, np.asarray, [_ALL_LEVELS])
            except Exception:  # pydicom parses a value on first access, and a corrupt one can raise any exception.
                continue
            # Many 8-bit files have an identity window, which is recognized without decoding any probe.
            if is_identity and self._dataset.BitsStored == 8:
                break
            if _is_equivalent(transform, default_transform, self._probes):
                break
            if _preserves_contrast(transform, self._probes, is_inverted=self._is_inverted):
                return transform
        return default_transform


def _is_equivalent(transform: _Transform, other_transform: _Transform, probes: Sequence[np.ndarray]) -> bool:
    return all(np.allclose(transform(probe), other_transform(probe), 0, _WINDOW_TOLERANCE_LEVELS) for probe in probes)


def _preserves_contrast(transform: _Transform, probes: Sequence[np.ndarray], *, is_inverted: bool) -> bool:
    """Test `transform` on the tissue, which excludes the extreme values of the background and the text."""
    samples = np.concatenate(probes, axis=None)
    levels = transform(samples[(samples > samples.min()) & (samples < samples.max())])
    if not levels.size:
        return False
    white_level = 0 if is_inverted else MAX_GRAY_LEVEL
    is_saturated = np.mean(levels == white_level) > _MAX_SATURATED_FRACTION
    return bool(np.ptp(levels) >= _MIN_WINDOWED_LEVEL_RANGE and not is_saturated)


def _apply_modality_transform(samples: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Windows and VOI LUTs are defined on the output of the rescale or the Modality LUT."""
    attributes = get_functional_group(dataset, "PixelValueTransformationSequence")
    return apply_modality_lut(samples.astype(np.int64), attributes)


def _build_lookup_transform(dataset: Dataset) -> _Transform | None:
    attributes = get_functional_group(dataset, "FrameVOILUTSequence")
    if not attributes.get("VOILUTSequence"):
        return None
    entry_count, first_value, _ = attributes.VOILUTSequence[0].LUTDescriptor
    # An entry count of 0 means 65,536.
    table = apply_voi(first_value + np.arange(entry_count or 2**16), attributes)
    # The descriptor often declares 16 bits for entries of 8 or 12.
    levels = estimate_sample_scale([table]).convert_to_uint8(table)

    def apply_lookup_table(samples: np.ndarray) -> np.ndarray:
        values = np.rint(_apply_modality_transform(samples, dataset)).astype(np.int64)
        return levels.take(values - first_value, mode="clip")

    return apply_lookup_table


def _build_window_transform(dataset: Dataset) -> _Transform | None:
    """Build the first window. pydicom's `apply_windowing` maps to the range of BitsStored, which may be unused."""
    attributes = get_functional_group(dataset, "FrameVOILUTSequence")
    if "WindowCenter" not in attributes or "WindowWidth" not in attributes:
        return None
    center = float(np.ravel(attributes.WindowCenter)[0])
    width = float(np.ravel(attributes.WindowWidth)[0])
    if not (np.isfinite([center, width]).all() and width > 0):
        return None
    is_sigmoid = attributes.get("VOILUTFunction") == "SIGMOID"

    def apply_window(samples: np.ndarray) -> np.ndarray:
        offsets = (_apply_modality_transform(samples, dataset) - center) / width
        # The tanh form of the standard's 1 / (1 + exp(-4 * offsets)) cannot overflow.
        fractions = 0.5 + (np.tanh(2 * offsets) / 2 if is_sigmoid else offsets)
        return np.asarray((fractions * _GRAY_LEVEL_COUNT).clip(0, MAX_GRAY_LEVEL), np.uint8)

    return apply_window


def _is_ybr(levels: np.ndarray, *, default: bool) -> bool:
    """Tell YCbCr from RGB by the gray pixels, which are (Y, 128, 128) in one and (V, V, V) in the other.

    An ultrasound frame is mostly gray or black, while converters leave PhotometricInterpretation and the JPEG markers
    in any combination. `default` applies if the pixels are not conclusive.
    """
    pixels = levels[::_COLOR_PROBE_STRIDE, ::_COLOR_PROBE_STRIDE].reshape(-1, 3).astype(np.int16)
    is_gray_in_ybr = np.abs(pixels[:, 1:] - _NEUTRAL_CHROMA).max(axis=1) <= _NEUTRAL_TOLERANCE_LEVELS
    is_gray_in_rgb = np.ptp(pixels, axis=1) <= _NEUTRAL_TOLERANCE_LEVELS
    ybr_fraction = np.mean(is_gray_in_ybr & ~is_gray_in_rgb)
    rgb_fraction = np.mean(is_gray_in_rgb & ~is_gray_in_ybr)
    smaller_fraction, larger_fraction = sorted([ybr_fraction, rgb_fraction])
    if larger_fraction < max(_MIN_NEUTRAL_FRACTION, _MIN_NEUTRAL_RATIO * smaller_fraction):
        return default
    return bool(ybr_fraction > rgb_fraction)


def _build_palette(dataset: Dataset) -> np.ndarray:
    """Return the uint8 RGB color of each stored value, shape (2**BitsStored, 3)."""
    # pydicom reads the lookup tables as little endian whatever the file's byte order, so they are converted first.
    _, is_little_endian = dataset.original_encoding
    palette_dataset = Dataset()
    palette_dataset.file_meta = FileMetaDataset()
    palette_dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for element in dataset[_PALETTE_TAGS]:
        value = element.value
        if isinstance(value, bytes) and not is_little_endian:
            value = np.frombuffer(value, ">u2").astype("<u2").tobytes()
        palette_dataset.add_new(element.tag, element.VR, value)

    stored_values = np.arange(2 ** min(dataset.BitsStored, 16), dtype=np.uint16)
    colors = apply_color_lut(stored_values, palette_dataset)[:, :3]
    return SampleScale(16 if colors.max() > MAX_GRAY_LEVEL else 8).convert_to_uint8(colors)
