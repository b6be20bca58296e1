"""Select the boxes to display or export from fused detections, which also hold low-confidence boxes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.detections import Detections
from pipeline.core.geometry import Window, compute_containment_mask


def select_detections(
    detections: Detections,
    max_per_class: Sequence[int],
    *,
    min_scores: ArrayLike | None = None,
    panes: Sequence[Window] | None = None,
) -> Detections:
    """Keep the highest-scoring boxes of each class.

    Args:
        detections: The boxes of one frame.
        max_per_class: The maximum number of boxes, indexed by label.
        min_scores: The inclusive score threshold, indexed by label.
        panes: If given, `max_per_class` applies to each pane, and boxes centered in no pane are dropped.

    Returns:
        The selected boxes, ordered by pane and then by descending score.
    """
    if min_scores is not None:
        detections = detections[detections.scores >= np.asarray(min_scores)[detections.labels]]
    if panes is None:
        return detections.keep_top_per_class(max_per_class)

    selected = []
    for pane in panes:
        pane_detections = detections[compute_containment_mask(detections.centers_xy, pane)]
        selected.append(pane_detections.keep_top_per_class(max_per_class))
    return Detections.concatenate(selected)
