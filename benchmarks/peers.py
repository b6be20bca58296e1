"""Entry point of `python -m benchmarks.peers`."""

from benchmarks.performance.baselines import main

if __name__ == "__main__":
    main()
