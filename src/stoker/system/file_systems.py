"""The file systems whose `stat` results can be trusted to reveal a change. Any process.

On these, the kernel itself numbers the inodes, and sets a file's change time at every change. Any
other may invent both. FUSE mounts of object stores number files anew at each mount, a file server
has its own clock, images such as squashfs have fixed times, tmpfs and ZFS do not record a write
through a memory map when it happens, and overlayfs may lie over any of those.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from stoker.system.libc import libc

_TRUSTED = {0xEF53: "ext4", 0x58465342: "xfs", 0x9123683E: "btrfs", 0xF2F52010: "f2fs"}
"""The trusted file systems' names, keyed by the magic number that `statfs` returns."""
_START_WRITEBACK = 3  # SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE
_MAX_HELD = 64
_untrusted_devices: set[int] = set()
"""Only refusals are remembered, since a later mount can get the same device number."""


class _Statfs(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_ulong),
        ("sizes", ctypes.c_ulong * 6),
        ("fsid", ctypes.c_uint32 * 2),
        ("rest", ctypes.c_ulong * 16),
    )


def trusted_mount(file: int | str, status: os.stat_result) -> str | None:
    """Name the mounted file system of a descriptor or path, or return None if it is not trusted."""
    if sys.platform != "linux" or status.st_dev in _untrusted_devices:
        return None
    found = _Statfs()
    if isinstance(file, int):
        failed = libc().fstatfs(file, ctypes.byref(found))
    else:
        failed = libc().statfs(os.fsencode(file), ctypes.byref(found))
    if failed:
        return None
    if (kind := _TRUSTED.get(found.type)) is None:
        _untrusted_devices.add(status.st_dev)
        return None
    return f"{kind} {status.st_dev} {bytes(found.fsid).hex()}"


@functools.cache
def _sync_file_range() -> Any:
    function = libc().sync_file_range
    function.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return function


def expose_writes(descriptor: int) -> bool:
    """Make the next write to a file on a trusted mount move its times. Return False on failure.

    A write through a memory map moves them only if its page was clean. This call starts the
    writeback of any dirty pages, which makes them clean, and does not wait for the disk.
    """
    return not _sync_file_range()(descriptor, 0, 0, _START_WRITEBACK)


class HeldFile:
    """A descriptor that keeps a file readable even if it is deleted or replaced."""

    descriptors: ClassVar[set[int]] = set()

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.descriptors.add(descriptor)

    def read(self) -> bytes:
        """Read the whole file, without moving the offset shared with the original descriptor."""
        data, size = b"", os.fstat(self.descriptor).st_size
        while more := os.pread(self.descriptor, size - len(data), len(data)):
            data += more
        return data

    def __del__(self, _close: Callable[[int], None] = os.close) -> None:
        self.descriptors.discard(self.descriptor)
        _close(self.descriptor)


def hold(file: int | str) -> HeldFile | None:
    """Duplicate a descriptor, or open a path. Return None on failure, or if too many are held."""
    if len(HeldFile.descriptors) >= _MAX_HELD:
        return None
    try:
        return HeldFile(os.dup(file) if isinstance(file, int) else os.open(file, os.O_RDONLY))
    except OSError:
        return None


def is_kernel_file(path: str) -> bool:
    """Return whether an absolute path names a device, or a file that the kernel generates."""
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")
