"""`python -m benchmarks.cross_scanner`. The code is in `runner`, because spawned workers cannot import this module."""

from benchmarks.cross_scanner.runner import main

if __name__ == "__main__":
    main()
