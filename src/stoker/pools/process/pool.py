"""Workers on this machine, and the one call that waits for them all. Runs in the trainer."""

import atexit
import weakref
from typing import Any, ClassVar

from stoker.pools.interface import Died, PoolTraits, WorkerHandle
from stoker.pools.process.handle import WorkerProcess
from stoker.pools.process.session import Session, finish_stopped
from stoker.pools.process.traps import likely_causes
from stoker.system.connections import Poller, Waitable
from stoker.transport.buffers import DroppedBuffer, NewBuffer
from stoker.transport.codec import Serialized

_pools: weakref.WeakSet["ProcessPool"] = weakref.WeakSet()


class LauncherLost(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The process that starts this loader's workers exited unexpectedly, and its workers "
            "went with it. If nobody killed it, memory most likely ran out. Call iter() on the "
            "loader again for new workers."
        )


Event = tuple[WorkerProcess, Any]


class ProcessPool:
    traits: ClassVar = PoolTraits(shares_memory=True, copies_batches=False, survives_crashes=True)

    def __init__(self, session: Session) -> None:
        self.session, self.fork_seconds = session, session.fork_seconds
        self.workers: dict[int, WorkerProcess] = {}
        self.waiting = False
        """True only while blocked in `wait`, where an interrupt leaves the pool consistent."""
        self._by_serial: dict[int, WorkerProcess] = {}
        self._by_channel: dict[Waitable, WorkerProcess] = {}
        self._unflushed: set[WorkerProcess] = set()
        self._serials = 0
        self._poller = Poller()
        self._poller.watch(session.control)
        _pools.add(self)

    def serialize(self, value: object) -> Serialized:
        return self.session.serialize(value)

    def wake_on(self, source: Waitable) -> None:
        """Make `wait` also return when `source` is readable."""
        self._poller.watch(source)

    def add(self, worker: int) -> WorkerProcess:
        """Register a worker. Its process starts when it is first given work."""
        self._serials += 1
        process = WorkerProcess(self.session, self._serials, worker)
        self.workers[worker] = self._by_serial[process.serial] = process
        self._by_channel[process.channel] = process
        self._poller.watch(process.channel)
        return process

    def remove(self, handle: WorkerHandle) -> None:
        process = self.workers[handle.worker]
        self._unwatch(process)
        self._unflushed.discard(process)
        del self.workers[process.worker], self._by_serial[process.serial]
        process.release()

    def _unwatch(self, process: WorkerProcess) -> None:
        if self._by_channel.pop(process.channel, None) is not None:
            self._poller.forget(process.channel)

    def submit(self, worker: int, message: object) -> None:
        """Queue a message for `flush`, and start the worker if it has not been started."""
        process = self.workers[worker]
        if process.request is not None:
            process.start()
        process.channel.post(message)
        self._unflushed.add(process)

    def flush(self) -> None:
        """Write what each socket has room for. `wait` writes the rest."""
        for process in list(self._unflushed):
            channel = process.channel
            if returns := process.buffers.returns():
                channel.post(returns)
            was_backed_up = channel.backed_up
            if channel.flush():
                self._unflushed.discard(process)
            if channel.backed_up != was_backed_up and not channel.ended:
                self._poller.watch(channel, writing=channel.backed_up)

    def return_buffers(self) -> None:
        """Return released buffers to the workers now, when no task is coming to carry them."""
        self._unflushed.update(self.workers.values())
        self.flush()

    def wait(self, seconds: float | None) -> list[Event]:
        """Wait up to `seconds` for messages or deaths, and return them."""
        session, events = self.session, list[Event]()
        control = session.control
        if session.exits or control.ended:
            seconds = 0
        if backed_up := control.backed_up:
            self._poller.watch(control, writing=True)
        self.waiting = True
        ready = self._poller.wait(seconds)
        self.waiting = False
        if backed_up:
            self._poller.watch(control)
        for source in ready:
            if source is control:
                session.listen(0)
            elif process := self._by_channel.get(source):
                self._read(process, events)
        if self._unflushed:
            self.flush()
        while session.exits:
            if process := self._by_serial.get(session.exits.popleft()):
                while not process.channel.ended and process.channel.wait(0):
                    self._read(process, events)
                events.append((process, Died()))
        if control.ended:
            raise LauncherLost
        return events

    def _read(self, process: WorkerProcess, events: list[Event]) -> None:
        process.far_end = None
        for message in process.channel.receive():
            kind = type(message)
            if kind is NewBuffer:
                process.buffers.add(message)
            elif kind is DroppedBuffer:
                process.buffers.drop(message.buffer)
            else:
                events.append((process, message))
        if process.channel.ended:
            self._unwatch(process)

    def explain(self, handle: WorkerHandle, stack: str) -> list[str]:
        if handle.record.pid is None:
            return [f"Worker {handle.worker} has not been started: the launcher is stuck."]
        return likely_causes(self.session, handle.record.pid, stack)

    def close(self) -> None:
        """End the workers without waiting for them.

        Safe to repeat, and to call from a finalizer.
        """
        if not self.session.stopped:
            self.session.stop()
        for process in self._by_serial.values():
            process.release()
        self._by_serial.clear()


@atexit.register
def close_all() -> None:
    for pool in list(_pools):
        pool.close()
    finish_stopped(wait=lambda _session: True)
