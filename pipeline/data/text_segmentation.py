"""Find burned-in text with a small fully convolutional network, which runs in NumPy.

Thresholds on contrast or stroke width cannot separate gray or compressed text from speckle and bone.
`pipeline.training.text_segmenter` trains the weights.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from safetensors.numpy import load_file
from scipy import ndimage

from pipeline.core.geometry import FloatArray, GrayImage


class ConvLayer(NamedTuple):
    """A convolution with a padding of 1, followed by ReLU."""

    channel_count: int
    kernel_size: int
    stride: int


WEIGHTS_PATH = Path(__file__).with_name("text_segmenter.safetensors")
CONV_LAYERS = (
    ConvLayer(16, 4, 2),
    ConvLayer(32, 4, 2),
    ConvLayer(32, 3, 1),
    ConvLayer(48, 4, 2),
    ConvLayer(48, 3, 1),
    ConvLayer(48, 3, 1),
)
INPUT_CHANNEL_COUNT = 2
CELL_SIZE_PX = 4
"""The network predicts one logit for each square of this size."""
UPSCALE_FACTOR = 2
"""The head predicts this many cells, along each axis, for each position of the last feature map."""

_FEATURE_STRIDE_PX = CELL_SIZE_PX * UPSCALE_FACTOR
_MEAN_GRAY_LEVEL = 80
_GRAY_LEVEL_STD = 64
_DETAIL_SOFTENING_LEVELS = 8
# The network is trained on fonts of 8 to 40 px. Larger text is found in a downsampled copy.
_DOWNSAMPLING_FACTORS = (1, 3, 9)
_MIN_DOWNSAMPLED_SIDE_PX = 96
# Hysteresis: a connected area above the low logit is text if enough of its cells are above the high one.
_LOW_LOGIT = -1.5
# Downsampled anatomy resembles text more, and one false cell hides more of it.
_DOWNSAMPLED_LOW_LOGIT = -0.3
_HIGH_LOGIT = 1.0
_MIN_HIGH_CELL_COUNT = 3


def compute_text_mask(image: GrayImage) -> np.ndarray:
    """Return a boolean mask, of the shape of `image`, that covers each line of text."""
    height, width = image.shape
    text_mask = np.zeros((height, width), bool)
    for factor in _DOWNSAMPLING_FACTORS:
        if factor > 1 and min(height, width) < factor * _MIN_DOWNSAMPLED_SIDE_PX:
            break
        downsampled = np.asarray(Image.fromarray(image).reduce(factor))
        logits = predict_logits(downsampled, load_weights())
        cell_mask = _threshold_logits(logits, _LOW_LOGIT if factor == 1 else _DOWNSAMPLED_LOW_LOGIT)
        cell_size_px = CELL_SIZE_PX * factor
        text_mask |= cell_mask.repeat(cell_size_px, axis=0).repeat(cell_size_px, axis=1)[:height, :width]
    return text_mask


def compute_input_features(image: GrayImage) -> FloatArray:
    """Return the network's input, shape (height, width, 2): gray levels, and fine detail with compressed contrast."""
    levels = image.astype(np.float32)
    detail = levels - ndimage.uniform_filter(levels, 3)
    compressed_detail = 2 * detail / (np.abs(detail) + _DETAIL_SOFTENING_LEVELS)
    return np.dstack([(levels - _MEAN_GRAY_LEVEL) / _GRAY_LEVEL_STD, compressed_detail])


@functools.cache
def load_weights(path: Path = WEIGHTS_PATH) -> dict[str, np.ndarray]:
    """Read the float16 tensors at `path` as float32."""
    return {name: values.astype(np.float32) for name, values in load_file(path).items()}


def predict_logits(image: GrayImage, weights: dict[str, np.ndarray]) -> FloatArray:
    """Return one logit per cell of `image`, which is first padded to a multiple of the network's stride."""
    padding = [(0, -side % _FEATURE_STRIDE_PX) for side in image.shape]
    features = compute_input_features(np.pad(image, padding, "edge"))
    for index, layer in enumerate(CONV_LAYERS):
        padded = np.pad(features, ((1, 1), (1, 1), (0, 0)))
        kernel_shape = (layer.kernel_size, layer.kernel_size, features.shape[2])
        patches = sliding_window_view(padded, kernel_shape)[:: layer.stride, :: layer.stride, 0]
        features = np.tensordot(patches, weights[f"{index}.weight"], axes=3)
        features += weights[f"{index}.bias"]
        np.maximum(features, 0, out=features)
    logits = features @ weights["head.weight"] + weights["head.bias"]
    row_count, column_count, _ = logits.shape
    blocks = logits.reshape(row_count, column_count, UPSCALE_FACTOR, UPSCALE_FACTOR)
    return blocks.swapaxes(1, 2).reshape(row_count * UPSCALE_FACTOR, column_count * UPSCALE_FACTOR)


def _threshold_logits(logits: FloatArray, low_logit: float) -> np.ndarray:
    component_ids, component_count = ndimage.label(logits > low_logit)
    high_cell_counts = np.bincount(component_ids[logits > _HIGH_LOGIT], minlength=component_count + 1)
    return (high_cell_counts >= _MIN_HIGH_CELL_COUNT)[component_ids]
