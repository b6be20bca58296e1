"""Models and model stores written by 0.1.0."""

import json

import pytest

from pipeline.api import load
from pipeline.models.artifact import read_model, save_model
from pipeline.models.registry import open_model
from pipeline.models.store import ModelStore
from tests.support.commands import call_sonofleet
from tests.support.models import derive_child, remove_plane

TRAINED_ID = "ba0e834379e4391a"
ADAPTED_ID = "79cf0f2769328918"


@pytest.mark.parametrize(
    ("name", "expected_id"),
    [("phantom", "1b0ade021d3b006f"), ("first-trimester", "20c7df8118015fb8"), ("fetal-head", "5a0da5378d95a2c5")],
)
def test_bundled_model_id_is_unchanged(name, expected_id):
    assert open_model(name).id == expected_id


@pytest.mark.parametrize("model_id", [TRAINED_ID, ADAPTED_ID])
def test_model_round_trips_with_same_id_and_content(model_id, v1_store, tmp_path):
    original_directory = v1_store / "models" / model_id
    saved_directory = tmp_path / "saved"

    model = read_model(original_directory)
    save_model(model, saved_directory)

    assert model.id == model_id
    for name in ("manifest.json", "history.jsonl", "weights.safetensors"):
        assert (saved_directory / name).read_bytes() == (original_directory / name).read_bytes(), name


def test_training_and_adaptation_records_are_parsed(v1_store):
    manifest = read_model(v1_store / "models" / ADAPTED_ID).manifest

    assert manifest.parent_id == TRAINED_ID
    assert manifest.training.image_count == 20
    assert manifest.training.schedule.step_count == 2
    assert manifest.adaptation.held_out_count == 8
    assert manifest.adaptation.config.use_usr
    assert manifest.adaptation.gate.accepted


def test_store_history_and_current_model_are_read(v1_store):
    store = ModelStore(v1_store)

    assert sorted(store.list_model_ids()) == [ADAPTED_ID, TRAINED_ID]
    assert [(event.action, *event.current_model_ids) for event in store.list_events()] == [
        ("promote", TRAINED_ID),
        ("promote", ADAPTED_ID),
        ("rollback", TRAINED_ID),
    ]
    assert open_model(v1_store).id == TRAINED_ID


def test_models_command_lists_and_shows_store(v1_store):
    assert f"* {TRAINED_ID}" in call_sonofleet("models", "list", "--store", v1_store).stdout
    assert f"{ADAPTED_ID} <- {TRAINED_ID}" in call_sonofleet("models", "show", ADAPTED_ID, "--store", v1_store).stdout


def test_models_command_appends_events_in_v1_format(v1_store):
    call_sonofleet("models", "promote", ADAPTED_ID, "--store", v1_store)
    call_sonofleet("models", "rollback", "--store", v1_store)

    events = [json.loads(path.read_text()) for path in sorted((v1_store / "switches").iterdir())]
    for event in events:
        del event["at"]
    assert events[3:] == events[1:3]


@pytest.mark.parametrize(
    ("name", "expected_plane"),
    [("fetal-head", "trans-ventricular"), ("first-trimester", "mid-sagittal"), ("phantom", None)],
)
def test_descendants_of_bundled_model_have_its_plane(name, expected_plane, tmp_path):
    model = remove_plane(open_model(name))
    for generation in range(3):
        directory = tmp_path / str(generation)
        save_model(model, directory)
        assert json.loads((directory / "manifest.json").read_text())["format_version"] == 1
        assert open_model(directory).manifest.plane == expected_plane
        assert open_model(directory).id == model.id
        model = derive_child(model)


def test_store_keeps_its_stack_when_it_gains_a_plane(tmp_path):
    parent = remove_plane(open_model("fetal-head"))
    child = derive_child(parent)
    for model in (parent, child):
        save_model(model, tmp_path / "models" / model.id)
    event = {"format_version": 1, "action": "promote", "at": "2026-01-01T00:00:00Z", "stack": [parent.id, child.id]}
    (tmp_path / "switches").mkdir()
    (tmp_path / "switches" / "000002.json").write_text(json.dumps(event))
    store = ModelStore(tmp_path)

    sagittal_model = open_model("first-trimester")
    store.promote_model(sagittal_model)

    assert store.get_current_ids() == {"mid-sagittal": sagittal_model.id, "trans-ventricular": child.id}
    assert store.roll_back("trans-ventricular") == open_model("fetal-head")


def test_adapted_model_detects_every_structure(v1_store, v1_directory):
    model_directory = v1_store / "models" / ADAPTED_ID

    boxes = load(str(model_directory))(v1_directory / "scans" / "still.jpg")

    assert set(boxes.labels[boxes.scores > 0.5]) == set(read_model(model_directory).manifest.class_names)
