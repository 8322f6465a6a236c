"""What only Linux offers, or offers in a way of its own. Any process."""

import contextlib
import fcntl
import mmap
import os
import signal
import stat
from pathlib import Path

from stoker.system.libc import HUGE_PAGE, MAP_FAILED, Region, libc

FORKS_SAFELY = True
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25
_MFD_CLOEXEC = _PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_COLLAPSED = 512 << 20
_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/dxg")


def memory_file() -> int:
    """A descriptor, or -1. conda's Python lacks `os.memfd_create`, so this asks the C library."""
    create = getattr(libc(), "memfd_create", None)
    return -1 if create is None else int(create(b"stoker", _MFD_CLOEXEC))


def map_file(descriptor: int, size: int, flags: int) -> int:
    """A big mapping begins at a multiple of a huge page, or it could not use the file's."""
    access, start = mmap.PROT_READ | mmap.PROT_WRITE, None
    if size >= HUGE_PAGE and size % mmap.PAGESIZE == 0:
        room = libc().mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if room != MAP_FAILED:
            start, flags = room + -room % HUGE_PAGE, flags | _MAP_FIXED
            libc().munmap(room, start - room)
            libc().munmap(start + size, room + HUGE_PAGE - start)
    return int(libc().mmap(start, size, access, flags, descriptor, 0))


def populate(address: int, view: memoryview) -> None:
    """Give a fresh mapping its pages: huge ones, from Linux 6.1 on."""
    if whole := len(view) - len(view) % HUGE_PAGE:
        view[:whole:HUGE_PAGE] = bytes(whole // HUGE_PAGE)  # only a range with a page collapses
        libc().madvise(address, whole, _MADV_COLLAPSE)
    libc().madvise(address, len(view), _MADV_POPULATE_WRITE)


def discard_pages(address: int, size: int) -> None:
    libc().madvise(address, size, mmap.MADV_REMOVE)


def regions() -> list[Region]:
    found = []
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            span, access, _, _, inode, *name = line.split()
            start, end = (int(edge, 16) for edge in span.split("-"))
            found.append(Region(start, end, access, inode != "0", " ".join(name)))
    return found


def is_mapped_file(address: int) -> bool:
    """Not counting shared memory."""
    return any(
        start <= address < end and is_file and not name.startswith(("/memfd:", "/dev/"))
        for start, end, _, is_file, name in regions()
    )


def keep_big_blocks() -> None:
    """glibc hands big blocks back to the system, and fresh pages cost more than filling them."""
    tuned = "GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
    if hasattr(libc(), "mallopt") and not any(name in os.environ for name in tuned):
        libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def use_huge_pages() -> None:
    """For the heap. A fork and an exit visit every page, and a write still copies a small one."""
    for start, end, access, is_file, name in regions():
        is_heap = access == "rw-p" and not is_file and name in ("", "[heap]")
        if is_heap and HUGE_PAGE <= end - start <= _MOST_COLLAPSED:
            libc().madvise(start, end - start, _MADV_COLLAPSE)


def path_of(descriptor: int) -> str:
    """A path that opens the same file again."""
    return f"/proc/self/fd/{descriptor}"


def descriptor_folder() -> str | None:
    """Where other processes of this user can open this one's descriptors, if they can."""
    folder = f"/proc/{os.getpid()}/fd"
    return folder if os.path.isdir(folder) else None


def open_descriptors() -> dict[int, str]:
    """Return what each of this process's descriptors leads to."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # that of the listing itself
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def has_gpu_open() -> bool:
    return any(target.startswith(_DEVICE_FILES) for target in open_descriptors().values())


def writes_to_files() -> bool:
    """Whether a file with a name, other than the standard streams, is open for writing."""
    for descriptor in open_descriptors().keys() - {0, 1, 2}:
        with contextlib.suppress(OSError):  # another thread has closed it
            status = os.fstat(descriptor)
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
            if is_writable and stat.S_ISREG(status.st_mode) and status.st_nlink:
                return True
    return False


def flush_c_streams() -> None:
    libc().fflush(None)


def thread_names() -> list[str]:
    names = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(name.read_text(errors="replace").strip())
    return names


def seconds_queued() -> float:
    """How long this thread has waited for a core so far."""
    with contextlib.suppress(OSError, IndexError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 96).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return 0.0


def yield_to_waker() -> None:
    """A batch process has the same share of a core, but does not preempt whoever wakes it."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def exit_descriptor(pid: int) -> int:
    """One that becomes readable when the process ends."""
    return os.pidfd_open(pid)


def die_with_parent() -> None:
    """The signal comes when the thread that forked ends, so that one must last."""
    libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def take_along(_sentinel: int) -> None:
    """The parent's side of `die_with_parent`, which only Windows has."""


def handles_sigterm(pid: int) -> bool:
    """True also where the system cannot tell."""
    try:
        with open(f"/proc/{pid}/status") as status:
            masks = [line.split()[1] for line in status if line.startswith(("SigCgt", "SigIgn"))]
    except OSError:
        return True
    return not masks or any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
