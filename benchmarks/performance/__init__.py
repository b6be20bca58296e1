"""Run time and memory use."""
