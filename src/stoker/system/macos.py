"""The macOS versions of the functions in `linux.py`. Many do nothing here. Any process."""

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import select
import struct
import threading

from stoker.system.libc import libc

FORKS_SAFELY = False
"""Objective-C aborts in the fork of a process that had threads, and MPS refuses to work there."""
_F_GETPATH = 50
_REGION_AND_PATH = 8
_REGION = struct.Struct("80xQQ152x1024s")  # start address, size, and the file's path


def _nothing(*_arguments: object) -> None:
    pass


populate = discard_pages = keep_big_blocks = use_huge_pages = prefer_huge_pages = _nothing
zero_if_untouched = _nothing
yield_to_waker = descriptor_folder = take_along = _nothing


def memory_file() -> int:
    return -1


def map_file(descriptor: int, size: int, flags: int) -> int:
    return int(libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0))


def is_mapped_file(address: int) -> bool:
    """Return whether the address lies in a mapped file. Shared memory has no path, so is not."""
    answer = ctypes.create_string_buffer(_REGION.size)
    where = ctypes.c_uint64(address)
    if libc().proc_pidinfo(os.getpid(), _REGION_AND_PATH, where, answer, len(answer)) != len(
        answer
    ):
        return False
    start, size, path = _REGION.unpack(answer.raw)
    return bool(start <= address < start + size) and os.path.isfile(path.partition(b"\0")[0])


def path_of(descriptor: int) -> str:
    import fcntl

    name = fcntl.fcntl(descriptor, _F_GETPATH, bytes(1024))
    return os.fsdecode(name.partition(b"\0")[0])


def seconds_queued() -> float:
    return 0.0


def exit_descriptor(pid: int) -> int:
    bsd = vars(select)
    with contextlib.closing(bsd["kqueue"]()) as queue:
        queue.control([bsd["kevent"](pid, bsd["KQ_FILTER_PROC"], fflags=bsd["KQ_NOTE_EXIT"])], 0)
        return os.dup(queue.fileno())


def die_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)


def handles_sigterm(_pid: int) -> bool:
    return True
