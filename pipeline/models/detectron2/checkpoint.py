"""Read detectron2 configs and checkpoints as plain data, without executing any code from either file."""

import ast
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from pipeline.core.errors import ConfigError
from pipeline.storage.yaml_loader import BoundedLoader

_MAX_CONFIG_BYTES = 2**20
_MAX_SETTING_COUNT = 10_000
_MAX_CONFIG_FILE_COUNT = 32
# No setting nests deeper than a list of lists, whereas YAML aliases can nest without bound.
_MAX_LIST_DEPTH = 2

# The functions that NumPy's pickles call, which are `_reconstruct` for an array and `scalar` for a number.
_NUMPY_CONSTRUCTORS: dict[str, Any] = {
    "_reconstruct": np.empty(0).__reduce__()[0],
    "scalar": np.float64(0).__reduce__()[0],
}
_NUMPY_1_MODULE = "numpy.core.multiarray"
_NUMPY_2_MODULE = "numpy._core.multiarray"
_NUMPY_DTYPE_CLASSES = [type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64")]
_ALLOWED_PICKLE_GLOBALS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.numeric", "_frombuffer"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
}
_TEACHER_PREFIX = "modelTeacher."


class _ConfigLoader(BoundedLoader):
    """Also accepts the tuple tag that older detectron2 versions write."""


_ConfigLoader.add_constructor("tag:yaml.org,2002:python/tuple", _ConfigLoader.construct_sequence)


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only built-in containers and NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if module in (_NUMPY_1_MODULE, _NUMPY_2_MODULE) and name in _NUMPY_CONSTRUCTORS:
            return _NUMPY_CONSTRUCTORS[name]
        if (module, name) in _ALLOWED_PICKLE_GLOBALS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")


def read_config(path: Path) -> dict[str, Any]:
    """Read a YAML config, merged over its `_BASE_` files, as a dict with dotted keys.

    Raises:
        ConfigError: If a file is unreadable, too large or not plain YAML, or the `_BASE_` references form a cycle.
    """
    return _merge_with_bases(path, visited_paths=[])


def _merge_with_bases(path: Path, visited_paths: list[Path]) -> dict[str, Any]:
    if path.suffix == ".py":
        raise ConfigError(f"{path} is a Python config, which would have to be executed; give a YAML config")
    # A limit on the depth alone would let lists of bases multiply.
    visited_paths.append(path)
    if len(visited_paths) > _MAX_CONFIG_FILE_COUNT:
        raise ConfigError(f"{path}: _BASE_ references form a cycle, or lead to over {_MAX_CONFIG_FILE_COUNT} files")
    tree = _load_config_tree(path)
    base_names = tree.pop("_BASE_", [])
    if not isinstance(base_names, list):
        base_names = [base_names]
    settings: dict[str, Any] = {}
    for base_name in base_names:
        settings |= _merge_with_bases(path.parent / str(base_name), visited_paths)
    return settings | flatten_config(tree)


def flatten_config(tree: dict[str, Any]) -> dict[str, Any]:
    """Convert nested dicts to one dict with dotted keys, in breadth-first order.

    Raises:
        ConfigError: If there are too many settings, as YAML aliases can cause.
    """
    settings = {}
    sections = [("", tree)]
    # The loop also visits the sections that it appends.
    for prefix, section in sections:
        for key, value in section.items():
            if isinstance(value, dict):
                sections.append((f"{prefix}{key}.", value))
            else:
                settings[f"{prefix}{key}"] = _parse_literal(value)
        if len(sections) + len(settings) > _MAX_SETTING_COUNT:
            raise ConfigError(f"the config has more than {_MAX_SETTING_COUNT:,} settings")
    return settings


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read the state dict from a `.pth` file or a model zoo `.pkl` file.

    Of a teacher-student checkpoint, only the teacher's weights are returned.

    Raises:
        ConfigError: If the file is unreadable or corrupt, or loading it would execute code.
    """
    try:
        checkpoint = _load_pickle_file(path) if path.suffix == ".pkl" else _load_torch_file(path)
        stored_weights = {key: torch.as_tensor(value) for key, value in checkpoint.get("model", checkpoint).items()}
    except OSError as error:
        raise ConfigError(f"cannot read the checkpoint {path}: {error.strerror}") from error
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise ConfigError(
            f"{path} is corrupt, is not a checkpoint, or contains objects that would execute code when loaded"
        ) from error

    weights = {_remove_ddp_prefix(key): tensor for key, tensor in stored_weights.items()}
    teacher_weights = {
        key.removeprefix(_TEACHER_PREFIX): tensor for key, tensor in weights.items() if key.startswith(_TEACHER_PREFIX)
    }
    return teacher_weights or weights


def _load_config_tree(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is over 1 MiB, too large for a config; the order is CONFIG, then CHECKPOINT")
        tree = yaml.load(path.read_bytes(), _ConfigLoader)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        single_line_cause = " ".join(str(error).split())
        raise ConfigError(f"{path} is not plain YAML: {single_line_cause}") from error
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} is not a detectron2 config")
    return tree


def _parse_literal(value: Any) -> Any:
    """Evaluate a string such as "(600,)" as a Python literal, as detectron2 does."""
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    return _convert_tuples_to_lists(value)


def _convert_tuples_to_lists(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list | tuple) and depth < _MAX_LIST_DEPTH:
        return [_convert_tuples_to_lists(item, depth + 1) for item in value]
    return value


def _load_pickle_file(path: Path) -> Any:
    with path.open("rb") as file:
        return _RestrictedUnpickler(file, encoding="latin1").load()


def _load_torch_file(path: Path) -> Any:
    # The trainer state that is saved beside the weights often contains NumPy numbers.
    numpy_2_globals = [np.ndarray, np.dtype, *_NUMPY_DTYPE_CLASSES, *_NUMPY_CONSTRUCTORS.values()]
    numpy_1_globals = [(function, f"{_NUMPY_1_MODULE}.{name}") for name, function in _NUMPY_CONSTRUCTORS.items()]
    with torch.serialization.safe_globals([*numpy_2_globals, *numpy_1_globals]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _remove_ddp_prefix(key: str) -> str:
    """Remove the `module.` that `DistributedDataParallel` adds to the whole model or to the teacher."""
    return key.removeprefix("module.").replace("Teacher.module.", "Teacher.")
