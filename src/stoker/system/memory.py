"""Unnamed shared memory: files without a name, and mappings without a descriptor. Any process."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from stoker.sizes import format_size
from stoker.system import forks, host
from stoker.system.errors import explained
from stoker.system.libc import HUGE_PAGE, MAP_FAILED, libc

_PYBUF_WRITE = 0x200
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def bytes_at(address: int, size: int) -> memoryview:
    """Raw memory as a buffer. The caller keeps that memory alive."""
    return _view_of(address, size, _PYBUF_WRITE) if size else memoryview(bytearray())


def _disk_file(size: int) -> int:
    """Its blocks are taken now, since on a full disk a write to a mapped hole is SIGBUS."""
    with tempfile.TemporaryFile() as file:
        for start in range(0, size, HUGE_PAGE):
            file.write(bytes(min(HUGE_PAGE, size - start)))
        file.seek(0)
        return os.dup(file.fileno())


class File:
    """A descriptor that is closed with its last reference, and that a connection can carry."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        forks.register(self)

    @classmethod
    def unnamed(cls, size: int) -> "File":
        """A file that no folder lists, so a crash leaves nothing and /dev/shm sets no limit."""
        with explained(f"get {format_size(size)} of shared memory"):
            descriptor = host.memory_file()
            file = cls(descriptor if descriptor >= 0 else _disk_file(size))
            os.ftruncate(file.descriptor, size)
        return file

    @classmethod
    def duplicate(cls, descriptor: int) -> "File":
        return cls(os.dup(descriptor))

    @classmethod
    def inherited(cls, descriptor: int) -> "File":
        """One that this program was started with, and that its own children are not to get."""
        os.set_inheritable(descriptor, False)
        return cls(descriptor)

    def replace(self, descriptor: int) -> None:
        """Have that descriptor lead to this file."""
        os.dup2(self.descriptor, descriptor)

    def write(self, address: int, size: int, offset: int) -> None:
        """Copy memory into the file. Unlike a copy into a mapping, this faults no page in."""
        with explained(f"fill {format_size(size)} of shared memory"):
            write_at(self.descriptor, bytes_at(address, size), offset)

    def read(self, size: int) -> bytes:
        return os.pread(self.descriptor, size, 0)

    def detach(self) -> int:
        descriptor, self.descriptor = self.descriptor, -1
        return descriptor

    def close(self, _close: Callable[[int], None] = os.close) -> None:
        if (descriptor := self.detach()) >= 0:
            _close(descriptor)

    def disown(self) -> None:
        with contextlib.suppress(OSError):
            self.close()

    __del__ = close


def _spawned_file(ticket: Any) -> File:
    return File.inherited(ticket.detach())


reduction.register(File, lambda file: (_spawned_file, (reduction.DupFd(file.descriptor),)))


def write_at(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


class SharedMemory:
    """A file's pages, unmapped with the last reference to this object. `view` is not one.

    Python's own `mmap` keeps a descriptor open, which would limit how many batches a user can keep.
    """

    size = 0

    def __init__(self, file: File, size: int, *, private: bool = False, touch: bool = False):
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        if touch:
            flags |= getattr(mmap, "MAP_POPULATE", 0)
        self._unmap = libc().munmap
        self.address = host.map_file(file.descriptor, size, flags)
        if self.address == MAP_FAILED:
            code = ctypes.get_errno()
            with explained(f"map {format_size(size)} of shared memory"):
                raise OSError(code, os.strerror(code))
        self.size = size
        self.view = bytes_at(self.address, size)

    def populate(self, size: int) -> None:
        """Give a fresh file's first `size` bytes their pages."""
        host.populate(self.address, self.view[:size])

    def discard_pages(self, start: int = 0) -> None:
        """Free the memory now, though another process still maps it. It may then read as zeros."""
        if (start := -(-start // mmap.PAGESIZE) * mmap.PAGESIZE) < self.size:
            host.discard_pages(self.address + start, self.size - start)

    def __del__(self) -> None:
        if self.size:
            self._unmap(self.address, self.size)
