"""Load ImageNet backbone weights from disk or from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from pipeline.core.errors import ConfigError

_WEIGHTS_FILENAME = "model.safetensors"


def load_pretrained_weights(source: str) -> dict[str, Tensor]:
    """Load the state dict of a pretrained backbone.

    Args:
        source: A safetensors file, a directory that contains `model.safetensors`, or a Hub repository id.

    Raises:
        ConfigError: The weights cannot be found, downloaded or parsed.
    """
    path = Path(source)
    if not path.exists():
        path = _download_weights(source)
    elif path.is_dir():
        path /= _WEIGHTS_FILENAME
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError):
        raise ConfigError(f"cannot read the pretrained backbone: {path} is missing or not a safetensors file") from None


def _download_weights(repository_id: str) -> Path:
    is_path = repository_id.startswith((".", "/")) or repository_id.endswith(".safetensors")
    if is_path or repository_id.count("/") != 1:
        raise ConfigError(
            f"the pretrained backbone {repository_id} is not a file, a directory or a Hugging Face repository id"
        )
    cached_path = huggingface_hub.try_to_load_from_cache(repository_id, _WEIGHTS_FILENAME)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(huggingface_hub.hf_hub_download(repository_id, _WEIGHTS_FILENAME))
    except Exception as error:  # The Hub client's exceptions have no common base class.
        raise ConfigError(
            f"cannot download the backbone {repository_id} from huggingface.co ({type(error).__name__});"
            f" to work offline, set --backbone to a directory that contains its {_WEIGHTS_FILENAME}"
        ) from None
