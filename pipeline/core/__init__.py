"""Errors, geometry, result records and settings. No I/O and no torch."""
