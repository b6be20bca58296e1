"""Inputs, labels and results on a real S3 server."""

import threading
import uuid

import pyarrow.dataset
import pytest

from pipeline.core.errors import ErrorCode, StorageError
from pipeline.data.annotations.loading import open_local_annotations
from pipeline.data.sources import create_input_source
from pipeline.results.exams import read_exams
from pipeline.results.report.site import write_site_report
from pipeline.results.run import open_run
from pipeline.results.store import ResultStore
from pipeline.storage import lock
from pipeline.storage.paths import parse_location, read_bytes
from pipeline.training.dataset import load_detection_dataset
from tests.support.exams import GROWTH_PLANES, make_exam, store_images
from tests.support.identified_scans import encode_scan, get_content_id
from tests.support.s3_server import upload_files
from tests.support.screening import FAKE_CONFIG, screen_with_fake_detector

pytestmark = pytest.mark.slow


@pytest.fixture
def prefix(bucket):
    return parse_location(f"{bucket}/{uuid.uuid4().hex}")


def upload_images(directory, content_ids_by_name):
    upload_files(directory, {name: encode_scan(content_id) for name, content_id in content_ids_by_name.items()})


def read_content_ids(output_directory):
    table = pyarrow.dataset.dataset((output_directory / "detections").path, filesystem=output_directory.fs).to_table()
    return sorted((row["source"], get_content_id(row["x1"])) for row in table.to_pylist())


def test_rerun_screens_only_changed_objects_and_report_reads_them(prefix):
    input_directory = prefix / "in"
    output_directory = input_directory / "out"
    upload_images(input_directory, {"a b+é[1]*.png": 1, "day/IM01": 2, "changed.png": 3})
    upload_files(prefix, {"in/readme.txt": b"x", "in-other/x.png": b"x"})
    assert screen_with_fake_detector(input_directory, output_directory).skipped.total() == 1

    upload_images(input_directory, {"changed.png": 30})
    counts = screen_with_fake_detector(input_directory, output_directory)
    assert (counts.screened, counts.unchanged, counts.failed.total()) == (1, 3, 0)
    content_ids = [(source.partition("#")[0], content_id) for source, content_id in read_content_ids(output_directory)]
    assert content_ids == [("a b+é[1]*.png", 1), ("changed.png", 30), ("changed.png", 3), ("day/IM01", 2)]

    index_path = write_site_report(ResultStore(output_directory), "site")
    assert len(list((index_path.parent / "pictures").iterdir())) == 3


def test_exam_of_two_runs_is_one_row(prefix, tmp_path):
    images = make_exam("1.1", GROWTH_PLANES)
    store_images(tmp_path, prefix, images[:1], exam_type="growth")
    run = store_images(tmp_path, prefix, images)

    stored_rows = pyarrow.dataset.dataset((prefix / "exams").path, filesystem=prefix.fs).to_table().to_pylist()
    assert [(row["exam_type"], row["status"]) for row in stored_rows] == [("growth", "complete")]
    assert stored_rows == read_exams(run.store).to_pylist()


def test_single_object_is_a_valid_input(prefix):
    upload_images(prefix / "in", {"a.png": 1, "a.png.bak": 2})
    screen_with_fake_detector(parse_location(str(prefix / "in" / "a.png")), prefix / "out")
    assert read_content_ids(prefix / "out") == [("a.png", 1)]


def test_paginated_listing_is_complete(prefix):
    names = [f"{index:04}.png" for index in range(1100)]
    upload_files(prefix, dict.fromkeys(names, b"x"))
    assert [file.source for file in create_input_source(prefix).list_files().files] == names


def test_labeled_dataset_is_downloaded_to_a_temporary_directory(prefix, synthetic_dataset):
    prefix.fs.put(f"{synthetic_dataset}/", prefix.path, recursive=True)
    with open_local_annotations(prefix / "boxes.json", with_images=True) as path:
        assert len(load_detection_dataset(path)) == 8
    assert not path.exists()


@pytest.mark.parametrize(
    ("variables", "address", "expected_cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "s3://site/in", "S3 rejected the credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "s3://site/in", "no S3 credentials were found"),
        ({}, "s3://no-such-bucket/in", "not found"),
    ],
)
def test_access_error_is_reported_instead_of_an_empty_listing(
    variables, address, expected_cause, bucket, monkeypatch, tmp_path
):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "missing"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError) as caught:
        screen_with_fake_detector(parse_location(address), tmp_path / "out")
    assert caught.value.public_message == f"cannot read the input: {expected_cause}"


