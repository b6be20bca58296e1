"""What a routed run stores, and what a later run screens again. The networks are the bundled ones."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.core.errors import DataError
from pipeline.core.settings import ScreenSettings
from pipeline.data.synthetic.datasets import SOURCE_SCANNER, generate_plane_image
from pipeline.models.registry import open_model
from pipeline.results.run import open_run
from pipeline.results.schema import RunConfig
from pipeline.screening.local import LocalReaderPool, LocalScreener
from pipeline.screening.model_set import ModelSet
from tests.support import scans
from tests.support.results import read_rows
from tests.support.screening import load_demo_models

PLANES = ("four-chamber", "abdomen", "femur")


@pytest.fixture(scope="module")
def images():
    return {plane: generate_plane_image(plane, SOURCE_SCANNER, seed=3, index=0) for plane in PLANES}


@pytest.fixture
def input_directory(images, tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    for plane, image in images.items():
        (directory / f"{plane}.png").write_bytes(scans.encode_image(image))
    (directory / "clip").write_bytes(scans.encode_dicom(np.stack([images["femur"]] * 9 + [images["four-chamber"]])))
    return directory


def screen_with(models, input_directory):
    """Return the sources that were screened."""
    config = RunConfig.from_models(models, ScreenSettings("single"))
    with open_run(input_directory, input_directory.parent / "out", config) as run:
        batches = run.screen(LocalReaderPool(run.source), LocalScreener(models))
        return sorted(result.source for batch in batches for result in batch)


def test_each_row_names_the_model_that_produced_it(input_directory, tmp_path):
    models = load_demo_models()
    screen_with(models, input_directory)

    phantom_id = models.graders["four-chamber"].model.id
    columns = ("source", "frame", "plane", "verdict", "model", "best", "best_of_plane")
    rows = read_rows(tmp_path / "out", "images")
    assert sorted(tuple(row[name] for name in columns) for row in rows) == [
        ("abdomen.png", 0, "abdomen", None, models.classifier.id, True, True),
        ("clip", 0, "femur", None, models.classifier.id, False, True),
        ("clip", 9, "four-chamber", "standard", phantom_id, True, True),
        ("femur.png", 0, "femur", None, models.classifier.id, True, True),
        ("four-chamber.png", 0, "four-chamber", "standard", phantom_id, True, True),
    ]
    assert all((row["quality"] is None) == (row["verdict"] is None) for row in rows)
    boxes = read_rows(tmp_path / "out", "detections")
    assert {(box["source"], box["plane"], box["model"]) for box in boxes} == {
        ("clip", "four-chamber", phantom_id),
        ("four-chamber.png", "four-chamber", phantom_id),
    }


def test_only_files_that_a_change_affects_are_screened_again(input_directory):
    models = load_demo_models()
    assert len(screen_with(models, input_directory)) == 4
    assert screen_with(models, input_directory) == []

    grader = models.graders["four-chamber"]
    stricter_grader = replace(grader, protocol=grader.protocol.model_copy(update={"min_agreement": 0.9}))
    models = replace(models, graders={"four-chamber": stricter_grader})
    assert screen_with(models, input_directory) == ["clip", "four-chamber.png"]

    # The clip's best frame keeps its config. Its femur frame does not, since another plane is now graded.
    models = replace(models, graders={**models.graders, "cervix": grader})
    assert screen_with(models, input_directory) == ["abdomen.png", "clip", "femur.png"]
    assert screen_with(models, input_directory) == []


def test_results_of_one_model_can_become_an_audit_but_not_the_reverse(input_directory, phantom):
    screen_with(ModelSet.from_model(phantom), input_directory)
    assert len(screen_with(load_demo_models(), input_directory)) == 4
    with pytest.raises(DataError, match="holds exam audits"):
        screen_with(ModelSet.from_model(phantom), input_directory)


def test_audit_does_not_replace_results_of_an_anatomy_that_it_does_not_grade(input_directory):
    screen_with(ModelSet.from_model(open_model("fetal-head")), input_directory)
    with pytest.raises(DataError, match="another anatomy"):
        screen_with(load_demo_models(), input_directory)
