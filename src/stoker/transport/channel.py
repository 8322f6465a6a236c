"""A private two-way connection for messages and descriptors. Any process.

A frame is a header and a pickled list of messages. Frames are only ever acted on whole, so a
process that dies in the middle of a write leaves nothing half-read.
"""

import copyreg
import pickle
import struct
import threading
from collections import deque
from typing import Any, TypeVar

from stoker.system import forks
from stoker.system.connections import MAX_FILES, Connection, Poller
from stoker.system.memory import File

_HEADER = struct.Struct("Q")


class _FrameFiles(threading.local):
    """The files of the frame that this thread is pickling or unpickling."""

    leaving: list[File]
    arriving: deque[File]


_frame_files = _FrameFiles()


def _next_file() -> File:
    return _frame_files.arriving.popleft()


def _reduce_file(file: File) -> tuple[Any, ...]:
    _frame_files.leaving.append(file)
    return _next_file, ()


copyreg.pickle(File, _reduce_file)

_Kind = TypeVar("_Kind", bound=type)
_kinds: dict[str, Any] = {}


def message(kind: _Kind) -> _Kind:
    """Register a named tuple as a message. Its name is far cheaper to pickle than its class."""
    if _kinds.setdefault(kind.__name__, kind) is not kind:
        raise TypeError(f"Two messages are called {kind.__name__}")
    return kind


class Channel:
    """An end of a socket pair. A `File` inside a message arrives as an open `File`."""

    def __init__(self, file: File) -> None:
        self._connection = Connection(file)
        self._posted: list[Any] = []
        self._unsent: deque[tuple[bytes | memoryview, list[File]]] = deque()
        self._unread = bytearray()
        self._files: deque[File] = deque()
        self.descriptor = self._connection.descriptor
        self._poller = Poller()
        self.ended = False
        """Whether the other end has closed, and all that it sent has been returned."""
        forks.register(self)

    def post(self, message: Any) -> None:
        """Add a message to the next frame."""
        self._posted.append((type(message).__name__, *message))

    def send(self, message: Any) -> None:
        self.post(message)
        self.flush(block=True)

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent)

    def flush(self, *, block: bool = False) -> bool:
        """Write the posted messages, and return whether all were sent or the peer has closed."""
        if self._posted:
            self._frame()
        while self._unsent:
            data, files = self._unsent[0]
            try:
                sent = self._connection.write(data, files, block)
            except BlockingIOError:
                return False
            except ConnectionError:
                self._unsent.clear()
                break
            if sent == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = (memoryview(data)[sent:], [])
        return True

    def _frame(self) -> None:
        files = _frame_files.leaving = []
        body = pickle.dumps(self._posted, pickle.HIGHEST_PROTOCOL)
        self._posted, _frame_files.leaving = [], []
        while len(files) > MAX_FILES:
            self._unsent.append((_HEADER.pack(0), files[:MAX_FILES]))
            del files[:MAX_FILES]
        self._unsent.append((_HEADER.pack(len(body)) + body, files))

    def receive(self) -> list[Any]:
        """Read once, and return the messages of every frame that is now complete."""
        try:
            data, files = self._connection.read()
        except BlockingIOError:
            return []
        self._files += files
        if not data:
            self.ended = True
        self._unread += data
        return self._whole_frames()

    def _whole_frames(self) -> list[Any]:
        messages, unread = [], self._unread
        _frame_files.arriving = self._files
        while len(unread) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(unread)[0]
            if len(unread) < end:
                break
            if end > _HEADER.size:
                messages += pickle.loads(unread[_HEADER.size : end])
            del unread[:end]
        return [tuple.__new__(_kinds[fields[0]], fields[1:]) for fields in messages]

    def wait(self, seconds: float | None) -> bool:
        """Wait up to `seconds` for input, or room for unsent frames. Return whether either came."""
        self._poller.watch(self._connection, writing=self.backed_up)
        return bool(self._poller.wait(seconds))

    def stop_sending(self) -> None:
        """Tell the other end that nothing more will be sent. Reading remains possible."""
        self._posted.clear()
        self._unsent.clear()
        self._connection.stop_writing()

    def close(self) -> None:
        self.ended = True
        self._posted.clear()
        self._unsent.clear()
        self._files.clear()
        self._connection.close()

    disown = __del__ = close
