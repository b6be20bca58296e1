"""Percentile bootstrap confidence intervals."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

DEFAULT_RESAMPLE_COUNT = 1000
RESAMPLING_SEED = 0
# Resamples are vectorized in chunks, which bounds memory use on large datasets.
_RESAMPLES_PER_CHUNK = 50
_INTERVAL_PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Estimate:
    """A metric and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_resamples(cls, value: float, resampled_values: ArrayLike) -> Self:
        """Build an estimate from the metric on the observed data and on each resample."""
        low, high = np.percentile(np.asarray(resampled_values), _INTERVAL_PERCENTILES).tolist()
        return cls(float(value), low, high)

    def __format__(self, format_spec: str) -> str:
        return f"{self.value:{format_spec}} ({self.low:{format_spec}} to {self.high:{format_spec}})"

    def __str__(self) -> str:
        return f"{self:.1f}"


def get_chunk_sizes(resample_count: int) -> list[int]:
    """Split `resample_count` into the sizes of chunks to compute at once."""
    starts = range(0, resample_count, _RESAMPLES_PER_CHUNK)
    return [min(_RESAMPLES_PER_CHUNK, resample_count - start) for start in starts]