def test_live_lease_rejects_a_second_run_and_expired_lease_fences_its_holder(prefix, monkeypatch):
    upload_images(prefix / "in", {"a.png": 1})
    monkeypatch.setattr(lock, "_HEARTBEAT_INTERVAL_S", 0.3)
    with open_run(prefix / "in", prefix / "out", FAKE_CONFIG), pytest.raises(StorageError, match="another run"):
        screen_with_fake_detector(prefix / "in", prefix / "out")

    def take_over_lease(_):
        screen_with_fake_detector(prefix / "in", prefix / "out")

    monkeypatch.setattr(lock, "_HEARTBEAT_INTERVAL_S", 600)
    monkeypatch.setattr(lock, "_LEASE_TIMEOUT_S", 1)
    with pytest.raises(StorageError, match="another run"):
        screen_with_fake_detector(prefix / "in", prefix / "out", on_result=take_over_lease)
    assert read_content_ids(prefix / "out") == [("a.png", 1)]


@pytest.mark.parametrize("delayed_call", ["upload", "detections", "images"])
def test_write_that_lands_after_a_takeover_changes_no_result(delayed_call, prefix, monkeypatch):
    output_directory = prefix / "out"
    upload_images(prefix / "in", {"a.png": 1})
    monkeypatch.setattr(lock, "_HEARTBEAT_INTERVAL_S", 600)
    monkeypatch.setattr(lock, "_LEASE_TIMEOUT_S", 0)
    function_name = "write_bytes" if delayed_call == "upload" else "_copy_object"
    send_request = getattr(lock, function_name)
    expected_files = {}

    def read_part_files():
        return output_directory.fs.cat(f"{output_directory.path}/*/part-*")

    def send_after_takeover(path, argument, **options):
        is_delayed = argument.startswith(b"PAR1") if delayed_call == "upload" else argument.parent.name == delayed_call
        if is_delayed:
            monkeypatch.setattr(lock, function_name, send_request)
            upload_images(prefix / "in", {"a.png": 2})
            screen_with_fake_detector(prefix / "in", output_directory)
            expected_files.update(read_part_files())
        send_request(path, argument, **options)

    monkeypatch.setattr(lock, function_name, send_after_takeover)
    with pytest.raises(StorageError) as caught:
        screen_with_fake_detector(prefix / "in", output_directory)
    assert caught.value.code == ErrorCode.LOCK_HELD
    assert read_part_files() == expected_files
    assert read_content_ids(output_directory) == [("a.png", 2)]


def test_read_returns_one_complete_version_during_concurrent_writes(prefix):
    versions = [b"short", b"somewhat longer"]
    path = prefix / "lease"
    stop_event = threading.Event()

    def rewrite_object():
        while not stop_event.is_set():
            for version in versions:
                path.write_bytes(version)

    path.write_bytes(versions[0])
    writer_thread = threading.Thread(target=rewrite_object)
    writer_thread.start()
    try:
        assert {read_bytes(path) for _ in range(100)} == set(versions)
    finally:
        stop_event.set()
        writer_thread.join()


def test_long_outage_stops_the_run_without_failing_files_and_short_one_is_retried(prefix, s3_server, monkeypatch):
    content_ids_by_name = {f"{index}.png": index for index in range(1, 9)}
    upload_images(prefix / "in", content_ids_by_name)
    monkeypatch.setattr(lock, "_LEASE_TIMEOUT_S", 1)

    def stop_server(result_count):
        if result_count == 4:
            s3_server.stop()

    monkeypatch.setenv("SONOFLEET_S3_OUTAGE_SECONDS", "0")
    with pytest.raises(StorageError, match="the S3 server does not respond") as caught:
        screen_with_fake_detector(prefix / "in", prefix / "out", on_result=stop_server)
    s3_server.start()
    assert caught.value.code == ErrorCode.STORAGE_UNAVAILABLE

    restart_timer = threading.Timer(2, s3_server.start)

    def restart_server(result_count):
        if result_count == 1:
            s3_server.stop()
            restart_timer.start()

    monkeypatch.delenv("SONOFLEET_S3_OUTAGE_SECONDS")
    counts = screen_with_fake_detector(prefix / "in", prefix / "out", on_result=restart_server)
    restart_timer.join()
    assert (counts.unchanged, counts.screened, counts.failed.total()) == (4, 4, 0)
    assert read_content_ids(prefix / "out") == list(content_ids_by_name.items())
