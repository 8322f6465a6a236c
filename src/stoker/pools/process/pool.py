"""Workers on this machine, and the one call that waits for them all. Runs in the trainer."""

import atexit
import select
import weakref
from typing import Any

from stoker.pools.interface import Died, Member
from stoker.pools.process.handle import WorkerProcess
from stoker.pools.process.session import Session, finish_stopped
from stoker.transport.buffers import DroppedBuffer, NewBuffer
from stoker.transport.codec import Frozen

_pools: weakref.WeakSet["LocalPool"] = weakref.WeakSet()


class LauncherLost(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The process that starts this loader's workers exited unexpectedly, and its workers "
            "went with it. If nobody killed it, memory most likely ran out. Call iter() on the "
            "loader again for new workers."
        )


Event = tuple[WorkerProcess, Any]


class LocalPool:
    def __init__(self, session: Session) -> None:
        self.session, self.fork_seconds = session, session.fork_seconds
        self.workers: dict[int, WorkerProcess] = {}
        self.waiting = False
        """True only while blocked. An interrupt that finds it so has broken nothing."""
        self._by_serial: dict[int, WorkerProcess] = {}
        self._by_descriptor: dict[int, WorkerProcess] = {}
        self._unflushed: set[WorkerProcess] = set()
        self._serials = 0
        self._poller = select.poll()
        self._poller.register(session.control.descriptor, select.POLLIN)
        _pools.add(self)

    def freeze(self, value: object) -> Frozen:
        return self.session.freeze(value)

    def wake_on(self, descriptor: int) -> None:
        """Have `wait` also return when this is readable."""
        self._poller.register(descriptor, select.POLLIN)

    def add(self, worker: int) -> WorkerProcess:
        """Make a place for a worker. It is forked once it is given work."""
        self._serials += 1
        process = WorkerProcess(self.session, self._serials, worker)
        self.workers[worker] = self._by_serial[process.serial] = process
        self._by_descriptor[process.channel.descriptor] = process
        self._poller.register(process.channel.descriptor, select.POLLIN)
        return process

    def remove(self, member: Member) -> None:
        process = self.workers[member.worker]
        self._deafen(process)
        self._unflushed.discard(process)
        del self.workers[process.worker], self._by_serial[process.serial]
        process.release()

    def _deafen(self, process: WorkerProcess) -> None:
        if self._by_descriptor.pop(process.channel.descriptor, None) is not None:
            self._poller.unregister(process.channel.descriptor)

    def submit(self, worker: int, message: object) -> None:
        """Queue a message for `flush`, and see that the worker runs."""
        process = self.workers[worker]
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
                self._poller.modify(channel.descriptor, channel.events)

    def return_buffers(self) -> None:
        """Hand back released buffers now, as no task is coming to carry them."""
        self._unflushed.update(self.workers.values())
        self.flush()

    def wait(self, seconds: float | None) -> list[Event]:
        """What has happened, after waiting that long for something to."""
        session, events = self.session, list[Event]()
        control = session.control
        if session.exits or control.ended:
            seconds = 0
        if backed_up := control.backed_up:
            self._poller.modify(control.descriptor, control.events)
        self.waiting = True
        ready = self._poller.poll(None if seconds is None else max(0.0, 1000 * seconds))
        self.waiting = False
        if backed_up:
            self._poller.modify(control.descriptor, select.POLLIN)
        for descriptor, _ in ready:
            if descriptor == control.descriptor:
                session.listen(0)
            elif process := self._by_descriptor.get(descriptor):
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
        for message in process.channel.receive():
            kind = type(message)
            if kind is NewBuffer:
                process.buffers.add(message)
            elif kind is DroppedBuffer:
                process.buffers.drop(message.buffer)
            else:
                events.append((process, message))
        if process.channel.ended:
            self._deafen(process)

    def close(self) -> None:
        """End the workers, without waiting for them. Safe to repeat, and from a finalizer."""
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
