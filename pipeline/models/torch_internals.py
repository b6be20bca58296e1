"""The only module that calls private PyTorch APIs, which may change in any release.

They have no public equivalent in every supported PyTorch version. `tests/pipeline/models/test_torch_internals.py`
checks each of them.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


def has_cpu_int8() -> bool:
    """Return whether oneDNN can run int8 convolutions with AVX2 instructions."""
    return torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()


@dataclass(frozen=True)
class OneDnnInt8Kernel:
    """oneDNN's quantized 2-D convolution, with prepacked int8 weights."""

    packed_weight: Tensor
    weight_scales: Tensor
    weight_zero_points: Tensor
    geometry: tuple[object, ...]
    """Stride, padding, dilation and groups."""

    @classmethod
    def from_weight(cls, weight: Tensor, weight_scales: Tensor, conv: nn.Conv2d) -> Self:
        """Pack symmetrically quantized weights.

        Args:
            weight: int8 tensor of shape (out_channels, in_channels, height, width).
            weight_scales: float32 tensor of shape (out_channels,).
            conv: The layer whose stride, padding, dilation and groups apply.
        """
        geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        # The input's scale and zero point are placeholders here; `convolve` passes the actual values.
        packed_weight = torch.ops.onednn.qconv_prepack(weight, weight_scales, 1.0, 0, *geometry)
        zero_points = torch.zeros(len(weight_scales), dtype=torch.long)
        return cls(packed_weight, weight_scales, zero_points, geometry)

    def convolve(self, inputs: Tensor, scale: float, zero_point: int, bias: Tensor | None) -> Tensor:
        """Convolve uint8 `inputs` that represent `(inputs - zero_point) * scale`, and return float32."""
        weights = (self.packed_weight, self.weight_scales, self.weight_zero_points)
        float_output = (1.0, 0, torch.float32)  # scale, zero point, dtype
        no_post_op = ("none", (), "")  # name, scalars, algorithm
        return torch.ops.onednn.qconv2d_pointwise(
            inputs, scale, zero_point, *weights, bias, *self.geometry, *float_output, *no_post_op
        )
