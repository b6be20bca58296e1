"""Entry point of `python -m benchmarks.planes`."""

from benchmarks.accuracy.verdicts import main

if __name__ == "__main__":
    main()
