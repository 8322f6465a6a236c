"""Private offsets for the files that a dataset opened before the fork.

Forks share each open file's offset, so two workers reading one zip or npz file would move each
other's position. `record` runs before the fork, and `reopen` in each worker.
"""

import contextlib
import os
import stat
import sys
from typing import NamedTuple

from stoker.system import host

if sys.platform != "win32":
    import fcntl


class OpenFile(NamedTuple):
    descriptor: int
    flags: int
    offset: int
    identity: tuple[int, int]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def record() -> list[OpenFile]:
    """List the open read-only regular files. Writable files stay shared, as their users expect."""
    if sys.platform == "win32":
        return []
    try:
        descriptors = [int(name) for name in os.listdir("/dev/fd")]
    except OSError:
        return []
    files = []
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if flags & (os.O_WRONLY | os.O_RDWR) == 0:
                    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                    files.append(OpenFile(descriptor, flags, offset, _identity(status)))
    return files


def reopen(files: list[OpenFile]) -> None:
    """Give each file a private offset. A file that cannot be opened again is left as it is."""
    for file in files:
        with contextlib.suppress(OSError):
            if _identity(os.fstat(file.descriptor)) != file.identity:
                continue
            fresh = os.open(host.path_of(file.descriptor), file.flags & ~os.O_NOFOLLOW)
            try:
                if _identity(os.fstat(fresh)) == file.identity:
                    os.lseek(fresh, file.offset, os.SEEK_SET)
                    os.dup2(fresh, file.descriptor, os.get_inheritable(file.descriptor))
            finally:
                os.close(fresh)
