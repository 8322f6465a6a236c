"""The Windows version of `sockets.py`: named pipes with overlapped I/O. Any process.

A pipe carries only bytes and cannot be half closed, so the bytes are framed as records. Each end
first sends its process id, and the other end duplicates any handles that it sends into that
process. Such a handle outlives its sender, and leaks unless its record is read. So a closed end
keeps reading, on a thread, until the other end has said that nothing more will come.
"""

import _thread
import contextlib
import functools
import math
import os
import secrets
import struct
import sys
import threading
import time
from collections import deque
from typing import Any, Protocol

from stoker.system import handles, win32
from stoker.system.memory import File
from stoker.system.win32 import winapi
from stoker.threads import ThreadPool

MAX_FILES = 250
_BUFFER_BYTES = 1 << 16
_RECORD = struct.Struct("<BIQ")  # kind, a count of handles or a process id, and size
_DATA, _HELLO, _END = range(3)
_LOCAL_BYTES = 8  # PIPE_REJECT_REMOTE_CLIENTS
_SLICE_SECONDS = 0.05  # how long Ctrl-C may have to wait

_writer = ThreadPool(1, "stoker-write")
"""A lasting thread for writes. Windows cancels a write if the thread that began it ends."""


def connected_pair() -> tuple[File, File]:
    name = rf"\\.\pipe\stoker-{os.getpid()}-{secrets.token_hex(12)}"
    overlapped, size = winapi.FILE_FLAG_OVERLAPPED, _BUFFER_BYTES
    mode = winapi.PIPE_ACCESS_DUPLEX | winapi.FILE_FLAG_FIRST_PIPE_INSTANCE | overlapped
    left = File(winapi.CreateNamedPipe(name, mode, _LOCAL_BYTES, 1, size, size, 0, 0))
    access = winapi.GENERIC_READ | winapi.GENERIC_WRITE
    right = File(winapi.CreateFile(name, access, 0, 0, winapi.OPEN_EXISTING, overlapped, 0))
    winapi.ConnectNamedPipe(left.descriptor, overlapped=True).GetOverlappedResult(True)
    return left, right


class Waitable(Protocol):
    @property
    def descriptor(self) -> Any:
        """A handle, or a `_Pipe`."""


class _Pipe:
    def __init__(self, file: File) -> None:
        self._file, self.lock = file, threading.RLock()
        self._reading: Any = None
        self._writes: deque[Any] = deque()
        self._unparsed = bytearray()
        self.data, self.files = bytearray(), list[File]()
        self.peer: File | None = None
        self.is_over = False
        """Whether the other end has finished sending."""

    def take_in(self) -> None:
        """Parse the data that has arrived, and leave a read pending unless the pipe has ended."""
        while not self.is_over:
            try:
                if self._reading is None:
                    self._reading = winapi.ReadFile(self._file.descriptor, _BUFFER_BYTES, True)[0]
                # A read that was cancelled with its thread returns no bytes, and is restarted.
                if self._reading.GetOverlappedResult(False)[1] == win32.INCOMPLETE:
                    return
                self._unparsed += self._reading.getbuffer()
            except OSError:
                self.is_over = True
            self._reading = None
            self._parse()

    def _parse(self) -> None:
        unparsed = self._unparsed
        while len(unparsed) >= _RECORD.size:
            kind, number, size = _RECORD.unpack_from(unparsed)
            if len(unparsed) < (end := _RECORD.size + size):
                return
            if kind == _DATA:
                self.files += map(File, struct.unpack_from(f"<{number}Q", unparsed, _RECORD.size))
                self.data += unparsed[_RECORD.size + 8 * number : end]
            elif kind == _HELLO:
                with contextlib.suppress(OSError):  # the peer has died, as the next read shows
                    self.peer = File(winapi.OpenProcess(winapi.PROCESS_DUP_HANDLE, False, number))
            else:
                self.is_over = True
            del unparsed[:end]

    def put(self, kind: int, number: int = 0, body: bytes = b"") -> None:
        record = _RECORD.pack(kind, number, len(body)) + body
        begin = functools.partial(winapi.WriteFile, self._file.descriptor, record, True)
        if kind == _DATA and threading.current_thread() is not threading.main_thread():
            with contextlib.suppress(RuntimeError):  # the program is ending
                begin = functools.partial(_writer.submit(begin).result)
        write, outcome = begin()
        if outcome:
            self._writes.append(write)

    @property
    def is_writing(self) -> bool:
        while self._writes and win32.wait_for_any([self._writes[0].event], 0):
            with contextlib.suppress(OSError):
                self._writes.popleft().GetOverlappedResult(True)
        return bool(self._writes)

    def under_way(self, *, reading: bool, writing: bool) -> list[Any] | None:
        """Return the pending operations to wait for, or None if there is no need to wait."""
        with self.lock:
            self.take_in()
            if reading and (self.data or self.is_over):
                return None
            if writing and (self.peer or self.is_over) and not self.is_writing:
                return None
            writes = [self._writes[0]] if writing and self.is_writing else []
            return writes if self.is_over else [self._reading, *writes]

    def wait_for_room(self) -> None:
        while (operations := self.under_way(reading=False, writing=True)) is not None:
            _wait([one.event for one in operations], _SLICE_SECONDS)

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self.put(_END)  # again, since the first may have been cancelled with its thread
        while True:
            self.take_in()
            self.data.clear()
            self.files.clear()
            writes = [self._writes[0]] if self.is_writing else []
            if not (operations := writes if self.is_over else [self._reading, *writes]):
                break
            win32.wait_for_any([one.event for one in operations], win32.FOREVER)
        self.release()

    def release(self) -> None:
        self.files.clear()
        self._file.close()
        self.peer = None


