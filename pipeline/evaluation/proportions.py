"""Confidence intervals of proportions."""

from scipy.stats import binomtest

from pipeline.evaluation.bootstrap import Estimate


def estimate_proportion(success_count: int, trial_count: int) -> Estimate:
    """Return the proportion with its 95% Wilson interval. `trial_count` must not be 0."""
    low, high = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return Estimate(success_count / trial_count, float(low), float(high))
