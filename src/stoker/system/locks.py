"""Locks that the system releases when their process dies. Any process."""

import platform
import sys
import threading

if sys.platform == "win32":
    from stoker.system.windows_locks import FileLock
else:
    from stoker.system.posix_locks import FileLock

__all__ = ["FileLock", "fence", "light_fence"]


def fence() -> None:
    """Act as a memory barrier: other processors see earlier accesses before later ones.

    Releasing a lock orders the accesses before it, acquiring a lock orders the accesses after it,
    and the two operations stay in order.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def _nothing() -> None:
    pass


light_fence = _nothing if platform.machine().lower() in ("x86_64", "amd64") else fence
"""Orders loads with loads and stores with stores, which an x86 processor does by itself."""
