"""Opening and reading files before they are asked for, many at once. Any process.

The bytes go to the system's cache, and the open file to the dataset. On a trusted file system that
is the same as opening it later, if its path still leads to the same inode. Elsewhere even a look-up
may leave old contents in a cache, and `stat` may not show a change. So there a file is touched
early only for a dataset that is proved to change nothing, to which the moment makes no difference.
"""

import os
import stat
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any, NamedTuple

from stoker.system import files, limits
from stoker.system.file_systems import trusted_mount
from stoker.threads import ThreadPool

_THREADS = 16
_MAX_FILES = 64
_MAX_BYTES = 4 << 20
"""How much of each file is read ahead."""


class Fetched(NamedTuple):
    file: IO[bytes]
    status: os.stat_result
    """The status from before the file was opened."""


Fetch = Future[Fetched | None]


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _trusted_status(path: str) -> os.stat_result | None:
    """Return a file's status, having looked up no file on a mount that is not trusted."""
    folder = os.path.dirname(path) or "."
    if trusted_mount(folder, os.stat(folder)) is None:
        return None
    if stat.S_ISLNK((status := os.lstat(path)).st_mode):
        return _trusted_status(os.path.join(folder, os.readlink(path)))
    return status if trusted_mount(path, status) else None


class ReadAhead:
    """Fetches files on threads. A file for which `is_held` is true is only opened."""

    def __init__(self, is_held: Callable[[IO[bytes]], bool], only_reads: bool) -> None:
        self.max_files = min(_MAX_FILES, limits.max_descriptors() // 8)
        self._is_held, self._only_reads = is_held, only_reads
        self._pool = ThreadPool(_THREADS, "stoker-read-ahead")

    def _fetch(self, path: Any) -> Fetched | None:
        try:
            status = os.stat(path) if self._only_reads else _trusted_status(os.fsdecode(path))
            if status is None or not stat.S_ISREG(status.st_mode):
                return None  # opening a pipe or a device has effects
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError, RecursionError):  # the last for a loop of links
            return None
        try:
            if not self._is_held(file):
                file.read(min(status.st_size, _MAX_BYTES))
                file.seek(0)
        except OSError:
            file.close()
            return None
        if sys.platform == "win32":  # where nobody could replace or delete it meanwhile
            file.close()
            return None
        return Fetched(file, status)

    def begin(self, path: Any) -> Fetch:
        try:
            return self._pool.submit(self._fetch, path)
        except RuntimeError:  # no thread can be started
            nothing: Fetch = Future()
            nothing.set_result(None)
            return nothing

    def take(self, fetch: Fetch, path: Any) -> int | None:
        """Return the file's descriptor, unless the file has changed since it was fetched."""
        if (fetched := fetch.result()) is None:
            return None
        with fetched.file as file:
            try:
                statuses = fetched.status, os.fstat(file.fileno()), os.stat(path)
                is_same = len({*map(_identity, statuses)}) == 1
                return files.to_python(file.fileno()) if is_same else None
            except OSError:
                return None

    def drop(self, fetch: Fetch) -> None:
        if not fetch.cancel():
            fetch.add_done_callback(lambda done: (x := done.result()) and x.file.close())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
