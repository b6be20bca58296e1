"""Estimate from the pixels alone whether a pane is rotated or inverted, in about a millisecond and without torch."""
