"""These tests fail if a PyTorch release changes a private API that the product calls."""

import pytest
import torch
from torch.nn import functional

from pipeline.models.torch_internals import OneDnnInt8Kernel, has_cpu_bfloat16, has_cpu_int8


def test_cpu_feature_flags_agree_with_public_capability():
    assert isinstance(has_cpu_bfloat16(), bool)
    assert isinstance(has_cpu_int8(), bool)
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert has_cpu_int8() == torch.backends.mkldnn.is_available()


@pytest.mark.skipif(not has_cpu_int8(), reason="needs AVX2 and oneDNN")
def test_int8_kernel_equals_float_convolution_of_dequantized_values():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(8, 4, 3, stride=2, padding=1)
    weight = torch.randint(-63, 64, conv.weight.shape, dtype=torch.int8)
    weight_scales = torch.rand(4) / 63
    inputs = torch.randint(256, (1, 8, 9, 11), dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    bias = conv.bias.detach()

    actual = OneDnnInt8Kernel.from_weight(weight, weight_scales, conv).convolve(inputs, 0.01, 100, bias)

    float_inputs = (inputs.float() - 100) * 0.01
    expected = functional.conv2d(float_inputs, weight * weight_scales.view(-1, 1, 1, 1), bias, stride=2, padding=1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
