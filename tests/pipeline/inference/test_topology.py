import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.detections import Detections
from pipeline.inference.fusion.methods import fuse_views
from pipeline.inference.fusion.topology import rescore_by_topology
from pipeline.inference.layout_prior import fit_layout_prior
from pipeline.inference.views import View, ViewDetections
from tests.support.detections import make_detections

LA, RA, LV, RV, DAO = range(5)
CENTERS_XY = np.array([[80, 130], [130, 130], [80, 60], [125, 70], [55, 165]])
MAX_PER_CLASS = (1,) * 5


def make_candidates(*rows):
    """Build from rows of the class, the structure on which the box lies, and the score."""
    return make_detections(
        *[
            (*(CENTERS_XY[structure] - 15), *(CENTERS_XY[structure] + 15), score, label)
            for label, structure, score in rows
        ]
    )


@pytest.fixture(scope="module")
def prior():
    rng = np.random.default_rng(0)
    truth = make_candidates(*[(label, label, 1) for label in range(5)])
    samples = [truth.with_boxes(truth.xyxy + np.tile(rng.normal(0, 3, (5, 2)), 2)) for _ in range(40)]
    return fit_layout_prior(samples, MAX_PER_CLASS)


def get_top_centers(detections):
    top = detections.keep_top_per_class(MAX_PER_CLASS)
    return top.centers_xy[top.labels.argsort()]


@pytest.mark.parametrize(
    "rows",
    [
        [(LA, LA, 0.9), (RA, RA, 0.9), (RV, RV, 0.8), (LV, RV, 0.6), (LV, LV, 0.3)],
        [(LV, LV, 0.9), (RV, RV, 0.9), (LA, RA, 0.6), (RA, LA, 0.6), (LA, LA, 0.4), (RA, RA, 0.4)],
    ],
    ids=["two labels on one ventricle", "swapped atria"],
)
@pytest.mark.parametrize("scale", [1, 2.5])
def test_candidates_that_fit_the_anatomy_are_chosen(rows, scale, prior):
    detections = make_candidates((DAO, DAO, 0.8), *rows)
    detections = detections.with_boxes(detections.xyxy * scale)
    rescored = rescore_by_topology(detections, prior, MAX_PER_CLASS)
    np.testing.assert_allclose(get_top_centers(rescored), CENTERS_XY * scale)


def test_structure_in_an_unusual_position_is_kept_if_it_has_no_alternative(prior):
    chambers = make_candidates(*[(label, label, 0.9) for label in range(4)], (LV, RV, 0.2))
    detections = Detections.concatenate([chambers, make_detections((140, 150, 170, 180, 0.95, DAO))])
    rescored = rescore_by_topology(detections, prior, MAX_PER_CLASS)
    assert rescored.scores[rescored.labels == DAO].tolist() == [0.95]


def test_confident_structure_in_an_unusual_position_outranks_a_low_score_in_the_usual_position(prior):
    usual = make_candidates(*[(label, label, 0.9) for label in range(4)], (DAO, DAO, 0.06))
    detections = Detections.concatenate([usual, make_detections((140, 150, 170, 180, 0.95, DAO))])
    assert get_top_centers(rescore_by_topology(detections, prior, MAX_PER_CLASS))[DAO].tolist() == [155, 165]


@given(rows=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.floats(0.01, 1)), max_size=25))
def test_no_box_is_added_or_moved_and_no_score_rises(prior, rows):
    detections = make_candidates(*rows)
    # A distinct offset identifies each box.
    detections = detections.with_boxes(detections.xyxy + np.arange(len(rows))[:, None] / 100)
    rescored = rescore_by_topology(detections, prior, MAX_PER_CLASS)
    before, after = (boxes[np.lexsort(boxes.xyxy.T)] for boxes in (detections, rescored))
    np.testing.assert_array_equal(after.xyxy, before.xyxy)
    np.testing.assert_array_equal(after.labels, before.labels)
    assert (after.scores <= before.scores).all()


@pytest.mark.parametrize(
    ("method", "rotation_probability", "expected_structure"), [("t3a", 0.5, LV), ("t3a", 0, RV), ("t3a-paper", 0.5, RV)]
)
def test_only_default_fusion_of_a_freely_rotated_model_uses_topology(
    method, rotation_probability, expected_structure, prior, phantom
):
    training = phantom.manifest.training.model_copy(update={"free_rotation_probability": rotation_probability})
    overrides = {"training": training, "layout": prior, "structures": phantom.manifest.structures[:5]}
    detections = make_candidates(*[(label, label, 0.9) for label in (LA, RA, RV, DAO)], (LV, RV, 0.6), (LV, LV, 0.3))
    output = ViewDetections([View((0, 0, 200, 200), (200, 200))], [detections])
    fused = fuse_views(output, method, phantom.manifest.model_copy(update=overrides))
    np.testing.assert_allclose(get_top_centers(fused)[LV], CENTERS_XY[expected_structure])
