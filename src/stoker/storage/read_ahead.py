"""Opening and reading files before they are asked for, many at once. Any process.

The bytes go to the system's cache, and the open file to the dataset. So what the dataset reads is
the file as it is then, and a wrong guess costs only a read.
"""

import os
import stat
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

from stoker.system import files, limits

_THREADS = 16
_MOST_FILES = 64
_MOST_BYTES = 4 << 20
"""Of each file."""


def identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ReadAhead:
    """`is_held` tells of a file that needs only to be opened."""

    def __init__(self, is_held: Callable[[os.stat_result], bool]) -> None:
        self.most_files = min(_MOST_FILES, limits.most_descriptors() // 8)
        self._is_held = is_held
        self._pool = ThreadPoolExecutor(_THREADS, "stoker-read-ahead")

    def _fetch(self, path: Any) -> IO[bytes] | None:
        try:
            if not stat.S_ISREG((status := os.stat(path)).st_mode):
                return None  # opening a pipe or a device has effects
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError):
            return None
        try:
            if not self._is_held(status):
                file.read(min(status.st_size, _MOST_BYTES))
                file.seek(0)
        except OSError:
            file.close()
            return None
        if sys.platform == "win32":  # where nobody could replace or delete it meanwhile
            file.close()
            return None
        return file

    def begin(self, path: Any) -> Future[IO[bytes] | None]:
        try:
            return self._pool.submit(self._fetch, path)
        except RuntimeError:  # no thread can be had, as after the main one has ended
            nothing: Future[IO[bytes] | None] = Future()
            nothing.set_result(None)
            return nothing

    def take(self, fetch: Future[IO[bytes] | None], path: Any) -> int | None:
        """A descriptor, if opening `path` now would lead to the same file in the same state."""
        if (file := fetch.result()) is None:
            return None
        with file:
            try:
                is_same = identity(os.stat(path)) == identity(os.fstat(file.fileno()))
                return files.to_python(file.fileno()) if is_same else None
            except OSError:
                return None

    def drop(self, fetch: Future[IO[bytes] | None]) -> None:
        if not fetch.cancel():
            fetch.add_done_callback(lambda done: (file := done.result()) and file.close())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
