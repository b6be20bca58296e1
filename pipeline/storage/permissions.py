"""The permissions of new local files and directories.

They are closed to other users whatever the umask. They are open to a group only inside a directory that was shared
with that group on purpose: one with the setgid bit, or whose group has access that other users lack.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700


def _get_shared_group_bits(directory_status: os.stat_result) -> int:
    """Return the directory's group permission bits if it is shared with its group, and otherwise 0."""
    mode = directory_status.st_mode
    group_bits = mode & stat.S_IRWXG
    other_bits_as_group = (mode & stat.S_IRWXO) << 3
    is_shared = mode & stat.S_ISGID or group_bits & ~other_bits_as_group
    return group_bits if is_shared else 0


def inherit_group_access(path: Path) -> None:
    """Give a new, private file or directory the group and the group access of its parent, if that is shared."""
    parent_status = path.parent.stat()
    group_bits = _get_shared_group_bits(parent_status)
    if not group_bits:
        return
    status = path.stat()
    if not stat.S_ISDIR(status.st_mode):
        group_bits &= ~stat.S_IXGRP
    # If the user is not in that group, or the file system has no modes, the path stays private.
    with suppress(OSError):
        if status.st_gid != parent_status.st_gid:
            os.chown(path, -1, parent_status.st_gid)
        path.chmod(stat.S_IMODE(status.st_mode) | group_bits)


def create_private_file(path: Path) -> None:
    """Create an empty file under these rules, unless it exists."""
    with suppress(FileExistsError):
        path.touch(PRIVATE_FILE_MODE, exist_ok=False)
        inherit_group_access(path)


def create_private_directory(directory: Path) -> None:
    """Create a directory and its missing parents under these rules. An existing directory is left as it is."""
    if directory.is_dir():
        return
    if not directory.parent.exists():
        create_private_directory(directory.parent)
    directory.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
    inherit_group_access(directory)


def restrict_umask() -> None:
    """Close the files that libraries and child processes create, such as Ray's logs, to other users."""
    os.umask(stat.S_IRWXG | stat.S_IRWXO)
