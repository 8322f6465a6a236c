"""The trainer's handle on one local worker. Runs in the trainer."""

import time

from stoker.fetch.progress import STOP
from stoker.pools.interface import Record
from stoker.pools.process.control import Start, Terminate
from stoker.pools.process.session import Session
from stoker.pools.process.status_page import StatusPage
from stoker.system import signals
from stoker.system.connections import connected_pair
from stoker.system.memory import File
from stoker.transport.buffers import MappedBuffers
from stoker.transport.channel import Channel

_STACK_SECONDS = 0.5


class WorkerProcess:
    """A worker's channel, status page and buffers, with the usual methods of a `Process`."""

    def __init__(self, session: Session, serial: int, worker: int) -> None:
        self.serial, self.worker = serial, worker
        self.buffers = MappedBuffers()
        self.status_page, page_file = StatusPage.create()
        ours, theirs = connected_pair()
        self.channel = Channel(ours)
        self.record = Record()
        self.ended_by_user = False
        self._session = session
        self.far_end: File | None = theirs
        """The worker's end, kept until it arrives: macOS empties a socket that is only in transit.
        """
        self.request: Start | None = Start(serial, theirs, page_file)

    def post(self, message: object) -> None:
        self.channel.post(message)

    def start(self) -> None:
        """Ask the launcher to start the worker. Work can be posted before it has started."""
        if self.request is not None and not self._session.stopped:
            self._session.records[self.serial] = self.record
            self._session.control.post(self.request)
            self.request = None
            self._session.control.flush()

    @property
    def is_starting(self) -> bool:
        return self.request is None and self.record.pid is None and self.record.exitcode is None

    def stack(self) -> str:
        """Return the worker's Python stack, now or at its crash. Empty if it does not answer."""
        text = self.status_page.new_text()
        if self.record.pid is not None and self.exitcode is None:
            text, deadline = "", time.monotonic() + _STACK_SECONDS
            signals.ask_for_stack(self.record.pid)
            # A signal handler writes the stack, and no event marks its end, so read until it stops
            # growing.
            while time.monotonic() < deadline:
                time.sleep(0.02)
                if not (more := self.status_page.new_text()) and text:
                    break
                text += more
        return text.partition("\nExtension modules:")[0].strip()

    def release(self) -> None:
        """Tell the worker to exit, and release its channel and idle buffers."""
        if not self._session.inherited:
            self.status_page.progress[STOP] = 1
            self.channel.stop_sending()
        if self.request is not None:
            self.request, self.record.exitcode = None, 0
        self.channel.close()
        self.far_end = None
        self.buffers.close()

    @property
    def pid(self) -> int | None:
        self.start()
        while self.record.pid is None and self._may_run():
            self._session.listen(None)
        return self.record.pid

    @property
    def exitcode(self) -> int | None:
        self._session.listen(0)
        return self.record.exitcode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._may_run():
            self._session.listen(None if deadline is None else deadline - time.monotonic())
            if deadline is not None and time.monotonic() >= deadline:
                return

    def terminate(self) -> None:
        if self.pid is not None and not self._session.stopped:
            self.ended_by_user = True
            self.status_page.progress[STOP] = 1
            self._session.control.post(Terminate(self.serial))
            self._session.control.flush()

    def _may_run(self) -> bool:
        return self.record.exitcode is None and not self._session.control.ended
