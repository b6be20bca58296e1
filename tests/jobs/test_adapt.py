"""`adapt` as users run it, on Ray Train."""

import json

import pytest
import torch
from PIL import Image

from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_plane_image, write_dataset
from pipeline.models.loading import load_detector
from pipeline.models.registry import open_classifier, open_model
from pipeline.training.dataset import load_detection_dataset
from pipeline.training.validation import evaluate_detector
from tests.support.commands import run_sonofleet
from tests.support.environment import REAL_DATA
from tests.support.speckle import generate_speckle

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_adapt_improves_the_model_of_each_plane_that_has_enough_images(phantom, tmp_path):
    write_dataset(tmp_path / "site", "hazy", 32, seed=11)
    for index in range(6):
        femur_image = generate_plane_image("femur", "hazy", seed=11, index=index)
        Image.fromarray(femur_image).save(tmp_path / "site" / "images" / f"femur-{index}.png")
    write_dataset(tmp_path / "test", "hazy", 12, seed=12)
    store = tmp_path / "store"
    run_sonofleet("models", "promote", "fetal-head", "--store", store)
    run_sonofleet("models", "promote", "phantom", "--plane", "four-chamber", "--store", store)
    result = run_sonofleet("adapt", tmp_path / "site" / "images", "--steps", 20, "--out", store)
    assert "trans-ventricular: not adapted: adaptation needs at least 24" in result.stdout
    assert "6 images left out: the plane is not four-chamber" in result.stdout
    assert "accepted" in result.stdout
    assert f"Adapting plane classifier {open_classifier('plane-classifier').id} on 38 images" in result.stdout
    assert "\nclassifier: model " in result.stdout
    assert all("%|" in line for line in result.stderr.splitlines() if line), "stderr must hold only the progress bar"

    test_dataset = load_detection_dataset(tmp_path / "test")

    def measure_ap50(model):
        return evaluate_detector(load_detector(model, torch.device("cpu")), model.manifest, test_dataset).ap50

    assert open_model(store, "trans-ventricular") == open_model("fetal-head")
    adapted = open_model(store, "four-chamber")
    assert measure_ap50(adapted) > measure_ap50(phantom) + 10
    assert adapted.manifest.parent_id == phantom.id
    history = [json.loads(line) for line in adapted.history.splitlines()]
    assert len(history) == 20
    assert all({"usr", "gma_nodes", "gma_alignment", "pseudo_labels"} <= set(metrics) for metrics in history)


def test_rejected_candidate_writes_parent_and_succeeds(phantom, tmp_path):
    write_dataset(tmp_path / "site", SOURCE_SCANNER, 24, seed=11)
    flags = ("--model", "phantom", "--method", "mean-teacher", "--steps", 2)
    result = run_sonofleet("adapt", "site/images", *flags, "--out", "out", cwd=tmp_path)
    assert "rejected" in result.stdout
    assert open_model(tmp_path / "out") == phantom


@pytest.mark.real_data
def test_other_anatomy_fails_and_leaves_store_unchanged(tmp_path):
    store = tmp_path / "store"
    run_sonofleet("models", "promote", "first-trimester", "--store", store)
    # This recipe skips calibration, which takes minutes. test_real_images_of_other_plane_are_rejected covers it.
    flags = ("--model", store, "--recipe", "paper", "--steps", 1)
    result = run_sonofleet("adapt", REAL_DATA / "head/voluson-val/images", *flags, "--out", store, expected_status=1)
    assert "another anatomy" in result.stderr
    assert open_model(store).id == open_model("first-trimester").id


@pytest.mark.parametrize(("file_count", "message"), [(0, "no images"), (30, "found 3")])
def test_too_few_distinct_images_fail(file_count, message, tmp_path):
    for index in range(file_count):
        Image.fromarray(generate_speckle((40, 40), seed=index % 3)).save(tmp_path / f"{index}.png")
    result = run_sonofleet("adapt", tmp_path, "--model", "phantom", "--out", tmp_path / "out", expected_status=1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
