import pytest
import torch
from torch import nn

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_sample
from pipeline.models.layers.quantization import Int8Conv2d, quantize_to_int8
from pipeline.models.loading import load_detector


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 5), (-2, -1), (0, 1e4), (0, 0)])
@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (3, 1), (3, 2)])
@torch.no_grad()
def test_int8_convolution_approximates_float_for_any_input_range(low, high, kernel_size, stride):
    torch.manual_seed(0)
    conv = nn.Conv2d(32, 16, kernel_size, stride, padding=kernel_size // 2)
    inputs = low + (high - low) * torch.rand(2, 32, 9, 11)
    expected = conv(inputs)
    actual = quantize_to_int8(conv)(inputs)
    assert (actual - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(actual, expected) == (low == high)


@torch.no_grad()
def test_maximum_weights_and_inputs_do_not_overflow():
    conv = nn.Conv2d(64, 1, 3, bias=False)
    conv.weight.fill_(1)
    assert quantize_to_int8(conv)(torch.ones(1, 64, 3, 3)).item() == pytest.approx(64 * 9)


def test_features_are_independent_of_thread_count(phantom):
    detector = load_detector(phantom, torch.device("cpu"))
    detector.optimize_for_inference(torch.int8)
    image, _ = generate_sample(SOURCE_SCANNER, 7, 0)
    view = torch.tensor(image[::2, ::2]).float()
    feature_maps = []
    for thread_count in (2, 1):
        torch.set_num_threads(thread_count)
        feature_maps.append(detector.encode([view]).feature_maps["8"])
    assert torch.equal(*feature_maps)


@torch.no_grad()
def test_output_is_independent_of_other_samples_in_batch():
    conv = quantize_to_int8(nn.Conv2d(8, 4, 3))
    sample = torch.rand(1, 8, 5, 5)
    assert torch.equal(conv(torch.cat([sample, 100 * sample]))[:1], conv(sample))


def test_only_dense_convolutions_after_input_layer_are_replaced():
    layers = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 3))
    quantize_to_int8(layers)
    assert [type(layer) for layer in layers] == [nn.Conv2d, nn.Conv2d, Int8Conv2d]


def test_convolutions_referenced_from_plain_lists_are_replaced():
    module = nn.Module()
    module.conv = nn.Conv2d(8, 8, 3)
    module.lateral_convs = [module.conv]
    quantize_to_int8(module)
    assert isinstance(module.conv, Int8Conv2d)
    assert module.lateral_convs == [module.conv]


def test_module_without_convolutions_is_returned_unchanged():
    linear = nn.Linear(8, 8)
    assert quantize_to_int8(linear) is linear
