"""Entry point of `python -m benchmarks.gpu`."""

from benchmarks.performance.gpu import main

if __name__ == "__main__":
    main()
