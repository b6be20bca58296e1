"""Entry point of `python -m benchmarks.speed`."""

from benchmarks.performance.throughput import main

if __name__ == "__main__":
    main()
