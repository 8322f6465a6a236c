"""Whether a file's times can show that it has not changed. Any process."""

import contextlib
import functools
import os
import sys

import psutil


@functools.cache
def follow_writes(device: int) -> bool:
    """Windows' `stat` has no time of change. In memory, a write through a map moves no time."""
    if sys.platform == "win32":
        return False
    for mount in psutil.disk_partitions(all=True):
        with contextlib.suppress(OSError):
            if mount.fstype in ("tmpfs", "ramfs") and os.stat(mount.mountpoint).st_dev == device:
                return False
    return True
