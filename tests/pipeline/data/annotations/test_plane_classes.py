"""Reading `plane_labels.csv`."""

import pytest

from pipeline.core.errors import DataError
from pipeline.data.annotations.plane_classes import read_plane_classes
from pipeline.data.annotations.types import InvalidAnnotationsError


def test_spreadsheet_export_is_read_with_canonical_plane_names(tmp_path):
    path = tmp_path / "plane_labels.csv"
    lines = ["Audit of May", "", "Patient;Plane;File name", r"1;Four Chamber;may\a.png", ";;", "2; FEMUR ;b.png"]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert read_plane_classes(path) == {"may/a.png": "four-chamber", "b.png": "femur"}


def test_every_invalid_row_is_listed(tmp_path):
    path = tmp_path / "plane_labels.csv"
    path.write_text("file_name,plane\na.png,brain\n,femur\nb.png,femur\nb.png,cervix\n")
    with pytest.raises(InvalidAnnotationsError) as raised:
        read_plane_classes(path)
    unknown_plane, empty_name, contradiction = raised.value.details
    assert "line 2: plane is 'brain' for a.png; write one of mid-sagittal, " in unknown_plane
    assert "line 3: file_name is empty" in empty_name
    assert "line 5: b.png is listed as both femur and cervix" in contradiction


@pytest.mark.parametrize(
    ("content", "message"), [("file_name,standard\na.png,1", "file_name and plane"), ("file_name,plane", "no images")]
)
def test_file_without_plane_column_or_rows_is_refused(tmp_path, content, message):
    path = tmp_path / "plane_labels.csv"
    path.write_text(content)
    with pytest.raises(DataError, match=message):
        read_plane_classes(path)
