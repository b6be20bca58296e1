import pytest

from pipeline.core.errors import ConfigError
from pipeline.models.artifact import assign_plane, save_model
from pipeline.models.registry import open_classifier, open_model
from pipeline.models.store import ModelStore
from pipeline.screening.exam_protocol import PlaneGrading, load_exam_protocol
from pipeline.screening.model_selection import select_models
from tests.support.classifiers import build_random_classifier
from tests.support.models import build_planeless_copy, derive_child


@pytest.fixture(scope="module")
def head_model():
    return open_model("fetal-head")


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "store")


def select_from_store(store, **arguments):
    defaults = {"model": None, "protocol": None, "exam_protocol": load_exam_protocol()}
    return select_models(store=store, **defaults | arguments)


def get_model_ids(models):
    return {plane: grader.model.id for plane, grader in models.graders.items()}


def test_store_that_does_not_exist_yet_replaces_no_model(store, head_model):
    models = select_from_store(store)
    assert models.is_routed
    assert get_model_ids(models) == {
        "mid-sagittal": open_model("first-trimester").id,
        "four-chamber": open_model("fetal-heart").id,
        "trans-ventricular": head_model.id,
    }
    assert models.classifier == open_classifier("plane-classifier")


def test_store_replaces_models_and_adds_graded_planes(store, head_model, phantom):
    classifier = build_random_classifier(temperature=1.5)
    adapted_model = derive_child(head_model)
    for model in (adapted_model, classifier, assign_plane(phantom, "four-chamber", "phantom")):
        store.promote_model(model)
    sagittal_ids = {"mid-sagittal": open_model("first-trimester").id}
    head_ids = {"trans-ventricular": adapted_model.id}

    for arguments, expected_ids in [
        ({}, sagittal_ids | head_ids | {"four-chamber": phantom.id}),
        ({"model": "fetal-head"}, head_ids),
        ({"model": "first-trimester"}, sagittal_ids),
        ({"model": store.root, "plane": "trans-ventricular"}, head_ids),
    ]:
        models = select_from_store(store, **arguments)
        assert get_model_ids(models) == expected_ids
        assert models.classifier == classifier
        assert models.is_routed == (not arguments)


@pytest.mark.parametrize("model_name", [None, "fetal-head"])
def test_planeless_model_replaces_the_model_of_its_anatomy(model_name, store, head_model):
    planeless_model = build_planeless_copy(head_model)
    store.promote_model(planeless_model)
    model = select_from_store(store, model=model_name).graders["trans-ventricular"].model
    assert (model.id, model.manifest.plane) == (planeless_model.id, "trans-ventricular")


def test_planeless_model_of_unknown_anatomy_cannot_be_routed(store, phantom):
    adapted_model = derive_child(phantom)
    store.promote_model(adapted_model)
    head_protocol = load_exam_protocol().model_copy(
        update={"planes": {"trans-ventricular": PlaneGrading(model="fetal-head")}}
    )
    with pytest.raises(ConfigError, match=f"{adapted_model.id} .* names no plane, .* matches none of the routed"):
        select_from_store(store, exam_protocol=head_protocol)
    models = select_from_store(store, model="phantom")
    assert get_model_ids(models) == {None: adapted_model.id}
    assert models.classifier is None


def test_urls_are_resolved_by_the_caller(phantom, tmp_path):
    classifier = build_random_classifier(temperature=1.5)
    save_model(phantom, tmp_path / "heart")
    save_model(classifier, tmp_path / "classifier")
    (tmp_path / "protocol.yaml").write_text(f"title: Ours\nstructures:\n  {phantom.manifest.class_names[0]}:\n")
    grading = PlaneGrading(model="s3://site/heart", protocol="s3://site/protocol.yaml")
    overrides = {"planes": {"four-chamber": grading}, "classifier": "s3://site/classifier"}

    models = select_from_store(
        None,
        exam_protocol=load_exam_protocol().model_copy(update=overrides),
        resolve_location=lambda address: tmp_path / address.removeprefix("s3://site/"),
    )

    assert get_model_ids(models) == {"four-chamber": phantom.id}
    assert models.graders["four-chamber"].protocol.title == "Ours"
    assert models.classifier == classifier


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"protocol": "ours.yaml"}, "needs a model"),
        ({"plane": "femur"}, "--plane needs --model"),
        ({"model": "fetal-head", "plane": "femur"}, "grades trans-ventricular, so it cannot grade femur"),
    ],
)
def test_conflicting_arguments_are_rejected(arguments, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        select_from_store(None, **arguments)
