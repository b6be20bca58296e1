"""Entry point of `python -m benchmarks.bundled_models`."""

from benchmarks.bundled_models.runner import main

if __name__ == "__main__":
    main()
