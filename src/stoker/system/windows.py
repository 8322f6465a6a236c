"""The Windows versions of the functions in `linux.py`. Any process."""

import ctypes
import functools

from stoker.system import handles, win32

FORKS_SAFELY = False
_MAPPED, _MAX_PATH_LENGTH = 0x40000, 32768
_EXTENDED_LIMITS, _KILL_ON_CLOSE, _CHILDREN_BREAK_AWAY = 9, 0x2000, 0x1000


def _nothing(*_arguments: object) -> None:
    pass


populate = discard_pages = keep_big_blocks = use_huge_pages = prefer_huge_pages = _nothing
zero_if_untouched = _nothing
yield_to_waker = die_with_parent = _nothing


def is_mapped_file(address: int) -> bool:
    region, name = win32.MemoryInformation(), ctypes.create_unicode_buffer(_MAX_PATH_LENGTH)
    win32.VirtualQuery(address, region, ctypes.sizeof(region))
    if region.kind != _MAPPED:
        return False
    has_name = win32.GetMappedFileName(win32.winapi.GetCurrentProcess(), address, name, len(name))
    return bool(has_name) and handles.TEMPORARY_PREFIX not in name.value


def seconds_queued() -> float:
    return 0.0


@functools.cache
def _job() -> int:
    """Return a job object that kills its processes when this process ends.

    This process holds the job's only handle, which the system closes however the process ends.
    """
    job = win32.CreateJobObject(None, None)
    limits = win32.JobLimits(flags=_KILL_ON_CLOSE | _CHILDREN_BREAK_AWAY)
    win32.SetJobInformation(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    return job


def take_along(sentinel: int) -> None:
    """Make a child die with this process. This fails only if the child has already ended."""
    win32.AssignProcessToJob(_job(), sentinel)
