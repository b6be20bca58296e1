from pipeline.inference.selection import select_detections
from tests.support.detections import make_detections

DETECTIONS = make_detections(
    (0, 0, 10, 10, 0.5, 0),
    (20, 0, 30, 10, 0.6, 0),
    (95, 0, 105, 10, 0.4, 0),
    (0, 0, 10, 10, 0.3, 1),
    (300, 0, 310, 10, 0.9, 1),
)


def test_limit_applies_to_the_frame_without_panes():
    assert select_detections(DETECTIONS, [2, 1]).scores.tolist() == [0.9, 0.6, 0.5]


def test_limit_applies_to_each_pane_by_box_center():
    panes = [(0, 0, 100, 100), (100, 0, 200, 100)]
    assert select_detections(DETECTIONS, [1, 1], panes=panes).scores.tolist() == [0.6, 0.3, 0.4]


def test_score_threshold_is_inclusive_and_per_class():
    assert select_detections(DETECTIONS, [9, 9], min_scores=[0.6, 0.3]).scores.tolist() == [0.9, 0.6, 0.3]
