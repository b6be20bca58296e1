"""The `sonofleet` console script."""

import sys
from collections.abc import Sequence

from jobs.common.entry_point import dispatch_command


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command named in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    return dispatch_command(sys.argv[1:] if argv is None else argv)
