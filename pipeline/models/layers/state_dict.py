"""Load state dicts that were saved from a different network."""

from torch import Tensor, nn

from pipeline.core.errors import ConfigError


def load_required_weights(
    module: nn.Module,
    weights: dict[str, Tensor],
    error_prefix: str = "the pretrained weights do not match the backbone",
) -> None:
    """Load every weight of `module` from `weights`, ignoring extra keys such as a classifier's.

    Raises:
        ConfigError: If a weight is missing or has the wrong shape. The message starts with `error_prefix`.
    """
    state = module.state_dict()
    for key, tensor in state.items():
        if key.endswith("num_batches_tracked"):
            continue
        if key not in weights:
            raise ConfigError(f"{error_prefix}: {key} is missing")
        if weights[key].shape != tensor.shape:
            raise ConfigError(
                f"{error_prefix}: {key} has shape {tuple(weights[key].shape)}, expected {tuple(tensor.shape)}"
            )
        state[key] = weights[key]
    module.load_state_dict(state)


def merge_rgb_filters(weights: dict[str, Tensor], stem_key: str) -> dict[str, Tensor]:
    """Convert the first convolution to one input channel. On a grayscale image, its three filters act as their sum."""
    if stem_key not in weights:
        return weights
    return weights | {stem_key: weights[stem_key].float().sum(dim=1, keepdim=True)}
