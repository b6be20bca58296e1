"""Argument parsing and table cells."""

import argparse
import statistics
from collections.abc import Collection, Sequence

type Table = list[list[str]]
"""Rows for `print_table`. The first is the header."""


def create_parser(module_docstring: str | None) -> argparse.ArgumentParser:
    """Create a parser whose `--help` shows the benchmark's docstring verbatim."""
    return argparse.ArgumentParser(description=module_docstring, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_subset_argument(parser: argparse.ArgumentParser, flag: str, choices: Collection[str]) -> None:
    """Add a flag that selects one or more of `choices`, and defaults to all of them."""
    parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), help="default: all")


def format_median_and_range(values: Sequence[float], decimals: int = 1) -> str:
    """Format repeated measurements as "median (min to max)"."""
    return f"{statistics.median(values):.{decimals}f} ({min(values):.{decimals}f} to {max(values):.{decimals}f})"
