import os
import pickle
import uuid
from contextlib import closing

import numpy as np
import pytest

from pipeline.core.errors import DataError, ErrorCode, InputError, StorageError
from pipeline.data.reader import FileReader, build_error_result
from pipeline.data.sources import InputFile, LocalSource, create_input_source
from tests.support import scans
from tests.support.s3_server import upload_files

IMAGE = np.zeros((8, 8), np.uint8)
PNG = scans.encode_image(IMAGE)


def get_file_status(reader, file):
    if file.error is not None:
        return build_error_result(file, file.error).status
    try:
        return reader.open_file(file).status
    except InputError as error:
        return build_error_result(file, error).status


def test_every_directory_entry_gets_exactly_one_status(tmp_path):
    (tmp_path / "día 1").mkdir()
    (tmp_path / "results").mkdir()
    for name in ("día 1/a b.PNG", "._a.png", "results/x.png", "b.png.part", os.fsdecode(b"caf\xe9.png")):
        (tmp_path / name).write_bytes(PNG)
    for name in ("IM000001", "IM000002"):
        (tmp_path / name).write_bytes(scans.encode_dicom(IMAGE[None]))
    for name in ("Thumbs.db", "README"):
        (tmp_path / name).write_text("x")
    (tmp_path / "día 1" / "loop").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "día 1")
    (tmp_path / "dangling.png").symlink_to(tmp_path / "missing")
    os.mkfifo(tmp_path / "pipe.png")

    listing = create_input_source(tmp_path).list_files(exclude=tmp_path / "results")
    with closing(FileReader(listing.source)) as reader:
        statuses = [(file.source, get_file_status(reader, file)) for file in listing.files]

    assert listing.is_directory
    assert sorted(statuses) == [
        ("._a.png", "skipped"),
        ("IM000001", "ok"),
        ("IM000002", "ok"),
        ("README", "skipped"),
        ("Thumbs.db", "skipped"),
        ("alias", "skipped"),
        ("b.png.part", "skipped"),
        ("caf\\xe9.png", "ok"),
        ("dangling.png", "failed"),
        ("día 1/a b.PNG", "ok"),
        ("día 1/loop", "skipped"),
        ("pipe.png", "skipped"),
    ]


def test_link_to_ancestor_of_input_is_not_followed(tmp_path):
    (tmp_path / "outside.png").write_bytes(PNG)
    (tmp_path / "input").mkdir()
    (tmp_path / "input" / "parent").symlink_to(tmp_path)
    (file,) = create_input_source(tmp_path / "input").list_files().files
    assert (file.name, file.error.code) == ("parent", ErrorCode.UNSUPPORTED_FILE)


def test_single_file_is_listed_relative_to_its_parent(tmp_path):
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(PNG)
    listing = create_input_source(tmp_path / "a.png").list_files()
    assert not listing.is_directory
    assert listing.source.address == str(tmp_path.resolve())
    assert [(file.name, file.size_bytes) for file in listing.files] == [("a.png", len(PNG))]


def test_signature_changes_with_content(tmp_path):
    signatures = []
    for content in (PNG, PNG + b"\0"):
        (tmp_path / "a.png").write_bytes(content)
        signatures.append(create_input_source(tmp_path).list_files().files[0].signature)
    assert signatures[0] != signatures[1]


def test_listing_survives_pickling(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "dangling.png").symlink_to(tmp_path / "missing")
    listing = pickle.loads(pickle.dumps(create_input_source(tmp_path).list_files()))
    readable_file, dangling_link = listing.files
    assert isinstance(listing.source, LocalSource)
    assert (listing.source.is_remote, listing.source.outage_timeout_s) == (False, 0)
    assert PNG.startswith(listing.source.read_header(readable_file))
    assert dangling_link.error.code == ErrorCode.FILE_UNREADABLE


def test_missing_input_raises_storage_error(tmp_path):
    with pytest.raises(StorageError, match="cannot read the input"):
        create_input_source(tmp_path / "missing").list_files()


def test_directory_without_supported_files_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("x")
    with pytest.raises(DataError, match="no images, videos or DICOM files"):
        create_input_source(tmp_path).list_files().require_supported_files()


def test_file_without_suffix_counts_as_supported_by_its_header(tmp_path):
    (tmp_path / "IM000001").write_bytes(scans.encode_dicom(IMAGE[None]))
    create_input_source(tmp_path).list_files().require_supported_files()


@pytest.mark.slow
def test_s3_source_gives_same_statuses_and_deletes_its_downloads(s3_server):
    directory = s3_server.get_location(uuid.uuid4().hex)
    contents = dict.fromkeys(("a.png", ".cache/a.png", "b.png.part", "results/x.png", "deleted.png"), PNG)
    contents |= {"day/IM000001": scans.encode_dicom(IMAGE[None]), "README": b"x", "empty": b""}
    upload_files(directory, contents)
    listing = create_input_source(directory).list_files(exclude=directory / "results")
    (directory / "deleted.png").unlink()
    source = pickle.loads(pickle.dumps(listing.source))

    with closing(FileReader(source)) as reader:
        statuses = {file.source: get_file_status(reader, file) for file in listing.files}
    with source.open_file(InputFile("a.png", len(PNG))) as local_path:
        assert local_path.read_bytes() == PNG

    assert source.is_remote
    assert not local_path.exists()
    assert statuses == {
        ".cache/a.png": "skipped",
        "README": "skipped",
        "a.png": "ok",
        "b.png.part": "skipped",
        "day/IM000001": "ok",
        "deleted.png": "failed",
        "empty": "failed",
    }
