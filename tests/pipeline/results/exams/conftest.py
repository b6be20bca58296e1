import functools

import pytest

from tests.support.exams import store_images


@pytest.fixture
def run_audit(tmp_path):
    """`store_images` with the input `in` and the results `out`."""
    return functools.partial(store_images, tmp_path / "in", tmp_path / "out")
