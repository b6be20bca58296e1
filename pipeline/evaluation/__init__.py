"""Accuracy metrics for boxes and plane verdicts, with bootstrap confidence intervals."""
