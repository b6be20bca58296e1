"""Datasets, simulated scanners and measurement tools shared by the benchmarks."""
