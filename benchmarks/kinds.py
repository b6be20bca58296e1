"""Entry point of `python -m benchmarks.kinds`."""

from benchmarks.performance.workloads import main

if __name__ == "__main__":
    main()
