"""Layers and tensor operations that both detector implementations use."""
