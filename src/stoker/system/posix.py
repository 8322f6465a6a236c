"""Connections between processes, and waiting for them. Any process."""

import array
import contextlib
import errno
import os
import select
import socket
import time
from typing import Protocol

from stoker.system import host
from stoker.system.errors import explained
from stoker.system.memory import File

MOST_FILES = 250
"""In one write. Linux passes at most 253 descriptors in a call."""
LONGEST_WAIT = 86_400.0
"""In seconds. `poll` overflows at 25 days, so a longer wait is made of several."""
_READ_BYTES = 1 << 16
_SEND = int(getattr(socket, "MSG_NOSIGNAL", 0))
_RECEIVE = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_NO_WAIT = int(getattr(socket, "MSG_DONTWAIT", 0))
_FILES_CUT = int(getattr(socket, "MSG_CTRUNC", 0))


def socket_pair() -> tuple[File, File]:
    with explained("open a channel to another process"):
        left, right = socket.socketpair()
    return File(left.detach()), File(right.detach())


def is_socket(kind: type) -> bool:
    return issubclass(kind, socket.socket)


class Connection:
    """One end of a socket pair, for bytes and files."""

    def __init__(self, file: File) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, file.detach())
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self._file_space = socket.CMSG_SPACE(4 * MOST_FILES)
        self.descriptor = self._socket.fileno()

    def write(self, data: bytes | memoryview, files: list[File], block: bool) -> int:
        """How many bytes went. Raises `BlockingIOError` for none, or `ConnectionError`."""
        flags = _SEND if block else _SEND | _NO_WAIT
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
                if not block:
                    raise BlockingIOError from error
                # `ulimit -n` also caps the descriptors in transit, and no event tells of room.
                time.sleep(0.005)

    def read(self) -> tuple[bytes, list[File]]:
        """No bytes once the other end has closed. Raises `BlockingIOError` if none have come."""
        flags = _RECEIVE | _NO_WAIT
        try:
            data, rights, outcome, _ = self._socket.recvmsg(_READ_BYTES, self._file_space, flags)
        except ConnectionError:
            return b"", []
        files = [File(x) for _, _, numbers in rights for x in array.array("i", numbers)]
        if outcome & _FILES_CUT:
            with explained("receive a file from another process"):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return data, files

    def stop_writing(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()


class Waitable(Protocol):
    @property
    def descriptor(self) -> int: ...


class Poller:
    """Waits for several things at once."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._watched: dict[int, Waitable] = {}

    def watch(self, source: Waitable, *, writing: bool = False) -> None:
        """Until it is readable, or with `writing` has room. A second call replaces the first."""
        self._watched[source.descriptor] = source
        self._poll.register(source.descriptor, select.POLLIN | select.POLLOUT * writing)

    def forget(self, source: Waitable) -> None:
        if self._watched.get(source.descriptor) is source:
            del self._watched[source.descriptor]
            self._poll.unregister(source.descriptor)

    def wait(self, seconds: float | None) -> list[Waitable]:
        """Those that are ready. It may return none before a very long time is over."""
        if seconds is not None:
            seconds = 1000 * (max(0.0, seconds) if seconds < LONGEST_WAIT else LONGEST_WAIT)
        return [self._watched[descriptor] for descriptor, _ in self._poll.poll(seconds)]


class Wakeup:
    """Lets another thread, or a signal, end a poller's wait."""

    def __init__(self) -> None:
        self._reader, self.writer = socket_pair()
        self.descriptor = self._reader.descriptor
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self.writer.descriptor, False)

    def set(self) -> None:
        with contextlib.suppress(BlockingIOError):  # then it is set already
            os.write(self.writer.descriptor, b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.descriptor, 4096)


class ProcessWatch:
    """Tells when this process's parent has ended.

    The parent-death signal would not do: it fires when the thread that forked ends.
    """

    BLIND_SECONDS = 0.5
    """How often to ask, where there is no `event` to wait for."""

    def __init__(self, parent: int) -> None:
        self._parent = parent
        self.event: File | None = None
        with contextlib.suppress(AttributeError, KeyError, OSError):
            self.event = File(host.exit_descriptor(parent))

    @property
    def has_ended(self) -> bool:
        return os.getppid() != self._parent
