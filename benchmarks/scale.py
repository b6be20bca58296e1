"""Entry point of `python -m benchmarks.scale`."""

from benchmarks.performance.scaling import main

if __name__ == "__main__":
    main()
