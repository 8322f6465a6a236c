"""Unnamed shared memory: files without a name, and mappings without a descriptor. Any process."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, ClassVar

from stoker.sizes import format_size
from stoker.system import files, forks, host
from stoker.system.errors import explained

_PYBUF_WRITE = 0x200
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def bytes_at(address: int, size: int) -> memoryview:
    """Return a buffer over raw memory. The caller must keep that memory alive."""
    return _view_of(address, size, _PYBUF_WRITE) if size else memoryview(bytearray())


class File:
    """A descriptor that is closed with its last reference, and that a connection can carry."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        forks.register(self)

    @classmethod
    def unnamed(cls, size: int, *, as_file: bool = False) -> "File":
        """Create shared memory that leaves nothing after a crash, and that /dev/shm does not limit.

        With `as_file` it can also be read, and written as a stream.
        """
        with explained(f"get {format_size(size)} of shared memory"):
            return cls(files.create(size, as_file=as_file))

    @classmethod
    def duplicate(cls, descriptor: int) -> "File":
        return cls(files.duplicate(descriptor))

    @classmethod
    def output(cls, number: int) -> "File":
        """Duplicate the current standard output (1) or standard error (2)."""
        try:
            return cls(files.from_python(number))
        except OSError:  # a program without a console has neither
            return cls(files.open_path(os.devnull))

    @classmethod
    def inherited(cls, descriptor: int) -> "File":
        """Wrap an inherited descriptor, and keep this process's children from inheriting it."""
        files.keep_from_children(descriptor)
        return cls(descriptor)

    def become_output(self, number: int) -> None:
        if (stream := files.to_python(self.descriptor)) != number:
            os.dup2(stream, number)
            os.close(stream)

    def write(self, address: int, size: int, offset: int) -> None:
        """Copy memory into the file. Unlike a copy into a mapping, this faults no page in."""
        with explained(f"fill {format_size(size)} of shared memory"):
            files.write(self.descriptor, bytes_at(address, size), offset)

    def read(self, size: int) -> bytearray:
        files.read_into(self.descriptor, memoryview(data := bytearray(size)), 0)
        return data

    def detach(self) -> int:
        descriptor, self.descriptor = self.descriptor, -1
        return descriptor

    def close(self, _close: Callable[[int], None] = files.close) -> None:
        if (descriptor := self.detach()) >= 0:
            _close(descriptor)

    def disown(self) -> None:
        with contextlib.suppress(OSError):
            self.close()

    __del__ = close


def _spawned_file(ticket: Any) -> File:
    return File.inherited(ticket.detach())


reduction.register(File, lambda file: (_spawned_file, (files.ticket(file.descriptor),)))


class SharedMemory:
    """A mapping of a file, unmapped with the last reference to this object.

    `view` does not count as a reference. Python's own `mmap` keeps a descriptor open, which would
    limit how many batches a user can keep.
    """

    size = 0
    addresses: ClassVar[set[int]] = set()
    """The addresses of all such mappings in this process."""

    def __init__(self, file: File, size: int, *, private: bool = False, touch: bool = False):
        with explained(f"map {format_size(size)} of shared memory"):
            self.address = files.map_pages(file.descriptor, size, private=private, touch=touch)
        self.size = size
        self.addresses.add(self.address)
        self.view = bytes_at(self.address, size)

    def populate(self, size: int) -> None:
        """Allocate the pages of a new file's first `size` bytes."""
        host.populate(self.address, self.view[:size])

    def discard_pages(self, start: int = 0, stop: int | None = None) -> None:
        """Free the pages now, even if another process maps them. They may then read as zeros."""
        stop = self.size if stop is None or stop == self.size else stop - stop % mmap.PAGESIZE
        if (start := -(-start // mmap.PAGESIZE) * mmap.PAGESIZE) < stop:
            host.discard_pages(self.address + start, stop - start)

    def __del__(self, _unmap: Callable[[int, int], None] = files.unmap) -> None:
        if self.size:
            self.addresses.discard(self.address)
            _unmap(self.address, self.size)
