"""Entry point of `python -m benchmarks.runtimes`."""

from benchmarks.performance.runtimes import main

if __name__ == "__main__":
    main()
