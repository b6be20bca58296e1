"""Entry point of `python -m benchmarks.omissions`."""

from benchmarks.accuracy.occlusion import main

if __name__ == "__main__":
    main()
