"""Reading the labels of an evaluation, and matching them to screened files."""

import json

import pytest

from pipeline.core.errors import DataError
from pipeline.data.annotations.filename_matching import match_file_names
from pipeline.data.annotations.loading import read_annotations


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image_id": 9}, "image_id 9"),
        ({"category_id": 9}, "category_id 9"),
        ({"bbox": [1, 2, 0, 4]}, "no area"),
        ({"bbox": [1, 2, float("nan"), 4]}, r"annotations\[0\].bbox\[2\]"),
    ],
)
def test_invalid_coco_annotation_is_named_in_error(overrides, message, tmp_path):
    coco = {
        "images": [{"id": 0, "file_name": "a.png", "width": 99, "height": 50}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 70, "bbox": [1, 2, 10, 20]} | overrides],
        "categories": [{"id": 70, "name": "NT"}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    with pytest.raises(DataError, match=message):
        read_annotations(tmp_path / "boxes.json")


def test_file_names_match_across_directory_prefixes_and_unicode_forms():
    names = ["images/a.png", "b.png", "\u00e9.png", "none.png"]
    sources = ["a.png", "x/b.png", "e\u0301.png"]
    assert match_file_names(names, sources) == {
        "images/a.png": "a.png",
        "b.png": "x/b.png",
        "\u00e9.png": "e\u0301.png",
    }


@pytest.mark.parametrize(("names", "sources"), [(["a"], ["x/a", "y/a"]), (["x/a", "y/a"], ["a"])])
def test_ambiguous_file_name_is_rejected(names, sources):
    with pytest.raises(DataError, match="could be x/a or y/a"):
        match_file_names(names, sources)
