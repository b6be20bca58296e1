import os
import stat

import pytest

from pipeline.storage.paths import write_bytes


@pytest.mark.parametrize("umask", [0o022, 0o000, 0o077])
@pytest.mark.parametrize(
    ("parent_mode", "expected_directory_mode", "expected_file_mode"),
    [
        (0o755, 0o700, 0o600),
        (0o700, 0o700, 0o600),
        (0o1777, 0o700, 0o600),
        (0o750, 0o750, 0o640),
        (0o775, 0o770, 0o660),
        (0o2770, 0o2770, 0o660),
    ],
    ids=oct,
)
def test_new_files_are_open_only_to_a_group_that_shares_the_directory(
    umask, parent_mode, expected_directory_mode, expected_file_mode, tmp_path
):
    tmp_path.chmod(parent_mode)
    path = tmp_path / "report" / "pictures" / "a.jpg"
    previous_umask = os.umask(umask)
    try:
        write_bytes(path, b"pixels")
    finally:
        os.umask(previous_umask)
    modes = [stat.S_IMODE(item.stat().st_mode) for item in (tmp_path, path.parent.parent, path.parent, path)]
    assert modes == [parent_mode, expected_directory_mode, expected_directory_mode, expected_file_mode]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to assign another group")
def test_access_goes_to_the_group_of_the_directory(tmp_path):
    os.chown(tmp_path, -1, 4242)
    tmp_path.chmod(0o750)
    write_bytes(tmp_path / "salt", b"secret")
    assert (tmp_path / "salt").stat().st_gid == 4242
