"""Builders for `Detections`, and comparison of network weights."""

from hypothesis import strategies as st

from pipeline.core.detections import Detections


def make_detections(*rows):
    """Build from rows of x0, y0, x1, y1, then an optional score (default 1) and label (default 0)."""
    xyxy = [row[:4] for row in rows]
    scores = [row[4] if len(row) > 4 else 1 for row in rows]
    labels = [row[5] if len(row) > 5 else 0 for row in rows]
    return Detections.from_arrays(xyxy, scores, labels)


def to_rows(detections):
    """The inverse of `make_detections`."""
    columns = zip(detections.xyxy, detections.scores, detections.labels, strict=True)
    return [(*xyxy, score, label) for xyxy, score, label in columns]


def make_detections_strategy(max_size=6):
    """Return a Hypothesis strategy for up to `max_size` valid boxes of three classes."""
    origin = st.floats(0, 200)
    side = st.floats(8, 120)

    def build_row(x, y, width, height, score, label):
        return x, y, x + width, y + height, score, label

    row = st.builds(build_row, origin, origin, side, side, st.floats(0.01, 1), st.integers(0, 2))
    return st.lists(row, max_size=max_size).map(lambda rows: make_detections(*rows))


def has_same_weights(first_network, second_network):
    """Whether all floating-point parameters and buffers are equal."""
    pairs = zip(first_network.state_dict().values(), second_network.state_dict().values(), strict=True)
    return all(first.equal(second) for first, second in pairs if first.is_floating_point())