class Connection:
    """An end of a pipe, which carries bytes and files."""

    def __init__(self, file: File) -> None:
        self.descriptor = self._pipe = _Pipe(File(file.detach()))
        self._has_stopped = self._is_closed = False
        with contextlib.suppress(OSError):
            self._pipe.put(_HELLO, os.getpid())

    def write(self, data: bytes | memoryview, files: list[File], block: bool) -> int:
        pipe = self._pipe
        if self._has_stopped:
            raise BrokenPipeError
        if block and (files or pipe.is_writing):
            pipe.wait_for_room()
        with pipe.lock:
            if files and pipe.peer is None:
                pipe.take_in()
            if pipe.is_writing or (files and pipe.peer is None and not pipe.is_over):
                raise BlockingIOError
            try:
                peer = -2 if pipe.peer is None else pipe.peer.descriptor  # -2 is no process
                sent = [handles.duplicate(file.descriptor, peer) for file in files]
                pipe.put(_DATA, len(sent), struct.pack(f"<{len(sent)}Q", *sent) + data)
            except OSError as error:
                pipe.take_in()
                if pipe.is_over or isinstance(error, PermissionError):  # the peer is exiting
                    raise BrokenPipeError from error
                raise
        if block and pipe.is_writing:
            pipe.wait_for_room()
        return len(data)

    def read(self) -> tuple[bytes, list[File]]:
        pipe = self._pipe
        if self._is_closed:
            return b"", []
        with pipe.lock:
            if not pipe.data:
                pipe.take_in()
            if not pipe.data and not pipe.is_over:
                raise BlockingIOError
            data, files = bytes(pipe.data), pipe.files
            pipe.data, pipe.files = bytearray(), []
        return data, files

    def stop_writing(self) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            with self._pipe.lock, contextlib.suppress(OSError):
                self._pipe.put(_END)

    def close(self, _is_finalizing: Any = sys.is_finalizing) -> None:
        if self._is_closed or _is_finalizing():
            return
        self._is_closed = True
        self.stop_writing()
        if self._pipe.is_over and not self._pipe.is_writing:
            self._pipe.release()
            return
        # Avoid `threading`, which takes locks, since this may run in a finalizer.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(self._pipe.finish, ())


def _wait(events: list[int], seconds: float) -> None:
    if not events:
        time.sleep(seconds)
    elif len(events) <= win32.MAX_WAITED:
        win32.wait_for_any(events, math.ceil(1000 * seconds))
    else:
        win32.wait_for_any(events[: win32.MAX_WAITED], 1)


class Poller:
    """Waits for any of several connections or events."""

    def __init__(self) -> None:
        self._watched: dict[Any, tuple[Waitable, bool]] = {}

    def watch(self, source: Waitable, *, writing: bool = False) -> None:
        self._watched[source.descriptor] = source, writing

    def forget(self, source: Waitable) -> None:
        if self._watched.get(source.descriptor, (None,))[0] is source:
            del self._watched[source.descriptor]

    def wait(self, seconds: float | None) -> list[Waitable]:
        deadline = math.inf if seconds is None else time.perf_counter() + seconds
        while True:
            ready, events, operations = [], [], []
            for descriptor, (source, writing) in list(self._watched.items()):
                if type(descriptor) is not _Pipe:
                    events.append(descriptor)
                    ready += [source] * win32.wait_for_any([descriptor], 0)
                elif (begun := descriptor.under_way(reading=True, writing=writing)) is None:
                    ready.append(source)
                else:
                    operations += begun  # holding these keeps their events open
            if ready or (left := deadline - time.perf_counter()) <= 0:
                return ready
            _wait(events + [one.event for one in operations], min(left, _SLICE_SECONDS))


class Wakeup:
    """Lets another thread end a poller's wait."""

    def __init__(self) -> None:
        self.writer = File(win32.CreateEvent(None, True, False, None))
        self.descriptor = self.writer.descriptor

    def set(self) -> None:
        win32.SetEvent(self.descriptor)

    def clear(self) -> None:
        win32.ResetEvent(self.descriptor)
