"""The Linux versions of the platform-specific calls. Any process."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import stat
from pathlib import Path

from stoker.system.libc import HUGE_PAGE, MAP_FAILED, Region, libc

FORKS_SAFELY = True
_MAP_FIXED, _MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 14, 23, 25
_MFD_CLOEXEC = _PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_COLLAPSED = 512 << 20
_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/dxg")


def memory_file() -> int:
    """Create an unnamed file and return its descriptor, or -1 on failure.

    conda's Python lacks `os.memfd_create`, so this calls the C library.
    """
    create = getattr(libc(), "memfd_create", None)
    return -1 if create is None else int(create(b"stoker", _MFD_CLOEXEC))


def map_file(descriptor: int, size: int, flags: int) -> int:
    """Map a file and return the address. A large mapping is aligned so it can use huge pages."""
    access, start = mmap.PROT_READ | mmap.PROT_WRITE, None
    if size >= HUGE_PAGE and size % mmap.PAGESIZE == 0:
        room = libc().mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if room != MAP_FAILED:
            start, flags = room + -room % HUGE_PAGE, flags | _MAP_FIXED
            libc().munmap(room, start - room)
            libc().munmap(start + size, room + HUGE_PAGE - start)
    return int(libc().mmap(start, size, access, flags, descriptor, 0))


def populate(address: int, view: memoryview) -> None:
    """Allocate the pages of a new mapping, as huge pages on Linux 6.1 and later."""
    if whole := len(view) - len(view) % HUGE_PAGE:
        view[:whole:HUGE_PAGE] = bytes(whole // HUGE_PAGE)  # an empty range cannot collapse
        libc().madvise(address, whole, _MADV_COLLAPSE)
    libc().madvise(address, len(view), _MADV_POPULATE_WRITE)


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages in new private memory, as NumPy does for its big arrays."""
    skipped = -address % HUGE_PAGE
    if size - skipped >= HUGE_PAGE:
        libc().madvise(address + skipped, (size - skipped) & -HUGE_PAGE, _MADV_HUGEPAGE)


def zero_if_untouched(address: int, size: int) -> bool:
    """Zero new memory without faulting it in, or else return False.

    Memory that has been used before is quicker to fill than to give back.
    """
    page, end = mmap.PAGESIZE, address + size
    first, last = address + -address % page, end - end % page
    state = (ctypes.c_ubyte * 1)()
    if last <= first or libc().mincore(last - page, page, state) or state[0] & 1:  # it is resident
        return False
    ctypes.memset(first, 1, 1)  # which only private, anonymous memory forgets
    if libc().madvise(first, last - first, mmap.MADV_DONTNEED) or any(ctypes.string_at(first, 1)):
        return False
    ctypes.memset(address, 0, first - address)
    ctypes.memset(last, 0, end - last)
    return True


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
    """Return whether the address lies in a mapped file other than shared memory."""
    return any(
        start <= address < end and is_file and not name.startswith(("/memfd:", "/dev/"))
        for start, end, _, is_file, name in regions()
    )


def keep_big_blocks() -> None:
    """Stop glibc from returning large blocks to the system when they are freed.

    Faulting fresh pages in for each sample would cost more than filling them.
    """
    tuned = "GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
    if hasattr(libc(), "mallopt") and not any(name in os.environ for name in tuned):
        libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def use_huge_pages() -> None:
    """Move the heap to huge pages.

    A fork and an exit visit every page, so both get faster. A write still copies only a small page.
    """
    for start, end, access, is_file, name in regions():
        is_heap = access == "rw-p" and not is_file and name in ("", "[heap]")
        if is_heap and HUGE_PAGE <= end - start <= _MAX_COLLAPSED:
            libc().madvise(start, end - start, _MADV_COLLAPSE)


def path_of(descriptor: int) -> str:
    """Return a path that opens the same file again."""
    return f"/proc/self/fd/{descriptor}"


def descriptor_folder() -> str | None:
    """Return the folder through which this user's other processes can open our descriptors."""
    folder = f"/proc/{os.getpid()}/fd"
    return folder if os.path.isdir(folder) else None


def open_descriptors() -> dict[int, str]:
    """Return the target of each of this process's descriptors."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def has_gpu_open() -> bool:
    return any(target.startswith(_DEVICE_FILES) for target in open_descriptors().values())


def writes_to_files() -> bool:
    """Return whether a named file, other than the standard streams, is open for writing."""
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
    """Return how long this thread has waited for a core so far."""
    with contextlib.suppress(OSError, IndexError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 96).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return 0.0


def yield_to_waker() -> None:
    """Use `SCHED_BATCH`, so that this process does not preempt the one that wakes it.

    The process keeps the same share of a core.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def exit_descriptor(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends."""
    return os.pidfd_open(pid)


def die_with_parent() -> None:
    """Ask for SIGKILL when the parent thread ends. That thread must therefore be long-lived."""
    libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def take_along(_sentinel: int) -> None:
    """Do nothing. Only Windows needs the parent's help with `die_with_parent`."""


def handles_sigterm(pid: int) -> bool:
    """Return whether a process catches or ignores SIGTERM, or True if that is unknown."""
    try:
        with open(f"/proc/{pid}/status") as status:
            masks = [line.split()[1] for line in status if line.startswith(("SigCgt", "SigIgn"))]
    except OSError:
        return True
    return not masks or any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
