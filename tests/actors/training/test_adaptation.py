"""Publishing an adaptation's result. These tests do not start Ray."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from actors.training import adaptation
from actors.training.adaptation import AdaptationRun, adapt_routed_models
from actors.training.adaptation_result import AdaptationResult, publish_result
from pipeline.core.errors import ConfigError, ErrorCode, SonofleetError, WorkerError
from pipeline.models.artifact import assign_plane
from pipeline.models.classifier.manifest import ClassifierAdaptationRecord
from pipeline.models.manifest import Preprocessing
from pipeline.models.provenance import AdaptationRecord, GateDecision
from pipeline.models.registry import open_classifier, open_model
from pipeline.models.store import ModelStore
from pipeline.screening.exam_protocol import load_exam_protocol
from pipeline.screening.model_selection import load_routed_models
from pipeline.training.adaptation.config import ADAPTATION_RECIPES, CLASSIFIER_SCHEDULE
from pipeline.training.adaptation.split import ImageSplit

TOO_FEW_IMAGES_ERROR = ConfigError("found 3", code=ErrorCode.INVALID_DATA)


def make_result(parent, is_accepted):
    record = AdaptationRecord(
        image_count=18,
        held_out_count=6,
        config=ADAPTATION_RECIPES["default"],
        stage="calibrated only",
        gate=GateDecision(accepted=is_accepted, reason="", metrics={}),
    )
    overrides = {"adaptation": record, "preprocessing": Preprocessing(short_side_px=300, max_long_side_px=700)}
    candidate = replace(parent, manifest=parent.manifest.model_copy(update=overrides))
    assert candidate.id != parent.id
    return AdaptationResult(parent, candidate, ImageSplit((), (), Counter()))


@pytest.mark.parametrize("is_accepted", [False, True])
def test_directory_receives_selected_model(is_accepted, phantom, tmp_path):
    result = make_result(phantom, is_accepted)
    publish_result(result, tmp_path)
    assert open_model(tmp_path) == (result.candidate if is_accepted else phantom)


@pytest.mark.parametrize("is_store_new", [False, True])
def test_accepted_candidate_is_promoted_and_can_be_rolled_back(is_store_new, phantom, tmp_path):
    store = ModelStore(tmp_path)
    if not is_store_new:
        store.promote_model(phantom)
    result = make_result(phantom, is_accepted=True)
    publish_result(result, store)
    assert store.get_current_model().id == result.candidate.id
    assert store.roll_back().id == phantom.id


def test_candidate_is_promoted_for_its_plane_only(tmp_path):
    store = ModelStore(tmp_path)
    sagittal_model = open_model("first-trimester")
    store.promote_model(sagittal_model)
    result = make_result(open_model("fetal-head"), is_accepted=True)
    publish_result(result, store)
    assert store.get_current_ids() == {"mid-sagittal": sagittal_model.id, "trans-ventricular": result.candidate.id}
    assert store.roll_back("trans-ventricular") == result.parent


def test_rejected_candidate_leaves_store_unchanged(phantom, tmp_path):
    publish_result(make_result(phantom, is_accepted=False), ModelStore(tmp_path))
    assert not list(tmp_path.iterdir())


def test_candidate_is_not_promoted_if_current_model_changed(phantom, tmp_path):
    store = ModelStore(tmp_path)
    preprocessing = phantom.manifest.preprocessing.model_copy(update={"short_side_px": 99})
    other_model = replace(phantom, manifest=phantom.manifest.model_copy(update={"preprocessing": preprocessing}))
    store.promote_model(other_model)
    with pytest.raises(SonofleetError, match="not promoted"):
        publish_result(make_result(phantom, is_accepted=True), store)
    assert store.get_current_model().id == other_model.id


def make_classifier_result(parent, is_accepted):
    gate = GateDecision(accepted=is_accepted, reason="", metrics={})
    record = ClassifierAdaptationRecord(
        image_count=20, schedule=CLASSIFIER_SCHEDULE, stage="self-trained", other_offset=1, gate=gate
    )
    candidate = replace(parent, manifest=parent.manifest.model_copy(update={"adaptation": record, "temperature": 2.0}))
    return AdaptationResult(parent, candidate, ImageSplit((), (), Counter()))


def adapt_with_fake_training(store, errors_by_slot, monkeypatch, is_classifier_accepted=True, **options):
    """Run `adapt_routed_models`. Also returns the planes that had validation labels, and each pass's classifier."""
    calls = SimpleNamespace(validated_planes=[], selecting_classifiers=[])

    def train_classifier(adapter, parent):
        if "classifier" in errors_by_slot:
            raise errors_by_slot["classifier"]
        return make_classifier_result(parent, is_classifier_accepted)

    def fill_samples(adapter, samples, classifier):
        calls.selecting_classifiers.append(classifier)

    def train_detector(adapter, parent, protocol, sample):
        if sample.validation_dataset is not None:
            calls.validated_planes.append(sample.plane)
        if sample.plane in errors_by_slot:
            raise errors_by_slot[sample.plane]
        return make_result(parent, is_accepted=True)

    for method in (train_classifier, fill_samples, train_detector):
        monkeypatch.setattr(adaptation._Adapter, method.__name__, method)
    models = load_routed_models(load_exam_protocol(), store)
    return adapt_routed_models(models, AdaptationRun(None, ADAPTATION_RECIPES["default"], **options), store), calls


