"""Check for detection frameworks that pip cannot install."""

from importlib.util import find_spec

from pipeline.core.errors import ConfigError, ErrorCode


def require_framework(name: str) -> None:
    """Raise `ConfigError`, with installation instructions, if the framework `name` is not installed."""
    if name == "detectron2" and find_spec(name) is None:
        raise ConfigError(
            "detectron2 is required but not installed, and it is not on PyPI. Run `micromamba create -n sonofleet"
            " -c conda-forge python=3.13 detectron2 pip`, then `micromamba run -n sonofleet pip install .` in"
            " sonofleet's source directory",
            code=ErrorCode.MISSING_DEPENDENCY,
        )
