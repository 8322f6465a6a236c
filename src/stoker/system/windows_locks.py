"""The Windows version of `FileLock`, built on objects named after the file. Any process.

Windows' own byte-range locks would block other processes' reads and writes.
"""

import contextlib
import threading
from collections.abc import Iterator

from stoker.system import handles, win32
from stoker.system.block import Block
from stoker.system.memory import File

_PREFIX = "Global\\stoker-"
_SLICE_MILLISECONDS = 50  # how long Ctrl-C may have to wait


class Mutex:
    def __init__(self, name: str) -> None:
        self._file = File(win32.CreateMutex(None, False, _PREFIX + name))

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        try:
            while not win32.wait_for_any([self._file.descriptor], _SLICE_MILLISECONDS):
                pass
            yield
        finally:
            win32.ReleaseMutex(self._file.descriptor)


class FileLock:
    turn = threading.RLock()

    def __init__(self, block: Block) -> None:
        self._name = handles.identity(block.descriptor)
        self._mutexes: dict[int, Mutex] = {}
        self._claims: dict[int, File] = {}

    def holding(self, byte: int) -> contextlib.AbstractContextManager[None]:
        if byte not in self._mutexes:
            self._mutexes.setdefault(byte, Mutex(f"lock-{self._name}-{byte}"))
        return self._mutexes[byte].holding()

    def claim(self, byte: int) -> bool:
        event = win32.CreateEvent(None, True, False, f"{_PREFIX}claim-{self._name}-{byte}")
        is_new, file = win32.last_error() != win32.ALREADY_EXISTS, File(event)
        if is_new:
            self._claims[byte] = file
        return byte in self._claims

    def close_duplicate(self, descriptor: int) -> None:
        handles.close(descriptor)
