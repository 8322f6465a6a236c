"""Files and their mappings, on Linux and macOS. Any process."""

import ctypes
import mmap
import os
import tempfile
from multiprocessing import reduction
from typing import Any

from stoker import system
from stoker.system.libc import HUGE_PAGE, MAP_FAILED, libc

close, duplicate, resize = os.close, os.dup, os.ftruncate
unmap = libc().munmap


def from_python(descriptor: int) -> int:
    """Duplicate a descriptor such as `os.open` returns."""
    return os.dup(descriptor)


def to_python(descriptor: int) -> int:
    """Return a duplicate that the `os` module can use and close."""
    return os.dup(descriptor)


def keep_from_children(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)


def ticket(descriptor: int) -> Any:
    """Wrap a descriptor for a new process's pickle. `detach` returns a duplicate there."""
    return reduction.DupFd(descriptor)


def create(size: int, *, as_file: bool) -> int:
    """Create unnamed memory. With `as_file`, it can be resized, locked and written as a stream."""
    descriptor = system.host.memory_file()
    if descriptor < 0:
        # Allocate the blocks now, because on a full disk a write to a mapped hole gets SIGBUS.
        with tempfile.TemporaryFile() as file:
            for start in range(0, size, HUGE_PAGE):
                file.write(bytes(min(HUGE_PAGE, size - start)))
            file.seek(0)
            return os.dup(file.fileno())
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def open_path(path: str) -> int:
    """Open a file. If it is missing, create it so that only this user can access it."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def size_of(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def write(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def read_into(descriptor: int, view: memoryview, offset: int) -> None:
    while view and (count := os.preadv(descriptor, [view], offset)):
        view, offset = view[count:], offset + count


def map_pages(descriptor: int, size: int, *, private: bool, touch: bool) -> int:
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    if touch:
        flags |= getattr(mmap, "MAP_POPULATE", 0)
    if (address := system.host.map_file(descriptor, size, flags)) == MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return address
