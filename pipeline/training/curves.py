"""Plot a training run's history."""

import io
import json
import math

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import uniform_filter1d

from pipeline.training.progress import STEP_KEY

CURVES_FILENAME = "curves.png"

_COLUMN_COUNT = 3
_PANEL_WH_INCHES = (4, 2.8)
# A series with more points is noisy at that resolution, and gets a moving average.
_MAX_UNSMOOTHED_POINTS = 50
_SMOOTHING_FRACTION = 0.05


def draw_training_curves(history: bytes) -> bytes:
    """Return a PNG with one panel for each loss and metric of `history`, the content of a `history.jsonl`."""
    series: dict[str, list[tuple[float, float]]] = {}
    for line in history.splitlines():
        metrics = json.loads(line)
        step = metrics.pop(STEP_KEY)
        for name, value in metrics.items():
            series.setdefault(name, []).append((step, value))

    column_count = min(len(series), _COLUMN_COUNT)
    row_count = math.ceil(len(series) / column_count)
    figure = Figure(np.multiply(_PANEL_WH_INCHES, (column_count, row_count)).tolist(), layout="constrained")
    for panel_number, (name, points) in enumerate(series.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number, title=name, xlabel=STEP_KEY)
        steps, values = np.array(points, float).T
        if len(points) <= _MAX_UNSMOOTHED_POINTS:
            axes.plot(steps, values, marker="o")
            continue
        axes.plot(steps, values, color="C0", alpha=0.25, linewidth=0.7)
        axes.plot(steps, uniform_filter1d(values, math.ceil(_SMOOTHING_FRACTION * len(points))), color="C0")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
