"""Unnamed shared memory: files without a name, and mappings without a descriptor. Any process."""

import contextlib
import ctypes
import functools
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker import forks


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, flag = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = (pointer, size, flag, flag, flag, ctypes.c_int64)
    library.mmap.restype = pointer
    library.munmap.argtypes = (pointer, size)
    library.madvise.argtypes = (pointer, size, flag)
    return library


class File:
    """A descriptor that is closed with its last reference, and that a channel can carry."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        forks.register(self)

    @classmethod
    def unnamed(cls, size: int) -> "File":
        """A file that no folder lists, so a crash leaves nothing and /dev/shm sets no limit."""
        try:
            file = cls(os.memfd_create("stoker"))
        except (AttributeError, OSError):
            with tempfile.TemporaryFile() as temporary:
                file = cls(os.dup(temporary.fileno()))
        os.ftruncate(file.descriptor, size)
        return file

    def write(self, address: int, size: int, offset: int) -> None:
        """Copy memory into the file. Unlike a copy into a mapping, this faults no page in."""
        view = bytes_at(address, size)
        while view:
            written = os.pwrite(self.descriptor, view, offset)
            view, offset = view[written:], offset + written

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


class _Span:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def bytes_at(address: int, size: int) -> memoryview:
    """Raw memory as a buffer. The caller keeps that memory alive."""
    return np.asarray(_Span(address, size)).data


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
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = libc().mmap(None, size, access, flags, file.descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(
                code,
                f"Could not map {size:,} bytes of shared memory: {os.strerror(code)}. "
                "Keep fewer batches, or lower the batch size or prefetch_factor.",
            )
        self.size = size
        self.span = _Span(self.address, size)
        self.view = np.asarray(self.span).data

    def lease(self, on_end: Callable[[], object] | None = None) -> np.ndarray[Any, Any]:
        """The pages as bytes. They stay mapped, and `on_end` waits, until the last view has gone.

        Storages made from the array refer to it, and slices, NumPy views, DLPack capsules and
        autograd all refer to their storage. `on_end` runs in whichever thread dropped the last.
        """
        return np.asarray(_Lease(self, on_end))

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
