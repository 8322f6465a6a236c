"""The trainer's channel to a launcher, about one group of workers. Runs in the trainer."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from stoker.pools.interface import Record
from stoker.pools.process.control import Exited, NotStarted, Started
from stoker.pools.process.launcher import FINISH_SECONDS, UNWIND_SECONDS
from stoker.system import forks, processes, signals
from stoker.transport.channel import Channel
from stoker.transport.codec import Serialized, serialize

_PATIENCE_SECONDS = FINISH_SECONDS + UNWIND_SECONDS + 5
_running: weakref.WeakSet["Session"] = weakref.WeakSet()
_unfinished: set["Session"] = set()


class Session:
    def __init__(self, control: Channel, owner: object, child: int | None = None) -> None:
        self.control = control
        self.owner = weakref.ref(owner)
        self.records: dict[int, Record] = {}
        self.exits: deque[int] = deque()
        self.kept: object = None
        """What a worker may still be loading."""
        self.serialize: Callable[[object], Serialized] = serialize
        """How to pickle for these workers."""
        self.fork_seconds = 0.0
        self.threads_at_fork: list[str] = []
        self.stopped = False
        self.inherited = False
        self._child = child  # a launcher that serves this session alone, and must be reaped
        self._reading = threading.RLock()
        _running.add(self)
        forks.register(self)

    def listen(self, seconds: float | None) -> None:
        """Take in the launcher's news, waiting that long for some."""
        with self._reading:
            if self.control.ended:
                return
            self.control.flush()
            if not self.control.wait(seconds):
                return
            for message in self.control.receive():
                self._note(message)
            if self.control.ended:
                self._write_off()

    def _note(self, message: Started | NotStarted | Exited) -> None:
        record = self.records[message.serial]
        match message:
            case Started(_, pid):
                record.pid = pid
                return
            case NotStarted(_, reason):
                record.exitcode, record.refusal = 1, reason
            case Exited(_, exitcode):
                record.exitcode = exitcode
        self.exits.append(message.serial)
        del self.records[message.serial]

    def _write_off(self) -> None:
        """The launcher has closed. A worker that it did not report as gone has died with it."""
        for record in self.records.values():
            record.exitcode = 0 if record.pid is None else signals.KILLED
        self.records.clear()

    def stop(self) -> None:
        """Have the workers ended, without waiting for it."""
        self.control.stop_sending()
        _unfinished.add(self)
        self.stopped = True

    def __del__(self) -> None:
        """An interrupt may come before any pool owns it."""
        if not getattr(self, "stopped", True):
            self.stop()

    def finish(self, *, wait: bool) -> None:
        """Wait for a stopped session's workers to exit, and with `wait` for its launcher too."""
        with self._reading:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not self.control.ended and self.control.wait(deadline - time.monotonic()):
                self.listen(0)
            self._reap(wait or not self.control.ended)

    def _reap(self, wait: bool) -> None:
        if self._child is not None and not processes.reap(self._child, kill=wait):
            return
        self._child = self.kept = None
        self.control.close()
        _unfinished.discard(self)

    def disown(self) -> None:
        self.stopped = self.inherited = True
        self._child, self._reading = None, threading.RLock()
        _unfinished.discard(self)


def finish_stopped(wait: Callable[[Session], bool] = lambda _session: False) -> None:
    """Wait until no dismissed worker can write any more, and for the chosen sessions' launchers."""
    for session in list(_running) if _running else ():
        # The traceback of an interrupted iter() can hold one that no iterator came to own.
        if not session.stopped and not session.records and wait(session):
            session.stop()
    for session in list(_unfinished):
        session.finish(wait=wait(session))