def test_plane_with_too_few_images_is_skipped(phantom, synthetic_dataset, tmp_path, monkeypatch):
    store = ModelStore(tmp_path)
    store.promote_model(assign_plane(phantom, "four-chamber", "phantom"))
    errors = {"mid-sagittal": TOO_FEW_IMAGES_ERROR}
    adaptations, calls = adapt_with_fake_training(store, errors, monkeypatch, validation_location=synthetic_dataset)
    assert adaptations.skip_reasons == {"mid-sagittal": "found 3"}
    assert list(adaptations.results) == ["classifier", "four-chamber", "trans-ventricular"]
    assert store.get_current_ids() == {slot: result.candidate.id for slot, result in adaptations.results.items()}
    assert calls.validated_planes == ["four-chamber"]


@pytest.mark.parametrize("is_accepted", [False, True])
def test_classifier_that_the_gate_selects_finds_the_images_and_screens(is_accepted, tmp_path, monkeypatch):
    store = ModelStore(tmp_path)
    adaptations, calls = adapt_with_fake_training(store, {}, monkeypatch, is_accepted)
    expected = adaptations.results["classifier"].candidate if is_accepted else open_classifier("plane-classifier")
    assert calls.selecting_classifiers == [expected]
    assert load_routed_models(load_exam_protocol(), store).classifier == expected


@pytest.mark.parametrize(
    ("classifier_error", "detector_error", "expected_message"),
    [
        (TOO_FEW_IMAGES_ERROR, TOO_FEW_IMAGES_ERROR, "no model has enough images. classifier: found 3. mid-sagittal"),
        (WorkerError("lost"), TOO_FEW_IMAGES_ERROR, "^lost"),
        pytest.param(None, WorkerError("lost"), "^lost", id="an interrupted run resumes from the same classifier"),
    ],
)
def test_failed_adaptation_leaves_no_store(classifier_error, detector_error, expected_message, tmp_path, monkeypatch):
    errors = dict.fromkeys(load_exam_protocol().planes, detector_error)
    if classifier_error:
        errors["classifier"] = classifier_error
    with pytest.raises(SonofleetError, match=expected_message):
        adapt_with_fake_training(ModelStore(tmp_path), errors, monkeypatch)
    assert not list(tmp_path.iterdir())


def test_import_loads_neither_ray_nor_torch():
    """`connect_to_ray` sets environment variables that Ray reads when it is imported."""
    script = "import sys, actors.training.adaptation; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
