"""`python -m benchmarks.accuracy` runs the detection benchmark."""

from benchmarks.accuracy.detection import main

if __name__ == "__main__":
    main()
