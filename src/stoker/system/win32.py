"""The Windows API calls that stoker makes, with their types. Any process."""

import ctypes
import errno
import importlib
import os
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from typing import Any

# Imported dynamically, so that they pass the type check on every platform.
winapi: Any = importlib.import_module("_winapi")
msvcrt: Any = importlib.import_module("msvcrt")
_ctypes: Any = ctypes
_kernel32 = _ctypes.WinDLL("kernel32", use_last_error=True)
_ntdll = _ctypes.WinDLL("ntdll")

INVALID_HANDLE = c_void_p(-1).value
FOREVER = 0xFFFFFFFF
END_OF_FILE, ALREADY_EXISTS, INCOMPLETE = 38, 183, 996
_OUT_OF_MEMORY = 8, 1450, 1455

last_error: Callable[[], int] = _ctypes.get_last_error


class Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", c_size_t),
        ("count", c_size_t),
        ("offset", c_uint64),
        ("event", c_void_p),
    )


class MemoryInformation(ctypes.Structure):
    _fields_ = (
        ("start", c_void_p),
        ("allocation", c_void_p),
        ("first_access", c_uint64),
        ("size", c_size_t),
        ("state", c_uint32),
        ("access", c_uint32),
        ("kind", c_uint32),
    )


class JobLimits(ctypes.Structure):
    _fields_ = (("times", c_uint64 * 2), ("flags", c_uint32), ("others", c_uint64 * 15))


def error() -> OSError:
    if (code := last_error()) in _OUT_OF_MEMORY:
        return OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    return _ctypes.WinError(code)  # type: ignore[no-any-return]


def _checked(result: int | None, *_call: object) -> int:
    if not result or result == INVALID_HANDLE:
        raise error()
    return result


def _call(name: str, result: Any, *arguments: Any, raises: bool = True) -> Callable[..., int]:
    function = _kernel32[name]
    function.restype, function.argtypes = result, arguments
    if raises:
        function.errcheck = _checked
    return function  # type: ignore[no-any-return]


_P, _N = c_void_p, c_uint32
CreateFile = _call("CreateFileW", _P, c_wchar_p, _N, _N, _P, _N, _N, _P)
GetFileSize = _call("GetFileSizeEx", c_int, _P, POINTER(c_uint64))
GetFileInformation = _call("GetFileInformationByHandle", c_int, _P, _P)
SetFileInformation = _call("SetFileInformationByHandle", c_int, _P, c_int, _P, _N)
DeviceIoControl = _call("DeviceIoControl", c_int, _P, _N, _P, _N, _P, _N, _P, _P, raises=False)
ReadFile = _call("ReadFile", c_int, _P, _P, _N, POINTER(_N), POINTER(Overlapped), raises=False)
WriteFile = _call("WriteFile", c_int, _P, _P, _N, POINTER(_N), POINTER(Overlapped))
CreateFileMapping = _call("CreateFileMappingW", _P, _P, _P, _N, _N, _N, c_wchar_p)
MapViewOfFile = _call("MapViewOfFile", _P, _P, _N, _N, _N, c_size_t)
UnmapViewOfFile = _call("UnmapViewOfFile", c_int, _P)
VirtualQuery = _call("VirtualQuery", c_size_t, _P, POINTER(MemoryInformation), c_size_t)
GetMappedFileName = _call("K32GetMappedFileNameW", _N, _P, _P, c_wchar_p, _N, raises=False)
CreateEvent = _call("CreateEventW", _P, _P, c_int, c_int, c_wchar_p)
SetEvent = _call("SetEvent", c_int, _P)
ResetEvent = _call("ResetEvent", c_int, _P)
CreateMutex = _call("CreateMutexW", _P, _P, c_int, c_wchar_p)
ReleaseMutex = _call("ReleaseMutex", c_int, _P, raises=False)
WaitForMultipleObjects = _call("WaitForMultipleObjects", _N, _N, _P, c_int, _N, raises=False)
CreateJobObject = _call("CreateJobObjectW", _P, _P, c_wchar_p)
SetJobInformation = _call("SetInformationJobObject", c_int, _P, c_int, _P, _N)
AssignProcessToJob = _call("AssignProcessToJobObject", c_int, _P, _P, raises=False)

MAX_WAITED = 64


def wait_for_any(handles: list[int], milliseconds: int) -> bool:
    """Wait for any of the handles, and return whether one is signalled. Ctrl-C has no effect."""
    array = (c_void_p * len(handles))(*handles)
    outcome = WaitForMultipleObjects(len(handles), array, False, milliseconds)
    if outcome == FOREVER:
        raise error()
    return bool(outcome != winapi.WAIT_TIMEOUT)


def is_section(handle: int) -> bool:
    """Return whether a handle is a section and not a file. Wine's `GetFileType` cannot tell."""
    answer = (c_uint64 * 3)()
    size = c_size_t(ctypes.sizeof(answer))
    return not _ntdll.NtQuerySection(c_void_p(handle), 0, answer, size, None)
