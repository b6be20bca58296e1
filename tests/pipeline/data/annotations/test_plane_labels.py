import pytest

from pipeline.core.errors import DataError
from pipeline.data.annotations.planes import read_plane_labels


@pytest.mark.parametrize(
    "text",
    [
        "file_name,standard\na.png,1\nb c.png,0\n",
        "\ufeffFile Name;Standard\r\na.png;Yes\r\nb c.png;no\r\n;\r\n",
        'Audit, March\n\nnote\tstandard\tfile_name\n"x\ty"\tTRUE\ta.png\n\tFALSE\t b c.png \n',
        "sep=;\rfile_name;standard;\ra.png;1,0;\rb c.png;0,0;\r",
    ],
)
def test_spreadsheet_csv_dialects_are_parsed(text, tmp_path):
    (tmp_path / "planes.csv").write_bytes(text.encode())
    assert read_plane_labels(tmp_path / "planes.csv") == {"a.png": True, "b c.png": False}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"file_name,standard\na.png,maybe", "line 2: standard is 'maybe'"),
        (b"file_name,standard\na.png,-1", "line 2: standard is '-1'"),
        (b"file_name,standard\na.png,1\na.png,0", "line 3: a.png is listed as both"),
        (b"a.png,1", "needs a header"),
        ("file_name,standard\né.png,1".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_ambiguous_plane_labels_are_rejected(content, expected_message, tmp_path):
    (tmp_path / "planes.csv").write_bytes(content)
    with pytest.raises(DataError, match=expected_message):
        read_plane_labels(tmp_path / "planes.csv")
