"""Test-time batch norm: normalize each view with a mix of its own statistics and the training statistics.

A different scanner shifts and scales each feature channel, which degrades the later layers. Adaptation corrects that
permanently, but needs many images. A single view has enough pixels to correct most of it without changing any weight.
"""

import math

from torch import Tensor, nn

# The remaining weight stays on the training statistics, so that a constant channel is not amplified without bound.
_VIEW_STATISTICS_WEIGHT = 0.9
_MIN_SAMPLED_PIXELS = 600
_MIN_VARIANCE = 1e-30


class AdaptiveBatchNorm2d(nn.BatchNorm2d):
    """`nn.BatchNorm2d` with optional test-time normalization. It has the same state dict."""

    def forward(self, features: Tensor, test_time_norm: bool = False) -> Tensor:
        features = super().forward(features)
        if not test_time_norm:
            return features
        return _match_statistics(features, *self.compute_output_statistics())

    def compute_output_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the per-channel mean and variance of this layer's output on the training data, in float64."""
        if self.running_var is None:
            raise ValueError("test-time normalization requires track_running_stats=True")
        variance = self.weight.double().square() * self.running_var / (self.running_var + self.eps)
        return self.bias.double(), variance


class ViewStatisticsCorrection(nn.Module):
    """Replaces an `AdaptiveBatchNorm2d` whose training statistics were folded into the preceding convolution."""

    def __init__(self, norm: AdaptiveBatchNorm2d) -> None:
        super().__init__()
        # Plain attributes rather than buffers, so that they stay in float64 when the network is cast.
        self._source_mean, self._source_variance = norm.compute_output_statistics()

    def forward(self, features: Tensor, test_time_norm: bool = False) -> Tensor:
        if not test_time_norm:
            return features
        return _match_statistics(features, self._source_mean, self._source_variance)


def apply_norm(norm: nn.Module, features: Tensor, test_time_norm: bool) -> Tensor:
    """Call a norm layer, passing `test_time_norm` if the layer supports it."""
    if isinstance(norm, AdaptiveBatchNorm2d | ViewStatisticsCorrection):
        return norm(features, test_time_norm)
    return norm(features)


def _match_statistics(features: Tensor, source_mean: Tensor, source_variance: Tensor) -> Tensor:
    """Scale and shift each view and channel of (B, C, H, W) `features` toward the (C,) source statistics."""
    stride = max(1, math.isqrt(features[0, 0].numel() // _MIN_SAMPLED_PIXELS))
    # In float64, the summation order, which depends on the thread count, does not affect the float32 result.
    samples = features[:, :, ::stride, ::stride].permute(0, 2, 3, 1).flatten(1, 2).double()
    view_mean = samples.mean(dim=1)
    view_variance = (samples - view_mean[:, None]).square().mean(dim=1)

    mixed_mean = source_mean.lerp(view_mean, _VIEW_STATISTICS_WEIGHT)
    mixed_variance = source_variance.lerp(view_variance, _VIEW_STATISTICS_WEIGHT)
    scale = (source_variance / mixed_variance.clamp(min=_MIN_VARIANCE)).sqrt()
    shift = source_mean - scale * mixed_mean
    scaled_features = features * scale.to(features)[..., None, None]
    return scaled_features.add_(shift.to(features)[..., None, None])
