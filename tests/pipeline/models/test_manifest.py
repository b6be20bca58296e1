"""Manifests of format version 1 are read and rewritten without loss, and keep their hashes."""

import json
import pickle
from dataclasses import replace

import pytest
from pydantic import ValidationError

from pipeline.models.artifact import MANIFEST_FILENAME
from pipeline.models.manifest import Manifest, TorchvisionArchitecture
from pipeline.models.registry import BUNDLED_DIRECTORY, list_bundled_models, open_any_model, open_model

STORED_ADAPTATION = {
    "images": 40,
    "held_out": 10,
    "settings": {
        "schedule": {
            "steps": 240,
            "batch": 4,
            "optimiser": "adamw",
            "learning_rate": 0.001,
            "weight_decay": 0.05,
            "average_over": 0.12,
            "seed": 0,
        },
        "usr": True,
        "gma": False,
        "calibrate": True,
        "learning": "early",
        "pseudo_labels": "fused",
        "threshold": 0.35,
        "strong_view": "ultrasound",
        "box_weight": 1.0,
        "usr_weight": 1.0,
        "node_weight": 0.1,
        "alignment_weight": 0.1,
    },
    "stage": "calibrated only",
    "gate": {"accepted": True, "reason": "a reason", "figures": {"AP50": [80.0, 90.5]}},
}


def read_stored_fields(**overrides):
    return json.loads((BUNDLED_DIRECTORY / "phantom" / MANIFEST_FILENAME).read_bytes()) | overrides


@pytest.mark.parametrize(
    ("name", "expected_id", "expected_anatomy_hash"),
    [
        ("fetal-head", "5a0da5378d95a2c5", "d272843c93f233cb"),
        ("first-trimester", "20c7df8118015fb8", "adb3771480f2d05d"),
        ("phantom", "1b0ade021d3b006f", "0363aee57d13d2d2"),
    ],
)
def test_bundled_model_hashes_equal_released_values(name, expected_id, expected_anatomy_hash):
    model = open_model(name)
    assert model.id == expected_id
    assert model.manifest.anatomy_hash == expected_anatomy_hash


def test_model_id_ignores_provenance_but_not_architecture(phantom):
    def compute_id(**update):
        return replace(phantom, manifest=phantom.manifest.model_copy(update=update)).id

    assert compute_id(credit="other", parent_id="abc", accuracy=()) == phantom.id
    assert compute_id(architecture=TorchvisionArchitecture()) != phantom.id


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_manifest_is_rewritten_byte_for_byte(name):
    manifest = pickle.loads(pickle.dumps(open_any_model(name).manifest))
    assert manifest.model_dump_json(indent=2) + "\n" == (BUNDLED_DIRECTORY / name / MANIFEST_FILENAME).read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"training": {}},
        {"training": {"images": 3, "canvas_hw": None, "notes": ["unknown keys are kept"]}},
        {"adaptation": STORED_ADAPTATION, "parent": "0123456789abcdef"},
    ],
    ids=["imported", "unknown-training-key", "adapted"],
)
def test_provenance_sections_round_trip(overrides):
    fields = read_stored_fields(**overrides)
    assert json.loads(Manifest.model_validate(fields).model_dump_json()) == fields


def test_only_a_manifest_that_names_its_plane_has_format_version_2(phantom):
    manifest = Manifest.model_validate(read_stored_fields(plane="Four chamber"))
    assert (manifest.plane, manifest.format_version) == ("four-chamber", 2)
    assert manifest == phantom.manifest.with_plane("four-chamber")
    assert phantom.manifest.format_version == 1
    assert replace(phantom, manifest=manifest).id == phantom.id


def test_provenance_sections_are_typed():
    manifest = Manifest.model_validate(read_stored_fields(adaptation=STORED_ADAPTATION))
    assert manifest.training.canvas_hw == (224, 224)
    assert manifest.training.occlusion_probability == 0
    assert manifest.adaptation.config.schedule.step_count == 240
    assert manifest.adaptation.gate.metrics == {"AP50": (80.0, 90.5)}
    assert open_model("fetal-head").manifest.training.occlusion_probability == 0.7


@pytest.mark.parametrize("stored_section", [{}, {"usable": [0, 2]}])
def test_unadapted_model_has_no_adaptation_record(stored_section):
    assert Manifest.model_validate(read_stored_fields(adaptation=stored_section)).adaptation is None


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"training": {"omitted_share": "half"}}, "omitted_share"),
        ({"adaptation": STORED_ADAPTATION | {"stage": "other"}}, "stage"),
        ({"structures": [{"name": "A", "max_per_image": 1}] * 2, "layout": None}, "same name"),
        ({"layout": {"log_distance": [[0.0]], "spread": [[1.0]]}}, "each of the 9 structures"),
    ],
)
def test_invalid_manifest_is_rejected(overrides, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        Manifest.model_validate(read_stored_fields(**overrides))
