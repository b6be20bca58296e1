import pickle

import pytest

from pipeline.core.errors import (
    ConfigError,
    DataError,
    ErrorCode,
    InputError,
    StorageError,
    create_internal_input_error,
    get_public_message,
)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConfigError("unknown key modle"), "unknown key modle"),
        (StorageError("cannot read /SECRET", public_message="cannot read the input"), "cannot read the input"),
        (DataError("SECRET.png has no label"), "error invalid_data, whose message names the site's files"),
        (KeyError("SECRET"), "an unexpected KeyError"),
    ],
)
def test_public_message_omits_site_data(error, expected):
    assert get_public_message(error) == expected


def test_pickling_keeps_type_code_and_details():
    error = StorageError("a", public_message="b", code=ErrorCode.LOCK_HELD, details=["c"])
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is StorageError
    assert (str(restored), restored.public_message, restored.code) == ("a\n  c", "b", ErrorCode.LOCK_HELD)


def test_internal_error_keeps_the_traceback_out_of_its_message():
    with pytest.raises(ValueError, match="SECRET") as caught:
        int("SECRET")
    restored = pickle.loads(pickle.dumps(create_internal_input_error("decoding", caught.value)))
    assert isinstance(restored, InputError)
    assert str(restored) == "decoding failed with ValueError"
    assert 'int("SECRET")' in restored.__notes__[0]
