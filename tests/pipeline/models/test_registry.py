"""Tests that use `store_address` run on a local disk and on a real S3 server."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from pipeline.core.errors import ConfigError
from pipeline.core.planes import STANDARD_PLANES
from pipeline.models.artifact import MANIFEST_FILENAME, WEIGHTS_FILENAME, assign_plane, save_model
from pipeline.models.registry import open_classifier, open_model, open_store
from pipeline.models.store import ModelStore
from pipeline.storage.paths import parse_location
from tests.support.classifiers import build_random_classifier
from tests.support.commands import call_sonofleet, run_sonofleet
from tests.support.models import build_planeless_copy, derive_child


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def store_address(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "store")
    return f"{request.getfixturevalue('bucket')}/{uuid.uuid4()}"


@pytest.fixture
def store(store_address):
    return ModelStore(parse_location(store_address))


@pytest.fixture(scope="module")
def head_model():
    return open_model("fetal-head")


@pytest.mark.slow
def test_promote_and_roll_back_from_command_line(store_address, phantom, tmp_path):
    def run_models(*arguments, **options):
        return call_sonofleet("models", *arguments, "--store", store_address, **options)

    child = derive_child(phantom)
    grandchild = derive_child(child)
    run_models("promote", "phantom")
    for model in (child, grandchild):
        save_model(model, tmp_path / model.id)
        run_models("promote", tmp_path / model.id)
    assert open_model(store_address) == grandchild
    assert f"{grandchild.id} <- {child.id} <- {phantom.id}" in run_models("show", store_address).stdout

    for expected in (child, phantom):
        run_models("rollback")
        assert open_model(store_address) == expected
    assert "no earlier model" in run_models("rollback", expected_status=1).stderr

    run_models("promote", grandchild.id)
    rows = [line.split() for line in run_models("list").stdout.splitlines()[1:]]
    assert len(rows) == 3
    assert [row[1:3] for row in rows if row[0] == "*"] == [[grandchild.id, child.id]]


def test_only_one_concurrent_promotion_succeeds(store, phantom, monkeypatch):
    store.promote_model(phantom)
    winner = derive_child(phantom)
    read_state = store._read_state

    def read_stale_state():
        state = read_state()
        ModelStore(store.root).promote_model(winner)
        return state

    monkeypatch.setattr(store, "_read_state", read_stale_state)
    with pytest.raises(ConfigError, match="concurrently"):
        store.promote_model(derive_child(winner))
    assert open_model(store.root).id == winner.id


def test_model_with_outdated_parent_is_stored_but_not_promoted(store, phantom):
    current = derive_child(phantom)
    candidate = derive_child(current)
    store.promote_model(current)
    with pytest.raises(ConfigError, match="stored but was not promoted"):
        store.promote_model(candidate, expected_current_id=phantom.id)
    assert store.get_current_model().id == current.id
    assert store.get_model(candidate.id) == candidate


def test_rollback_to_corrupt_model_fails(store, phantom):
    child = derive_child(phantom)
    store.promote_model(phantom)
    store.promote_model(child)
    (store.root / "models" / phantom.id / WEIGHTS_FILENAME).write_bytes(phantom.weights[:-4] + b"abcd")
    with pytest.raises(ConfigError, match="has been changed"):
        store.roll_back()
    assert store.get_current_model().id == child.id


def test_directory_with_other_files_cannot_become_store(store, phantom):
    save_model(phantom, store.root)
    with pytest.raises(ConfigError, match="contains other files"):
        store.promote_model(phantom)


@pytest.mark.slow
def test_rejected_credentials_print_one_line(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    result = run_sonofleet("models", "list", "--store", f"{bucket}/store", expected_status=1)
    (line,) = result.stderr.splitlines()
    assert "rejected the credentials" in line


def test_local_directory_with_bundled_name_is_ambiguous(phantom, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(phantom, tmp_path / "first-trimester")
    with pytest.raises(ConfigError, match="both"):
        open_model("first-trimester")
    assert open_model("./first-trimester").id == phantom.id


def test_unknown_model_name_suggests_bundled_name():
    with pytest.raises(ConfigError, match=r"did you mean fetal-head\?"):
        open_model("fetal-haed")


def test_planeless_model_of_another_anatomy_is_not_promoted(store, phantom, head_model):
    store.promote_model(phantom)
    with pytest.raises(ConfigError, match=r"holds models of another anatomy, and this model detects brain"):
        store.promote_model(build_planeless_copy(head_model))
    assert store.list_model_ids() == [phantom.id]


def test_edited_manifest_takes_effect_and_rolls_back(store, phantom):
    first, *others = phantom.manifest.structures
    structures = (first.model_copy(update={"max_per_image": 5}), *others)
    edited = replace(phantom, manifest=phantom.manifest.model_copy(update={"structures": structures}))
    assert edited.id == phantom.id
    for model in (phantom, edited, edited):
        store.promote_model(model)
    assert store.get_current_model() == edited
    store.promote_model(derive_child(edited), expected_current_id=edited.id)
    assert [store.roll_back(), store.roll_back()] == [edited, phantom]


def test_each_plane_and_the_classifier_roll_back_separately(store, phantom, head_model):
    heart_model = assign_plane(phantom, "four-chamber", "phantom")
    classifiers = [build_random_classifier(temperature=temperature) for temperature in (1, 2)]
    for model in (head_model, heart_model, *classifiers, derive_child(head_model), derive_child(heart_model)):
        store.promote_model(model)

    assert store.roll_back("trans-ventricular") == head_model
    assert open_model(store.root, "four-chamber") == derive_child(heart_model)
    assert open_classifier(store.root) == classifiers[1]
    assert store.roll_back("classifier") == classifiers[0]
    for choose_model in (store.roll_back, store.get_current_model):
        with pytest.raises(ConfigError, match=r"four-chamber, trans-ventricular") as error_info:
            choose_model()
        assert "--plane" in str(error_info.value)
    with pytest.raises(ConfigError, match="no current model for femur"):
        store.roll_back("femur")

    assert store.roll_back("trans-ventricular") is None
    assert open_model(store.root) == derive_child(heart_model)


def test_concurrent_promotions_of_different_planes_are_all_applied(store, phantom):
    models = {}
    for plane in STANDARD_PLANES[:4]:
        phantom = derive_child(phantom)
        models[plane] = assign_plane(phantom, plane, "phantom")
    with ThreadPoolExecutor(len(models)) as executor:
        list(executor.map(store.promote_model, models.values()))
    assert store.get_current_ids() == {plane: model.id for plane, model in models.items()}


def test_promotion_is_retried_after_another_plane_changes(store, phantom, head_model, monkeypatch):
    store.promote_model(head_model)
    add_model = store.add_model

    def add_model_during_other_promotion(model):
        ModelStore(store.root).promote_model(derive_child(head_model))
        return add_model(model)

    monkeypatch.setattr(store, "add_model", add_model_during_other_promotion)
    store.promote_model(assign_plane(phantom, "four-chamber", "phantom"))
    assert store.get_current_ids() == {"four-chamber": phantom.id, "trans-ventricular": derive_child(head_model).id}


def test_models_of_one_anatomy_share_a_stack_if_one_names_no_plane(store, head_model):
    planeless_model = build_planeless_copy(head_model)
    for model in (planeless_model, build_random_classifier(temperature=1.5), head_model):
        store.promote_model(model)
    assert store.get_current_ids().keys() == {"classifier", "trans-ventricular"}
    assert store.roll_back("trans-ventricular") == planeless_model
    assert store.get_current_ids().keys() == {"classifier", "none"}


def test_current_model_with_corrupt_manifest_can_be_replaced(store, head_model):
    child = derive_child(head_model)
    store.promote_model(head_model)
    store.promote_model(child)
    (store.root / "models" / child.id / MANIFEST_FILENAME).write_bytes(b"{")
    assert store.roll_back() == head_model


def test_missing_store_is_rejected(store):
    with pytest.raises(ConfigError, match="is not a model store"):
        open_store(store.root)


@pytest.mark.slow
def test_planes_are_named_listed_and_chosen_from_command_line(phantom, head_model, tmp_path):
    def run_models(*arguments, **options):
        return call_sonofleet("models", *arguments, cwd=tmp_path, **options)

    classifier = build_random_classifier(temperature=1.5)
    save_model(classifier, tmp_path / "classifier")
    run_models("set-plane", "phantom", "Abdomen", "--out", "renamed")
    assert open_model(tmp_path / "renamed").manifest.plane == "abdomen"
    run_models("promote", "fetal-head", "--store", "store")
    run_models("promote", "classifier", "--store", "store")
    run_models("promote", "phantom", "--plane", "four-chamber", "--store", "store")

    rows = [line.split() for line in run_models("list", "--store", "store").stdout.splitlines()[1:]]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("*", classifier.id, "classifier"),
        ("*", phantom.id, "four-chamber"),
        ("*", head_model.id, "trans-ventricular"),
    ]
    assert "of the four-chamber plane" in run_models("show", "store", "--plane", "four-chamber").stdout
    assert "give --plane" in run_models("rollback", "--store", "store", expected_status=1).stderr
    assert "no longer" in run_models("rollback", "--plane", "classifier", "--store", "store").stdout
