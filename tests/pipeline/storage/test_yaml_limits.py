import pytest

from pipeline.core.errors import ConfigError
from pipeline.data.annotations.loading import read_annotations
from pipeline.models.detectron2.checkpoint import read_config
from pipeline.screening.protocol import PlaneProtocol
from pipeline.storage.yaml_loader import load_yaml

NESTED_LISTS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
NESTED_MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12))
DOCUMENTS = {
    "key": (NESTED_LISTS + "? *a12\n: 1", "limit of 20,000 values"),
    "value": (NESTED_LISTS + "names: *a12", "limit of 20,000 values"),
    "merge": (NESTED_MERGES, "limit of 20,000 values"),
    "long scalar": (f"a: &a {'x' * 10_000}\nnames: [{'*a, ' * 1000}]", "limit of 20,000 values"),
    "cycle": ("names: &a [*a]", "its own parent"),
    "depth": ("- " * 5000, "nested too deeply|recursion"),
}


@pytest.mark.parametrize("read_file", [read_annotations, read_config, lambda path: load_yaml(path, PlaneProtocol)])
@pytest.mark.parametrize("document", DOCUMENTS)
def test_unbounded_yaml_is_rejected(document, read_file, tmp_path):
    text, expected_message = DOCUMENTS[document]
    (tmp_path / "data.yaml").write_text(text)
    with pytest.raises(ConfigError, match=expected_message):
        read_file(tmp_path / "data.yaml")


def test_error_names_a_no_break_space_after_a_key(tmp_path):
    (tmp_path / "data.yaml").write_bytes("path:\xa0.\nnames: [NT]".encode())
    with pytest.raises(ConfigError, match="no-break space"):
        read_annotations(tmp_path / "data.yaml")


def test_ordinary_aliases_are_expanded(tmp_path):
    (tmp_path / "config.yaml").write_text("A: &a {X: 1}\nB: {<<: *a, Y: 2}")
    assert read_config(tmp_path / "config.yaml") == {"A.X": 1, "B.X": 1, "B.Y": 2}


def test_multiplying_detectron2_bases_are_rejected(tmp_path):
    for index in range(9):
        (tmp_path / f"{index}.yaml").write_text(f"_BASE_: [{f'{index + 1}.yaml, ' * 9}]")
    (tmp_path / "9.yaml").write_text("A: 1")
    with pytest.raises(ConfigError, match="over 32 files"):
        read_config(tmp_path / "0.yaml")
