"""Connections and waiting on Linux and macOS: Unix sockets and `poll`. Any process."""

import array
import contextlib
import errno
import os
import select
import socket
import time
from typing import Protocol

from stoker.system.errors import explained
from stoker.system.limits import MAX_WAIT_SECONDS
from stoker.system.memory import File

MAX_FILES = 250
"""The most files in one write. Linux passes at most 253 descriptors in a call."""
_READ_BYTES = 1 << 16
_SEND = int(getattr(socket, "MSG_NOSIGNAL", 0))
_RECEIVE = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_FILES_CUT = int(socket.MSG_CTRUNC)
# `ulimit -n` also caps the descriptors in transit, and macOS wants room for them in the socket.
_NO_ROOM_FOR_FILES = errno.ETOOMANYREFS, errno.EMSGSIZE


def connected_pair() -> tuple[File, File]:
    with explained("open a channel to another process"):
        left, right = socket.socketpair()
    return File(left.detach()), File(right.detach())


class Connection:
    """An end of a socket pair, which carries bytes and files."""

    def __init__(self, file: File) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, file.detach())
        self._socket.setblocking(False)  # macOS ignores MSG_DONTWAIT in a send
        self._file_space = socket.CMSG_SPACE(4 * MAX_FILES)
        self.descriptor = self._socket.fileno()

    def write(self, data: bytes | memoryview, files: list[File], block: bool) -> int:
        """Send data and files, and return the number of bytes sent.

        Raises `BlockingIOError` if nothing can be sent yet, and `ConnectionError` if the peer has
        closed.
        """
        while True:
            try:
                if not files:
                    return self._socket.send(data, _SEND)
                numbers = array.array("i", [file.descriptor for file in files])
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
                return self._socket.sendmsg([data], rights, _SEND)
            except BlockingIOError:
                if not block:
                    raise
                room = select.poll()
                room.register(self.descriptor, select.POLLOUT)
                room.poll()
            except OSError as error:
                if error.errno not in _NO_ROOM_FOR_FILES:
                    raise
                if not block:
                    raise BlockingIOError from error
                time.sleep(0.005)  # no event signals that there is room again

    def read(self) -> tuple[bytes, list[File]]:
        """Return the bytes and files that have arrived, or no bytes once the other end has closed.

        Raises `BlockingIOError` if nothing has arrived.
        """
        try:
            data, rights, outcome, _ = self._socket.recvmsg(_READ_BYTES, self._file_space, _RECEIVE)
        except ConnectionError:
            return b"", []
        except OSError as error:
            if error.errno != errno.EMSGSIZE:  # how macOS says that no descriptor is free
                raise
            data, rights, outcome = b"", [], _FILES_CUT
        adopt = File if _RECEIVE else File.inherited
        files = [adopt(x) for _, _, numbers in rights for x in array.array("i", numbers)]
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
    """Waits for any of several connections or events."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._watched: dict[int, Waitable] = {}

    def watch(self, source: Waitable, *, writing: bool = False) -> None:
        """Watch for input, and with `writing` for room too. A second call replaces the first."""
        self._watched[source.descriptor] = source
        self._poll.register(source.descriptor, select.POLLIN | select.POLLOUT * writing)

    def forget(self, source: Waitable) -> None:
        if self._watched.get(source.descriptor) is source:
            del self._watched[source.descriptor]
            self._poll.unregister(source.descriptor)

    def wait(self, seconds: float | None) -> list[Waitable]:
        """Return the sources that are ready. A very long wait may end early with none."""
        if seconds is not None:
            seconds = 1000 * (max(0.0, seconds) if seconds < MAX_WAIT_SECONDS else MAX_WAIT_SECONDS)
        return [self._watched[descriptor] for descriptor, _ in self._poll.poll(seconds)]


class Wakeup:
    """Lets another thread, or a signal, end a poller's wait."""

    def __init__(self) -> None:
        self._reader, self.writer = connected_pair()
        self.descriptor = self._reader.descriptor
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self.writer.descriptor, False)

    def set(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full socket means that it is set already
            os.write(self.writer.descriptor, b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.descriptor, 4096)
