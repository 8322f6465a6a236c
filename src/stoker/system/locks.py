"""Locks that the system releases when their process dies. Any process."""

import sys
import threading

if sys.platform == "win32":
    from stoker.system.windows_locks import FileLock
else:
    from stoker.system.posix_locks import FileLock

__all__ = ["FileLock", "fence"]


def fence() -> None:
    """Other processors see this thread's reads and writes before it first, and then those after.

    A release orders what came before, an acquisition what comes after, and the two stay in order.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
