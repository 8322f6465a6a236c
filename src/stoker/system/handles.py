"""The functions of `descriptors.py` on Windows, where a descriptor is a handle. Any process.

Memory of a fixed size is a section that the paging file backs. Memory that grows is a temporary
file, which Windows keeps in its cache while there is room.
"""

import ctypes
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context
from typing import Any, NamedTuple

from stoker.system import win32
from stoker.system.win32 import msvcrt, winapi

TEMPORARY_PREFIX = "stoker-memory-"
_READ_WRITE, _SHARE_READ_WRITE = 0xC0000000, 3
_CREATE_NEW, _OPEN_ALWAYS = 1, 4
_TEMPORARY, _DELETE_ON_CLOSE = 0x100, 0x04000000
_SET_SPARSE, _END_OF_FILE_INFO = 0x900C4, 6
_MAX_AT_ONCE = 16 << 20

close = winapi.CloseHandle


def duplicate(descriptor: int, into: int | None = None) -> int:
    """Duplicate a handle. `into` is a handle of the process that will own the duplicate."""
    here = winapi.GetCurrentProcess()
    same = winapi.DUPLICATE_SAME_ACCESS
    return int(winapi.DuplicateHandle(here, descriptor, into or here, 0, False, same))


def from_python(descriptor: int) -> int:
    return duplicate(msvcrt.get_osfhandle(descriptor))


def to_python(descriptor: int) -> int:
    return int(msvcrt.open_osfhandle(duplicate(descriptor), vars(os)["O_NOINHERIT"]))


def keep_from_children(_descriptor: int) -> None:
    """Do nothing, since stoker's handles are never inheritable on Windows."""


class _Ticket(NamedTuple):
    handle: int

    def detach(self) -> int:
        return self.handle


def ticket(descriptor: int) -> Any:
    starting: Any = context.get_spawning_popen()
    return _Ticket(starting.duplicate_for_child(descriptor))


def _section(file: int | None, size: int) -> int:
    high, low = divmod(size, 1 << 32)
    return win32.CreateFileMapping(file, None, winapi.PAGE_READWRITE, high, low, None)


def _open(path: str, how: int, flags: int) -> int:
    return win32.CreateFile(path, _READ_WRITE, _SHARE_READ_WRITE, None, how, flags, None)


def create(size: int, *, as_file: bool) -> int:
    if not as_file:
        return _section(win32.INVALID_HANDLE, size)
    path = os.path.join(tempfile.gettempdir(), TEMPORARY_PREFIX + secrets.token_hex(12))
    file = _open(path, _CREATE_NEW, _TEMPORARY | _DELETE_ON_CLOSE)
    try:
        _set_size(file, size)
    except BaseException:
        close(file)
        raise
    return file


def open_path(path: str) -> int:
    """Open or create a file, which nobody can delete while it is open."""
    return _open(path, _OPEN_ALWAYS, _TEMPORARY)


def _set_size(file: int, size: int) -> None:
    win32.SetFileInformation(file, _END_OF_FILE_INFO, ctypes.byref(ctypes.c_uint64(size)), 8)


def resize(descriptor: int, size: int) -> None:
    """Resize a file, sparsely if the file system allows, so that unwritten parts use no space."""
    returned = ctypes.byref(ctypes.c_uint32())
    win32.DeviceIoControl(descriptor, _SET_SPARSE, None, 0, None, 0, returned, None)
    _set_size(descriptor, size)


def size_of(descriptor: int) -> int:
    win32.GetFileSize(descriptor, size := ctypes.c_uint64())
    return size.value


def identity(descriptor: int) -> str:
    """Return a file's volume and index, which are the same for every handle of that file."""
    win32.GetFileInformation(descriptor, words := (ctypes.c_uint32 * 13)())
    return f"{words[7]:x}-{words[11]:x}-{words[12]:x}"


def _pointer(view: memoryview) -> Any:
    return bytes(view) if view.readonly else (ctypes.c_char * len(view)).from_buffer(view)


@contextmanager
def _mapped(section: int, size: int) -> Iterator[int]:
    address = map_pages(section, size, private=False, touch=False)
    try:
        yield address
    finally:
        unmap(address, size)


def write(descriptor: int, view: memoryview, offset: int) -> None:
    if view and win32.is_section(descriptor):
        with _mapped(descriptor, offset + len(view)) as address:
            ctypes.memmove(address + offset, _pointer(view), len(view))
        return
    count = ctypes.c_uint32()
    while part := view[:_MAX_AT_ONCE]:
        win32.WriteFile(
            descriptor, _pointer(part), len(part), count, win32.Overlapped(0, 0, offset)
        )
        view, offset = view[count.value :], offset + count.value


def read_into(descriptor: int, view: memoryview, offset: int) -> None:
    """Fill `view` from a file that was created with `as_file`."""
    count = ctypes.c_uint32()
    while part := view[:_MAX_AT_ONCE]:
        place = win32.Overlapped(0, 0, offset)
        is_read = win32.ReadFile(descriptor, _pointer(part), len(part), count, place)
        if not is_read and win32.last_error() != win32.END_OF_FILE:
            raise win32.error()
        if not count.value:
            return
        view, offset = view[count.value :], offset + count.value


def map_pages(descriptor: int, size: int, *, private: bool, touch: bool) -> int:
    section = duplicate(descriptor) if win32.is_section(descriptor) else _section(descriptor, size)
    try:
        access = winapi.FILE_MAP_COPY if private else winapi.FILE_MAP_WRITE
        return win32.MapViewOfFile(section, access, 0, 0, size)
    finally:
        close(section)


def unmap(address: int, size: int, _unmap: Any = win32.UnmapViewOfFile) -> None:
    _unmap(address)
