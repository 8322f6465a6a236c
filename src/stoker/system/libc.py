"""The C library, for the calls that Python's standard library lacks. Any process."""

import ctypes
import functools
from typing import NamedTuple

MAP_FAILED = ctypes.c_void_p(-1).value
HUGE_PAGE = 2 << 20


class Region(NamedTuple):
    """A memory mapping of this process."""

    start: int
    end: int
    access: str
    is_file: bool
    name: str


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, flag = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = (pointer, size, flag, flag, flag, ctypes.c_int64)
    library.mmap.restype = pointer
    library.munmap.argtypes = (pointer, size)
    library.madvise.argtypes = (pointer, size, flag)
    library.mincore.argtypes = (pointer, size, pointer)
    return library
