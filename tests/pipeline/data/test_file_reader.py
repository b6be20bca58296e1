import datetime
import os
from contextlib import closing

import numpy as np
import pytest

from pipeline.core.errors import ErrorCode, InputError, UnsupportedInputError
from pipeline.data.reader import FileReader, build_error_result, compute_file_digest, describe_frame
from pipeline.data.sources import InputFile, LocalSource, create_input_source
from tests.support import scans
from tests.support.speckle import generate_speckle

FRAME_LEVELS = [50, 50, 100, 50, 200, 50]
CLIP = np.stack([generate_speckle((96, 96), level) for level in FRAME_LEVELS])


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "clip.dcm").write_bytes(scans.encode_dicom(CLIP))
    with closing(FileReader(LocalSource(tmp_path))) as file_reader:
        yield file_reader


def read_frame_levels(reader):
    return [(frame.index, round(frame.brightness, -1)) for frame, _ in iter(reader.read_next_frame, None)]


def test_open_file_selects_all_frames_and_select_frames_restarts(reader):
    result = reader.open_file(InputFile("clip.dcm", signature="v1"))
    assert (result.status, result.signature, result.frame_count, result.frames) == ("ok", "v1", 6, ())
    assert result.date == datetime.date(2026, 3, 4)
    assert read_frame_levels(reader) == list(enumerate(FRAME_LEVELS))
    reader.select_frames([2, 4])
    assert read_frame_levels(reader) == [(2, 100), (4, 200)]


def test_tags_are_read_without_decoding_pixels(reader, tmp_path):
    (tmp_path / "truncated.dcm").write_bytes(scans.encode_dicom(CLIP[:1])[:-100])
    (tmp_path / "still.png").write_bytes(scans.encode_image(CLIP[0]))
    assert reader.read_tags(InputFile("truncated.dcm")) == reader.open_file(InputFile("clip.dcm")).tags
    assert reader.read_tags(InputFile("still.png")).study is None


def test_sample_panes_returns_most_distinct_frames(reader):
    panes = reader.sample_panes(InputFile("clip.dcm"), max_frames=2)
    assert [round(pane.mean()) for pane in panes] == [50, 200]


def test_date_falls_back_to_modification_time(reader, tmp_path):
    (tmp_path / "a.png").write_bytes(scans.encode_image(CLIP[0]))
    timestamp = datetime.datetime(2020, 5, 6, 12).timestamp()
    os.utime(tmp_path / "a.png", (timestamp, timestamp))
    (file,) = create_input_source(tmp_path / "a.png").list_files().files
    assert reader.open_file(file).date == datetime.date(2020, 5, 6)


def test_reader_remains_usable_after_input_error(reader):
    missing_file = InputFile("missing.png")
    with pytest.raises(InputError) as error_info:
        reader.open_file(missing_file)
    result = build_error_result(missing_file, error_info.value)
    assert (result.status, result.error_code) == ("failed", ErrorCode.FILE_UNREADABLE)
    assert result.reason == "cannot open the file: No such file or directory"
    assert reader.open_file(InputFile("clip.dcm")).status == "ok"


def test_digest_identifies_content_after_rename(reader, tmp_path):
    digest = reader.open_file(InputFile("clip.dcm")).digest
    (tmp_path / "clip.dcm").rename(tmp_path / "renamed.dcm")
    assert reader.open_file(InputFile("renamed.dcm")).digest == digest
    with (tmp_path / "renamed.dcm").open("ab") as file:
        file.write(bytes(8))
    assert compute_file_digest(tmp_path / "renamed.dcm") != digest


def test_tiny_saturated_frame_is_a_scan_only_if_it_is_dicom():
    image = np.full((60, 80), 225, np.uint8)
    image[:20, :6] = 150
    assert describe_frame(0, image, is_dicom=True).panes == ((0, 0, 80, 60),)
    with pytest.raises(UnsupportedInputError):
        describe_frame(0, image)
