"""Dynamic int8 quantization of convolutions, for CPUs without bfloat16 instructions.

Each layer quantizes its input with that input's own range. No calibration data is needed or stored, activations from
an unseen scanner are never clipped, and the result is deterministic.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.models.torch_internals import OneDnnInt8Kernel

# Without VNNI instructions, two uint8 * int8 products are summed in 16 bits, which larger weights would overflow.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 255
_MIN_WEIGHT_RANGE = 1e-12
_MIN_INPUT_RANGE = 1e-9
# Excludes only the first layer. The rounding error of a float layer between two int8 layers would depend on the
# thread count, and change the next layer's quantized input.
_MIN_INPUT_CHANNELS = 4


class Int8Conv2d(nn.Module):
    """An inference-only int8 version of `conv`, with float32 input and output.

    Weights have one scale per output channel. The input has one scale and zero point for the whole tensor.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self._kernel = OneDnnInt8Kernel.from_weight(*_quantize_weight(conv.weight), conv)
        self.bias = conv.bias
        # detectron2's `Conv2d` applies these two after the convolution.
        self.norm = getattr(conv, "norm", None)
        self.activation = getattr(conv, "activation", None)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._kernel.convolve(*_quantize_input(inputs), self.bias)
        if self.norm is not None:
            outputs = self.norm(outputs)
        if self.activation is not None:
            outputs = self.activation(outputs)
        return outputs


class PerSampleModule(nn.Module):
    """Runs `module` on one sample at a time, so that no sample affects the quantization scales of another.

    `module` must return a tensor or a dict of tensors.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Tensor, **options: Any) -> Tensor | dict[str, Tensor]:
        outputs = [self.module(sample, **options) for sample in batch.split(1)]
        if len(outputs) == 1:
            return outputs[0]
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs)
        return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}


def quantize_to_int8(module: nn.Module) -> nn.Module:
    """Replace the convolutions in `module` with `Int8Conv2d` layers.

    Args:
        module: A CPU module whose batch norm layers have been folded. Its submodules are replaced in place.

    Returns:
        The module to call instead of `module`, or `module` itself if it has no convolution.
    """
    if not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        return module
    return PerSampleModule(_replace_convolutions(module))


def _replace_convolutions(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.Conv2d):
        is_quantizable = module.groups == 1 and module.in_channels >= _MIN_INPUT_CHANNELS
        return Int8Conv2d(module) if is_quantizable else module

    replacements = {}
    for name, child in list(module.named_children()):
        replacements[id(child)] = _replace_convolutions(child)
        setattr(module, name, replacements[id(child)])
    # detectron2's FPN calls its convolutions through plain lists, which `setattr` does not update.
    for attribute in vars(module).values():
        if isinstance(attribute, list):
            attribute[:] = [replacements.get(id(item), item) for item in attribute]
    return module


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 weight and the float32 scale of each output channel."""
    filters = weight.detach().double().flatten(1)
    scales = filters.abs().amax(dim=1).clamp(min=_MIN_WEIGHT_RANGE) / _MAX_QUANTIZED_WEIGHT
    # Error diffusion: rounding the cumulative sum carries each rounding error to the next weight. Neighboring inputs
    # are correlated, so the errors mostly cancel.
    rounded_sums = (filters / scales[:, None]).cumsum(dim=1).round()
    quantized_filters = functional.pad(rounded_sums, (1, 0)).diff(dim=1)
    return quantized_filters.reshape(weight.shape).to(torch.int8), scales.float()


def _quantize_input(inputs: Tensor) -> tuple[Tensor, float, int]:
    """Return `inputs` as channels-last uint8, with its scale and zero point."""
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    min_value, max_value = map(float, inputs.permute(0, 2, 3, 1).aminmax())
    range_start = min(min_value, 0)
    range_end = max(max_value, 0)
    scale = max(range_end - range_start, _MIN_INPUT_RANGE) / _MAX_QUANTIZED_INPUT
    zero_point = round(-range_start / scale) if math.isfinite(scale) else 0

    # The integer cast truncates, so adding 0.5 rounds to the nearest integer.
    shifted = torch.add(torch.tensor(zero_point + 0.5), inputs, alpha=1 / scale)
    if zero_point:
        # Rounding the zero point can push the maximum just above the uint8 range.
        shifted.clamp_(0, _MAX_QUANTIZED_INPUT)
    # PyTorch vectorizes the cast from float32 to int16, but not the direct cast to uint8.
    return shifted.to(torch.int16).to(torch.uint8), scale, zero_point
