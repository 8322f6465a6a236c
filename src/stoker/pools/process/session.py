"""The trainer's connection to a launcher, for one group of workers. Runs in the trainer."""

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

_PATIENCE_SECONDS = UNWIND_SECONDS + 5
_running: weakref.WeakSet["Session"] = weakref.WeakSet()
_unfinished: set["Session"] = set()


class Session:
    def __init__(self, control: Channel, owner: object, child: int | None = None) -> None:
        self.control = control
        self.owner = weakref.ref(owner)
        self.records: dict[int, Record] = {}
        self.exits: deque[int] = deque()
        self.kept: object = None
        """Objects that must stay alive because a worker may still be unpickling them."""
        self.serialize: Callable[[object], Serialized] = serialize
        """The function that pickles values for these workers."""
        self.fork_seconds = 0.0
        self.threads_at_fork: list[str] = []
        self.stopped = False
        self.inherited = False
        self._child = child  # a launcher that serves this session alone, and must be reaped
        self._reading = threading.RLock()
        _running.add(self)
        forks.register(self)

    def listen(self, seconds: float | None) -> None:
        """Process the launcher's messages, waiting up to `seconds` for the first."""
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
        """Mark the remaining workers as dead, since the launcher closed without reporting them."""
        for record in self.records.values():
            record.exitcode = 0 if record.pid is None else signals.KILLED
        self.records.clear()

    def stop(self) -> None:
        """Tell the launcher to end the workers, without waiting for them."""
        self.control.stop_sending()
        _unfinished.add(self)
        self.stopped = True

    def __del__(self) -> None:
        """Stop the session, in case an interrupt came before any pool owned it."""
        if not getattr(self, "stopped", True):
            self.stop()

    def finish(self, *, wait: bool) -> None:
        """Wait for a stopped session's workers to exit, and with `wait` for its launcher too."""
        with self._reading:
            deadline = time.monotonic() + _PATIENCE_SECONDS + FINISH_SECONDS * len(self.records)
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
    """Wait for all stopped sessions' workers to exit, and for the launchers that `wait` selects."""
    for session in list(_running) if _running else ():
        # The traceback of an interrupted iter() can hold a session that no iterator owns.
        if not session.stopped and not session.records and wait(session):
            session.stop()
    for session in list(_unfinished):
        session.finish(wait=wait(session))
