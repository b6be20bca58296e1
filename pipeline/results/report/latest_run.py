"""Finding the latest run, from the times at which results were stored."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa

# A run stores results every few seconds. One that is resumed within this time counts as the same run.
_MAX_GAP = np.timedelta64(30, "m")


@dataclass(frozen=True)
class RunInterval:
    """The first and last `screened_at` of a run."""

    start: datetime
    end: datetime


def find_latest_run(screening_times: pa.ChunkedArray) -> RunInterval | None:
    """Return the interval from the last gap longer than `_MAX_GAP` to the newest time, or None without times."""
    if not len(screening_times):
        return None
    times = screening_times.unique().sort()
    gap_indices = np.flatnonzero(np.diff(times.to_numpy()) > _MAX_GAP)
    start_index = int(gap_indices[-1]) + 1 if len(gap_indices) else 0
    return RunInterval(times[start_index].as_py(), times[-1].as_py())
