"""Unnamed shared memory: files without a name, and mappings without a descriptor. Any process."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stoker.sizes import format_size
from stoker.system import forks
from stoker.system.errors import explained

HUGE_PAGE = 2 << 20
MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25  # Linux's
_MFD_CLOEXEC = 1


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, flag = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = (pointer, size, flag, flag, flag, ctypes.c_int64)
    library.mmap.restype = pointer
    library.munmap.argtypes = (pointer, size)
    library.madvise.argtypes = library.mprotect.argtypes = (pointer, size, flag)
    return library


def _memory_file() -> int:
    """A descriptor, or -1. conda's Python lacks `os.memfd_create`, so this asks the C library."""
    create = getattr(libc(), "memfd_create", None)
    return -1 if create is None else int(create(b"stoker", _MFD_CLOEXEC))


def _disk_file(size: int) -> int:
    """Its blocks are taken now, since on a full disk a write to a mapped hole is SIGBUS."""
    with tempfile.TemporaryFile() as file:
        for start in range(0, size, HUGE_PAGE):
            file.write(bytes(min(HUGE_PAGE, size - start)))
        file.seek(0)
        return os.dup(file.fileno())


class File:
    """A descriptor that is closed with its last reference, and that a channel can carry."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        forks.register(self)

    @classmethod
    def unnamed(cls, size: int) -> "File":
        """A file that no folder lists, so a crash leaves nothing and /dev/shm sets no limit."""
        with explained(f"get {format_size(size)} of shared memory"):
            descriptor = _memory_file()
            file = cls(descriptor if descriptor >= 0 else _disk_file(size))
            os.ftruncate(file.descriptor, size)
        return file

    def write(self, address: int, size: int, offset: int) -> None:
        """Copy memory into the file. Unlike a copy into a mapping, this faults no page in."""
        with explained(f"fill {format_size(size)} of shared memory"):
            write_at(self.descriptor, bytes_at(address, size), offset)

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


def write_at(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


class _Span:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def bytes_at(address: int, size: int) -> memoryview:
    """Raw memory as a buffer. The caller keeps that memory alive."""
    return np.asarray(_Span(address, size)).data


class Region(NamedTuple):
    start: int
    end: int
    access: str
    is_file: bool
    name: str


def regions() -> list[Region]:
    """This process's mappings. Empty where the system does not list them."""
    found = []
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            span, access, _, _, inode, *name = line.split()
            start, end = (int(edge, 16) for edge in span.split("-"))
            found.append(Region(start, end, access, inode != "0", " ".join(name)))
    return found


def collapse(address: int, size: int) -> bool:
    """Move whole huge pages' worth of memory to huge pages. It takes Linux 6.1."""
    return sys.platform == "linux" and not libc().madvise(address, size, _MADV_COLLAPSE)


def _map(file: File, size: int, flags: int) -> int:
    """A big mapping begins at a multiple of a huge page, or it could not use the file's."""
    access, start = mmap.PROT_READ | mmap.PROT_WRITE, None
    if size >= HUGE_PAGE and size % mmap.PAGESIZE == 0 and sys.platform == "linux":
        room = libc().mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if room != MAP_FAILED:
            start, flags = room + -room % HUGE_PAGE, flags | _MAP_FIXED
            libc().munmap(room, start - room)
            libc().munmap(start + size, room + HUGE_PAGE - start)
    return int(libc().mmap(start, size, access, flags, file.descriptor, 0))


class Mapping:
    """A file's pages, unmapped with the last reference.

    Python's own `mmap` keeps a descriptor open, which would limit how many batches a user can keep.
    """

    size = 0

    def __init__(self, file: File, size: int, *, private: bool = False, touch: bool = False):
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        if touch:
            flags |= getattr(mmap, "MAP_POPULATE", 0)
        self._unmap = libc().munmap
        self.address = _map(file, size, flags)
        if self.address == MAP_FAILED:
            code = ctypes.get_errno()
            with explained(f"map {format_size(size)} of shared memory"):
                raise OSError(code, os.strerror(code))
        self.size = size
        self.span = _Span(self.address, size)
        self.view = np.asarray(self.span).data

    def lease(self, on_end: Callable[[], object] | None = None) -> np.ndarray[Any, Any]:
        """The pages as bytes. They stay mapped, and `on_end` waits, until the last view has gone.

        Storages made from the array refer to it, and slices, NumPy views, DLPack capsules and
        autograd all refer to their storage. `on_end` runs in whichever thread dropped the last.
        """
        return np.asarray(_Lease(self, on_end))

    def populate(self, size: int) -> None:
        """Give a fresh file's first `size` bytes their pages, huge ones where the system can."""
        if whole := size - size % HUGE_PAGE:
            # The kernel collapses only a range that has a page.
            self.view[:whole:HUGE_PAGE] = bytes(whole // HUGE_PAGE)
            collapse(self.address, whole)
        if sys.platform == "linux":
            libc().madvise(self.address, size, _MADV_POPULATE_WRITE)

    def discard_pages(self) -> None:
        """Free the memory now, though another process still maps it. It then reads as zeros."""
        if hasattr(mmap, "MADV_REMOVE"):
            libc().madvise(self.address, self.size, mmap.MADV_REMOVE)

    def __del__(self) -> None:
        if self.size:
            self._unmap(self.address, self.size)


class _Lease:
    def __init__(self, mapping: Mapping, on_end: Callable[[], object] | None) -> None:
        self.__array_interface__ = mapping.span.__array_interface__
        self._mapping, self._on_end = mapping, on_end

    def __del__(self) -> None:
        if self._on_end is not None:
            self._on_end()
