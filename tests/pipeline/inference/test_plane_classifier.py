"""`PlaneClassifier`, with random weights and with the bundled ones."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.special import softmax

from pipeline.core.planes import PLANE_NAMES
from pipeline.data.synthetic.datasets import SCANNERS, generate_plane_image
from pipeline.data.synthetic.planes import SECTION_GENERATORS
from pipeline.inference.plane_classifier import PlaneClassifier, letterbox_image
from pipeline.models.registry import open_classifier
from pipeline.training.classification.dataset import iter_largest_panes, list_labeled_images
from tests.support.classifiers import build_random_classifier
from tests.support.environment import REAL_DATA
from tests.support.speckle import generate_speckle


@pytest.fixture(scope="module")
def random_classifier():
    return PlaneClassifier.from_model(build_random_classifier(temperature=2))


@pytest.fixture(scope="module")
def bundled_classifier():
    return PlaneClassifier.from_model(open_classifier("plane-classifier"))


def predict_planes(classifier, panes):
    return [classifier.class_names[label] for label in classifier.predict(panes).argmax(axis=1)]


def test_result_does_not_depend_on_other_panes_of_batch(random_classifier):
    panes = [generate_speckle((40 + 9 * index, 90), level=15 * index + 50, seed=index) for index in range(11)]
    together = random_classifier.predict(panes)
    assert np.array_equal(together, np.concatenate([random_classifier.predict([pane]) for pane in panes]))
    assert len(np.unique(together, axis=0)) == len(panes)


def test_probabilities_apply_manifest_temperature(random_classifier):
    panes = [generate_speckle((64, 64))]
    assert random_classifier.predict(panes) == pytest.approx(softmax(random_classifier.compute_logits(panes) / 2, 1))


def test_margins_outside_the_center_crop_do_not_affect_the_result():
    model = build_random_classifier()
    architecture = model.manifest.architecture.model_copy(update={"center_crop_fraction": 0.75})
    cropping_model = replace(model, manifest=model.manifest.model_copy(update={"architecture": architecture}))
    pane = generate_speckle((80, 160))
    with_margins = np.pad(pane[10:-10, 20:-20], ((10, 10), (20, 20)), constant_values=255)

    assert np.array_equal(*PlaneClassifier.from_model(cropping_model).predict([pane, with_margins]))
    assert not np.array_equal(*PlaneClassifier.from_model(model).predict([pane, with_margins]))
    assert cropping_model.id != model.id


def test_empty_batch_and_degenerate_panes_are_accepted(random_classifier):
    assert random_classifier.predict([]).shape == (0, len(PLANE_NAMES))
    panes = [np.zeros(shape, np.uint8) for shape in [(1, 1), (1, 3000), (3000, 1)]]
    assert random_classifier.predict(panes).sum(axis=1) == pytest.approx(1)


def test_letterbox_keeps_aspect_ratio_and_centers():
    expected = np.zeros((64, 96), np.uint8)
    expected[:, 32:64] = 200
    assert np.array_equal(letterbox_image(np.full((200, 100), 200, np.uint8), (64, 96)), expected)


@pytest.mark.parametrize("scanner_name", SCANNERS)
def test_bundled_classifier_recognizes_synthetic_planes(bundled_classifier, scanner_name):
    images = [generate_plane_image(plane, scanner_name, seed=1, index=0) for plane in SECTION_GENERATORS]
    assert predict_planes(bundled_classifier, images) == list(SECTION_GENERATORS)


def test_bundled_classifier_assigns_non_scans_to_other(bundled_classifier):
    page = Image.new("L", (400, 300), 255)
    ImageDraw.Draw(page).multiline_text((20, 20), "Cardiac: four-chamber view\n" * 10, 0, font_size=20)
    panes = [np.asarray(page), np.zeros((300, 400), np.uint8), generate_speckle((300, 400))]
    assert predict_planes(bundled_classifier, panes) == ["other"] * 3


@pytest.mark.slow
@pytest.mark.real_data
def test_bundled_classifier_recognizes_real_planes(bundled_classifier):
    labels_path = REAL_DATA / "planes" / "val" / "plane_labels.csv"
    planes_by_path = dict(list(list_labeled_images(labels_path).items())[::8])
    predicted = predict_planes(bundled_classifier, list(iter_largest_panes(labels_path, planes_by_path)))
    assert np.equal(predicted, list(planes_by_path.values())).mean() >= 0.85
