"""Argument types and flags that several commands share."""

import argparse
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from jobs.common.terminal import is_ray_job
from pipeline.core.errors import SonofleetError
from pipeline.storage.paths import Location, parse_location


def parse_local_path(text: str) -> Path:
    """Argument type for a local path. Expands `~` and rejects URLs."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    if "://" in text:
        raise argparse.ArgumentTypeError("only local paths are supported here")
    return Path(text).expanduser()


def parse_location_argument(text: str) -> Location:
    """Argument type for a local path or an `s3://` URL."""
    if "://" not in text:
        return parse_local_path(text)
    try:
        return parse_location(text)
    except SonofleetError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_int_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argument type for a non-negative integer in the closed range [`minimum`, `maximum`]."""

    def parse_int(text: str) -> int:
        is_decimal = text.isascii() and text.isdigit()
        if not (is_decimal and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(f"expected an integer from {minimum} to {maximum:,}, got {text}")
        return int(text)

    return parse_int


def parse_positive_float(text: str) -> float:
    """Argument type for a finite number above 0."""
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--model`."""
    parser.add_argument(
        "--model", metavar="M", help="a model directory, a model store, or a name from `sonofleet models list`"
    )


def add_credit_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--credit`."""
    parser.add_argument("--credit", default="", metavar="TEXT", help="credit for the training data, for the model card")


def add_moved_input_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--input`, for commands that read the source frames of stored results."""
    parser.add_argument(
        "--input", type=parse_location_argument, help="location of the input files, if they have moved since screening"
    )


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--address` and `--site`."""
    # A Ray job must use the cluster that it was submitted to. Outside a job, RAY_ADDRESS is ignored, so that a stale
    # value cannot send images to another cluster.
    default_address = os.environ.get("RAY_ADDRESS") if is_ray_job() else None
    parser.add_argument(
        "--address",
        default=default_address,
        metavar="HOST:PORT",
        help="Ray cluster to use, or auto for the one on this machine (default: an embedded Ray instance)",
    )
    parser.add_argument(
        "--site", metavar="NAME", help="run only at this site of the fleet, or on the nodes labelled site=NAME"
    )


def add_fleet_arguments(parser: argparse.ArgumentParser, fleet_help: str) -> None:
    """Add `--fleet`, described by `fleet_help`, and `--json`."""
    parser.add_argument("--fleet", type=parse_local_path, metavar="FILE", help=fleet_help)
    parser.add_argument("--json", action="store_true", help="with --fleet, print the summary as one line of JSON")


def validate_fleet_options(
    options: argparse.Namespace, required: Mapping[str, str], optional: Mapping[str, str]
) -> None:
    """Check the options that a fleet file replaces.

    Args:
        options: Parsed arguments.
        required: Options that are required without `--fleet`, as attribute name to command-line spelling.
        optional: Options that are allowed only without `--fleet`, in the same form.

    Raises:
        argparse.ArgumentTypeError: An option conflicts with `--fleet`, or a required option is missing.
    """
    if options.fleet:
        replaced = {**required, **optional}
        conflicting = [flag for attribute, flag in replaced.items() if getattr(options, attribute) is not None]
        if conflicting:
            raise argparse.ArgumentTypeError(f"with --fleet, the fleet file sets {', '.join(conflicting)}")
        return

    missing = [flag for attribute, flag in required.items() if getattr(options, attribute) is None]
    if missing:
        raise argparse.ArgumentTypeError(f"the following arguments are required: {', '.join(missing)}")
    if options.json:
        raise argparse.ArgumentTypeError("--json requires --fleet")
