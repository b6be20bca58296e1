"""Benchmarks behind every measured figure in the manual. See docs/benchmarks.md and docs/cross-scanner.md.

The modules at this level are only `python -m` entry points. The code is in the subpackages.
"""
