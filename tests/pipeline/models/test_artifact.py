import json

import pytest

from pipeline.core.errors import ConfigError
from pipeline.models.artifact import (
    CARD_FILENAME,
    CHECKPOINT_DIRECTORY_NAME,
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    save_model,
    validate_output_directory,
)
from pipeline.models.model_card import render_model_card
from pipeline.models.registry import BUNDLED_DIRECTORY, list_bundled_models, open_any_model, open_model


def test_bundled_models_have_bounded_size_credit_accuracy_and_current_card():
    models = {name: open_any_model(name) for name in list_bundled_models()}
    assert set(models) == {"fetal-head", "fetal-heart", "first-trimester", "phantom", "plane-classifier"}
    assert sum(len(model.weights) for model in models.values()) <= 45e6
    for name, model in models.items():
        assert len(model.weights) <= 12e6
        assert model.manifest.credit
        assert model.manifest.accuracy
        card = (BUNDLED_DIRECTORY / name / CARD_FILENAME).read_text("utf-8")
        assert card == render_model_card(model.id, model.manifest)


def test_saved_model_round_trips(phantom, tmp_path):
    save_model(phantom, tmp_path)
    assert open_model(tmp_path) == phantom


@pytest.mark.parametrize(
    ("filename", "corrupt", "expected_message"),
    [
        (WEIGHTS_FILENAME, lambda content: content[:5000], "truncated"),
        (MANIFEST_FILENAME, lambda content: content[:50], "not valid JSON"),
        (
            MANIFEST_FILENAME,
            lambda content: json.dumps(json.loads(content) | {"format_version": 9}).encode(),
            "format 9",
        ),
        (MANIFEST_FILENAME, lambda content: content.replace(b'"credit"', b'"credits"'), "credits"),
        (MANIFEST_FILENAME, lambda content: content.replace(b'"parent"', b'"parent_id"'), "parent_id"),
    ],
)
def test_corrupt_model_directory_raises_with_cause(filename, corrupt, expected_message, phantom, tmp_path):
    save_model(phantom, tmp_path)
    path = tmp_path / filename
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ConfigError, match=expected_message):
        open_model(tmp_path)


def test_output_directory_must_be_empty_unless_save_was_interrupted(phantom, tmp_path):
    validate_output_directory(tmp_path / "missing")
    (tmp_path / WEIGHTS_FILENAME).write_bytes(b"weights")
    with pytest.raises(ConfigError, match="already contains files"):
        validate_output_directory(tmp_path)

    (tmp_path / CHECKPOINT_DIRECTORY_NAME).mkdir()
    validate_output_directory(tmp_path)

    save_model(phantom, tmp_path)
    with pytest.raises(ConfigError, match="already contains files"):
        validate_output_directory(tmp_path)


def test_model_card_escapes_markup(phantom):
    manifest = phantom.manifest.model_copy(update={"credit": "<b>a</b>\n# [x](y)"})
    assert r"\<b\>a\</b\> \# \[x\](y)" in render_model_card("id", manifest)
