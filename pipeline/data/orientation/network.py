"""A small binary convolutional classifier of feature maps, in NumPy, because reader actors do not load torch."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pipeline.data.orientation.features import FeatureMaps

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
KERNEL_SIZE = 3
STRIDES = (2, 2, 1, 2)
"""One per convolution. Each pads with one zero and is followed by a ReLU."""


@dataclass(frozen=True)
class OrientationNetwork:
    """Convolutions, global average pooling and a linear output.

    Attributes:
        parameters: The weight and the bias of each layer, in torch's order and shapes.
    """

    parameters: tuple[NDArray[np.float32], ...]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load what `save_weights` wrote."""
        with np.load(path) as arrays:
            return cls(tuple(array.astype(np.float32) for array in arrays.values()))

    def save_weights(self, path: Path) -> None:
        """Write the parameters in float16, as a `.npz` file."""
        np.savez(path, *(parameter.astype(np.float16) for parameter in self.parameters))

    def compute_logits(self, batch: FeatureMaps) -> NDArray[np.float32]:
        """Return the (N,) logits of N images' feature maps."""
        *conv_parameters, output_weight, output_bias = self.parameters
        activations = batch.transpose(0, 2, 3, 1)
        for weight, bias, stride in zip(conv_parameters[::2], conv_parameters[1::2], STRIDES, strict=True):
            image_count, height, width, channel_count = activations.shape
            padded = np.zeros((image_count, height + 2, width + 2, channel_count), np.float32)
            padded[:, 1:-1, 1:-1] = activations
            patches = sliding_window_view(padded, (KERNEL_SIZE, KERNEL_SIZE), axis=(1, 2))[:, ::stride, ::stride]
            outputs = patches.reshape(-1, weight[0].size) @ weight.reshape(len(weight), -1).T
            activations = np.maximum(outputs + bias, 0).reshape(*patches.shape[:3], -1)
        return np.asarray(activations.mean(axis=(1, 2)) @ output_weight[0] + output_bias)


@cache
def load_bundled_network(name: str) -> OrientationNetwork:
    """Load "upright", whose positive class has the probe at the top, or "unmirrored"."""
    return OrientationNetwork.from_file(WEIGHTS_DIRECTORY / f"{name}.npz")
