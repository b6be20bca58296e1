"""Reproduce the bundled models from the public data."""
