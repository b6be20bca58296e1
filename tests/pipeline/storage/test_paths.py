import pytest

from pipeline.core.errors import ConfigError, ErrorCode, StorageError
from pipeline.storage.lock import acquire_write_lock
from pipeline.storage.paths import (
    list_names,
    open_for_reading,
    open_local_copy,
    parse_location,
    read_bytes,
    remove_file,
    translate_io_errors,
    write_bytes,
)
from pipeline.storage.s3 import retry_s3_request


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def directory(request, tmp_path):
    if request.param == "local":
        return tmp_path / "directory"
    return request.getfixturevalue("s3_server").get_location(tmp_path.name)


def test_file_operations_behave_alike_on_disk_and_s3(directory):
    assert list_names(directory) == []
    write_bytes(directory / "b", b"first")
    write_bytes(directory / "b", b"second")
    write_bytes(directory / "a" / "nested", b"third", overwrite=False)
    with pytest.raises(FileExistsError):
        write_bytes(directory / "b", b"fourth", overwrite=False)
    assert list_names(directory) == ["a", "b"]
    assert read_bytes(directory / "b") == b"second"
    with open_for_reading(directory / "b") as stream:
        stream.seek(3)
        assert stream.read(2) == b"on"
    with open_local_copy(directory) as local_directory:
        assert (local_directory / "a" / "nested").read_bytes() == b"third"
    remove_file(directory / "b")
    remove_file(directory / "b")
    assert list_names(directory) == ["a"]


def test_second_writer_is_refused_until_the_lock_is_released(directory):
    with acquire_write_lock(directory) as lock:
        with pytest.raises(StorageError) as caught, acquire_write_lock(directory):
            pass
        assert caught.value.code == ErrorCode.LOCK_HELD
        lock.verify()
    with acquire_write_lock(directory) as lock:
        lock.verify()


@pytest.mark.parametrize("address", ["https://host/path", "s3://", "s3:///path"])
def test_unsupported_address_is_rejected(address):
    with pytest.raises(ConfigError, match="neither a local path nor an s3"):
        parse_location(address)


def test_io_error_keeps_the_path_out_of_the_public_message(tmp_path):
    path = tmp_path / "SECRET"
    with pytest.raises(StorageError) as caught, translate_io_errors(path, "read the input"):
        read_bytes(path)
    assert str(caught.value) == f"cannot read the input {path}: No such file or directory"
    assert caught.value.public_message == "cannot read the input: No such file or directory"
    assert isinstance(caught.value.__cause__, FileNotFoundError)


def test_only_outages_are_retried():
    errors = [PermissionError(), ConnectionError()]

    def send_request():
        raise errors.pop()

    with pytest.raises(PermissionError):
        retry_s3_request(send_request)
    assert not errors
