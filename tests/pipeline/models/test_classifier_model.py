"""The directory, id, card and backbone of a plane classifier."""

import json
from dataclasses import replace

import pytest
import torch
import torchvision

from pipeline.core.errors import ConfigError
from pipeline.models.artifact import read_model, save_model
from pipeline.models.classifier.network import ClassifierNetwork
from pipeline.models.registry import open_classifier, open_model
from tests.support.classifiers import SMALL_ARCHITECTURE, build_random_classifier


@pytest.fixture(scope="module")
def model():
    return build_random_classifier(temperature=1.5, credit="Our *own* scans")


def test_directory_round_trip_keeps_model_and_writes_card(model, tmp_path):
    save_model(model, tmp_path)
    assert open_classifier(tmp_path) == model
    card = (tmp_path / "README.md").read_text()
    assert card.startswith(f"# Model {model.id}\n\nA plane classifier")
    assert r"Our \*own\* scans" in card


def test_id_covers_temperature_but_not_credit(model):
    def compute_id(**fields):
        return replace(model, manifest=model.manifest.model_copy(update=fields)).id

    assert compute_id(credit="") == model.id != compute_id(temperature=2.0)


def test_model_of_other_type_is_refused(model, tmp_path):
    save_model(model, tmp_path)
    with pytest.raises(ConfigError, match="is a plane classifier, and a detector is needed"):
        open_model(tmp_path)
    with pytest.raises(ConfigError, match="phantom is a detector, and a plane classifier is needed"):
        open_classifier("phantom")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 3}, "upgrade sonofleet"),
        ({"temperature": 0}, "temperature: Input should be greater than 0"),
        ({"class_names": ["femur", "other"]}, "class_names: expected mid-sagittal"),
    ],
)
def test_invalid_manifest_is_refused(model, tmp_path, fields, message):
    save_model(model, tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(model.manifest.model_dump() | fields))
    with pytest.raises(ConfigError, match=message):
        read_model(tmp_path)


def test_pretrained_stages_compute_the_rgb_features_of_a_gray_image():
    resnet = torchvision.models.resnet18().eval()
    network = ClassifierNetwork(SMALL_ARCHITECTURE, class_count=2).eval()
    network.load_pretrained(resnet.state_dict())
    gray = torch.rand(1, 1, 64, 64)
    expected = torch.nn.Sequential(*list(resnet.children())[:7])(gray.expand(-1, 3, -1, -1))
    torch.testing.assert_close(network.backbone[:7](gray), expected, atol=1e-4, rtol=1e-4)

    with pytest.raises(ConfigError, match="do not match the backbone"):
        network.load_pretrained({"stem.0.weight": torch.zeros(1)})


def test_classifier_without_temperature_keeps_its_id_when_saved(tmp_path):
    model = build_random_classifier()
    save_model(model, tmp_path)
    assert open_classifier(tmp_path).id == model.id
