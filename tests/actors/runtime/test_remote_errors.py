import pickle

import pytest

from actors.runtime.remote_errors import capture_errors, unwrap_result
from pipeline.core.errors import DataError, ErrorCode, UnsupportedInputError, WorkerError, get_public_message


@capture_errors("detection")
def raise_error(error):
    raise error


def call_remotely(error):
    return unwrap_result(pickle.loads(pickle.dumps(raise_error(error))))


def test_project_error_keeps_its_type_and_code():
    with pytest.raises(UnsupportedInputError, match="not an image") as caught:
        call_remotely(UnsupportedInputError("not an image"))
    assert caught.value.code == ErrorCode.UNSUPPORTED_FILE


def test_private_message_stays_private():
    with pytest.raises(DataError) as caught:
        call_remotely(DataError("cannot load SECRET"))
    assert "SECRET" not in get_public_message(caught.value)


def test_unexpected_exception_becomes_a_worker_error_without_its_text():
    with pytest.raises(WorkerError) as caught:
        call_remotely(RuntimeError("SECRET"))
    assert caught.value.public_message == "detection failed with RuntimeError; see the site's log"
    assert "in raise_error" in caught.value.__notes__[0]
    assert "RuntimeError: SECRET" in caught.value.__notes__[0]
