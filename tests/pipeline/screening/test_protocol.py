import pytest

from pipeline.core.errors import ConfigError
from pipeline.models.registry import open_model
from pipeline.screening.protocol import PlaneProtocol, StructureRequirement, resolve_protocol
from tests.support.classifiers import BUNDLED_DETECTORS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "title: x\nstructures:\n  LV: {least_scor: 0.5}",
            r"p.yaml: unknown key structures.LV.least_scor; .* is least_score",
        ),
        # A Python field name is not a second spelling of its YAML key.
        ("title: x\nstructures:\n  LV: {min_score: 0.5}", r"unknown key structures.LV.min_score; .* is least_score"),
        ("title: x\nstructures:\n  LV:\nmin_quality: 0.5", r"unknown key min_quality; .* is least_quality"),
        ("title: x\nstructures:\n  LV: {least_score: 30}", "least_score: Input should be less than 1"),
        ("title: x\nstructures:\n  palate:", "needs palate, but the model detects LA"),
    ],
)
def test_invalid_protocol_is_rejected(text, message, phantom, tmp_path):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        resolve_protocol(str(tmp_path / "p.yaml"), phantom.manifest)


def test_unknown_protocol_name_lists_bundled_names(phantom):
    with pytest.raises(ConfigError, match=r"no protocol heart: .* fetal-heart, first-trimester, four-chamber"):
        resolve_protocol("heart", phantom.manifest)


def test_each_bundled_model_resolves_to_its_protocol():
    protocol_names = {"phantom": "four-chamber"}
    for name in BUNDLED_DETECTORS:
        manifest = open_model(name).manifest
        assert resolve_protocol(None, manifest) == resolve_protocol(protocol_names.get(name, name), manifest)


def test_fallback_protocol_requires_common_structures(phantom):
    template = phantom.manifest.structures[0]
    presences = {"common": 0.5, "rare": 0.49, "unknown": None}
    structures = [template.model_copy(update={"name": name, "presence": value}) for name, value in presences.items()]
    manifest = phantom.manifest.model_copy(update={"structures": tuple(structures)})
    assert list(resolve_protocol(None, manifest).structures) == ["common", "unknown"]


def test_protocol_dumps_yaml_keys_in_stored_order():
    protocol = PlaneProtocol(title="x", structures={"LV": StructureRequirement(display_name="ventricle")})
    assert protocol.model_dump_json() == (
        '{"title":"x","structures":{"LV":{"called":"ventricle","least_score":0.3,"count":1}},'
        '"least_quality":0.5,"least_agreement":0.6,"most_layout_deviation":4.0}'
    )


def test_get_requirement_ignores_spelling_of_class_name():
    protocol = PlaneProtocol(title="x", structures={"nasal bone": StructureRequirement(min_score=0.2)})
    assert protocol.get_requirement("Nasal_Bone").min_score == 0.2
    assert protocol.get_requirement("palate") is None


def test_count_above_the_model_limit_is_rejected(phantom, tmp_path):
    (tmp_path / "ribs.yaml").write_text("title: Ribs\nstructures: {r: {count: 3}}")
    with pytest.raises(ConfigError, match="the count of R is 3, but the model detects at most 2"):
        resolve_protocol(tmp_path / "ribs.yaml", phantom.manifest)
