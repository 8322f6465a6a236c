"""A private two-way line for messages and descriptors. Any process.

A frame is a header and a pickled list of messages. Frames are only ever acted on whole, so a
process that dies in the middle of a write leaves nothing half-read.
"""

import array
import contextlib
import copyreg
import errno
import os
import pickle
import select
import socket
import struct
import threading
import time
from collections import deque
from multiprocessing import reduction
from typing import Any, TypeVar

from stoker.system import forks
from stoker.system.errors import explained
from stoker.system.memory import File

_HEADER = struct.Struct("Q")
_MOST_FILES = 250  # Linux passes at most 253 descriptors in one call
_READ_BYTES = 1 << 16
LONGEST_WAIT = 86_400.0
"""In seconds. `poll` overflows at 25 days, so a longer wait is made of several."""
_SEND = int(getattr(socket, "MSG_NOSIGNAL", 0))
_RECEIVE = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_NO_WAIT = int(getattr(socket, "MSG_DONTWAIT", 0))
_FILES_CUT = int(getattr(socket, "MSG_CTRUNC", 0))


class _Cargo(threading.local):
    """The files of the frame that this thread is pickling or unpickling."""

    leaving: list[File]
    arriving: deque[File]


_cargo = _Cargo()


def _next_file() -> File:
    return _cargo.arriving.popleft()


def _reduce_file(file: File) -> tuple[Any, ...]:
    _cargo.leaving.append(file)
    return _next_file, ()


def _inherited_file(descriptor: Any) -> File:
    return File(descriptor.detach())


copyreg.pickle(File, _reduce_file)
reduction.register(File, lambda file: (_inherited_file, (reduction.DupFd(file.descriptor),)))

_Kind = TypeVar("_Kind", bound=type)
_kinds: dict[str, Any] = {}


def message(kind: _Kind) -> _Kind:
    """Let a named tuple travel. It goes as its name and fields, far cheaper than as a class."""
    if _kinds.setdefault(kind.__name__, kind) is not kind:
        raise TypeError(f"Two messages are called {kind.__name__}")
    return kind


def socket_pair() -> tuple[File, File]:
    with explained("open a channel to another process"):
        left, right = socket.socketpair()
    return File(left.detach()), File(right.detach())


class Channel:
    """One end of a socket pair. A `File` inside a message arrives as a `File`."""

    def __init__(self, file: File) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, file.detach())
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self._file_space = socket.CMSG_SPACE(4 * _MOST_FILES)
        self._posted: list[Any] = []
        self._unsent: deque[tuple[bytes | memoryview, list[File]]] = deque()
        self._unread = bytearray()
        self._files: deque[File] = deque()
        self.descriptor = self._socket.fileno()
        self._poller = select.poll()
        self.ended = False
        """The other end has closed, and all that it sent has been returned."""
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
        """Write what is posted, and say whether all of it went. A closed peer takes anything."""
        if self._posted:
            self._frame()
        flags = _SEND if block else _SEND | _NO_WAIT
        while self._unsent:
            data, files = self._unsent[0]
            try:
                sent = self._write(data, files, flags)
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
        files = _cargo.leaving = []
        body = pickle.dumps(self._posted, pickle.HIGHEST_PROTOCOL)
        self._posted, _cargo.leaving = [], []
        while len(files) > _MOST_FILES:
            self._unsent.append((_HEADER.pack(0), files[:_MOST_FILES]))
            del files[:_MOST_FILES]
        self._unsent.append((_HEADER.pack(len(body)) + body, files))

    def _write(self, data: bytes | memoryview, files: list[File], flags: int) -> int:
        if not files:
            return self._socket.send(data, flags)
        numbers = array.array("i", [file.descriptor for file in files])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
        while True:
            try:
                return self._socket.sendmsg([data], rights, flags)
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                if flags & _NO_WAIT:
                    raise BlockingIOError from error
                # `ulimit -n` also caps the descriptors in transit, and no event tells of room.
                time.sleep(0.005)

    def receive(self) -> list[Any]:
        """Read once, and return the messages of every frame that is now whole."""
        flags = _RECEIVE | _NO_WAIT
        try:
            data, rights, outcome, _ = self._socket.recvmsg(_READ_BYTES, self._file_space, flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            data, rights, outcome = b"", [], 0
        for _, _, numbers in rights:
            self._files.extend(map(File, array.array("i", numbers)))
        if outcome & _FILES_CUT:
            with explained("receive a file from another process"):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            self.ended = True
        self._unread += data
        return self._whole_frames()

    def _whole_frames(self) -> list[Any]:
        messages, unread = [], self._unread
        _cargo.arriving = self._files
        while len(unread) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(unread)[0]
            if len(unread) < end:
                break
            if end > _HEADER.size:
                messages += pickle.loads(unread[_HEADER.size : end])
            del unread[:end]
        return [tuple.__new__(_kinds[fields[0]], fields[1:]) for fields in messages]

    def wait(self, seconds: float | None) -> bool:
        """Whether there is something to read, or room for unsent frames, within `seconds`."""
        self._poller.register(self.descriptor, self.events)
        if seconds is not None and not seconds < LONGEST_WAIT:  # or NaN
            seconds = LONGEST_WAIT
        return bool(self._poller.poll(None if seconds is None else max(0.0, seconds) * 1000))

    @property
    def events(self) -> int:
        return select.POLLIN | select.POLLOUT if self._unsent else select.POLLIN

    def stop_sending(self) -> None:
        """Show the other end that nothing more will come, and go on reading."""
        self._posted.clear()
        self._unsent.clear()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.ended = True
        self._posted.clear()
        self._unsent.clear()
        self._files.clear()
        self._socket.close()

    disown = __del__ = close
