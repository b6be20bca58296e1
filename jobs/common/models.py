"""The `--plane` flag of the commands that take a model or its results."""

import argparse
from collections.abc import Callable


def add_plane_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    """Add `--plane`, which takes a standard plane."""
    parser.add_argument("--plane", type=parse_plane_argument, metavar="PLANE", help=help_text)


def add_model_group_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    """Add `--plane` to a command that reads results. It also takes the id of a model that names no plane."""
    parser.add_argument("--plane", metavar="NAME", help=help_text)


def parse_plane_argument(text: str) -> str:
    """Argument type for a standard plane."""
    from pipeline.core.planes import parse_standard_plane

    return _parse_argument(text, parse_standard_plane)


def parse_slot_argument(text: str) -> str:
    """Argument type for a slot of a model store."""
    from pipeline.models.store_events import parse_slot

    return _parse_argument(text, parse_slot)


def _parse_argument(text: str, parse: Callable[[str], str]) -> str:
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, got {text}") from None
