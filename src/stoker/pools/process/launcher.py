"""The launcher, which starts, reaps and ends workers. Runs in the launcher.

The launcher starts no thread, and runs no torch operation that would, so it stays safe to fork.
"""

import abc
import gc
import math
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess

from stoker import torch_internals
from stoker.fetch.progress import BATCH, NOTHING, STOP
from stoker.pools.process.control import Exited, NotStarted, Start, Started, Terminate
from stoker.pools.process.status_page import StatusPage
from stoker.system import forks, signals
from stoker.system.connections import Poller, Waitable, Wakeup
from stoker.system.memory import File
from stoker.system.processes import ProcessWatch
from stoker.transport.channel import Channel

FINISH_SECONDS = 5.0
"""How long a worker may take to finish its sample and exit before SIGTERM, as under torch."""
UNWIND_SECONDS = 0.5
"""The time between SIGTERM and SIGKILL."""


@dataclass
class Child:
    process: BaseProcess
    deadline: float | None = None
    terminated: bool = False
    status_page: File | None = None
    exit_seconds: float = 0.0
    """The further time that it gets at its deadline, if it has no sample in hand by then."""

    def end_by(self, deadline: float) -> None:
        if not self.terminated and (self.deadline is None or deadline < self.deadline):
            self.deadline = deadline

    def enforce(self, now: float) -> None:
        if self.deadline is None or now < self.deadline:
            return
        page, extension, self.exit_seconds = self.status_page, self.exit_seconds, 0.0
        if self.terminated:
            self.process.kill()
            self.deadline = None
        elif extension and page is not None and StatusPage(page).progress[BATCH] == NOTHING:
            self.deadline = now + extension
        else:
            self.process.terminate()
            self.terminated, self.deadline = True, now + UNWIND_SECONDS


@dataclass
class Group(abc.ABC):
    """The workers of one iterator."""

    control: Channel
    pending: deque[Start] = field(default_factory=deque)
    children: dict[int, Child] = field(default_factory=dict)
    dismissed: bool = False

    def listen(self) -> None:
        while not self.dismissed and self.control.wait(0):
            messages = self.control.receive()
            for message in messages:
                self._obey(message)
            if self.control.ended:
                self.dismiss()
            elif not messages:
                return

    def _obey(self, message: object) -> None:
        match message:
            case Start():
                self.pending.append(message)
            case Terminate(serial) if serial in self.children:
                self.children[serial].end_by(time.monotonic())
            case Terminate():
                pass
            case _:
                raise TypeError(f"The launcher cannot act on {message!r}")

    def dismiss(self) -> None:
        self.dismissed = True
        self.pending.clear()
        for child in self.children.values():
            child.end_by(time.monotonic() + FINISH_SECONDS)
            # torch waits for one worker after another, so their exit handlers have that long.
            child.exit_seconds = FINISH_SECONDS * (len(self.children) - 1)

    @property
    def can_start(self) -> bool:
        return bool(self.pending)

    @abc.abstractmethod
    def start_one(self) -> None: ...

    def exits(self) -> list[Waitable]:
        """Return what becomes readable when a worker exits. A launcher process uses SIGCHLD."""
        return []

    def reap(self) -> None:
        now = time.monotonic()
        for serial, child in list(self.children.items()):
            if (code := child.process.exitcode) is None:
                child.enforce(now)
            else:
                child.process.close()
                del self.children[serial]
                self.control.post(Exited(serial, code))


@dataclass(kw_only=True)
class ForkingGroup(Group):
    work: Callable[[Start], None]
    """The function that a new worker runs."""
    files: Sequence[File | None] = ()
    """The files that the workers inherit."""
    process_class: type[BaseProcess] | None = None
    """The class of a worker's process. None means multiprocessing's own for a fork."""

    def start_one(self) -> None:
        start = self.pending.popleft()
        process_class = self.process_class or multiprocessing.get_context("fork").Process
        process = process_class(target=self.work, args=(start,), daemon=True)
        try:
            with signals.held(), forks.keeping(start.channel, start.status_page, *self.files):
                process.start()
        except OSError as error:
            self.control.post(NotStarted(start.serial, str(error)))
        else:
            self.children[start.serial] = Child(process, status_page=start.status_page)
            self.control.post(Started(start.serial, process.pid or 0))
        start.channel.close()


class Service:
    """Processes that a launcher keeps between groups. This base class keeps none."""

    @property
    def due_at(self) -> float:
        """The time at which `tend` must next be called, even if nothing happens."""
        return math.inf

    def channels(self) -> Iterable[Channel]:
        """Return the channels on which those processes may send messages."""
        return ()

    def tend(self, *, closing: bool) -> None:
        """Handle the processes' messages and deadlines.

        `closing` means no more groups will come.
        """


class Launcher:
    """Serves groups of workers until the last group has ended, or the trainer has."""

    def __init__(self, trainer: int | None) -> None:
        """Watch the trainer with this pid.

        None means that the launcher is a thread of the trainer.
        """
        self.groups: list[Group] = []
        self.requests: Channel | None = None
        """A channel for requests for more groups, which are passed to `admit`."""
        self.admit: Callable[[object], None] = lambda _message: None
        self.service = Service()
        self._trainer = None if trainer is None else ProcessWatch(trainer)
        self._wakeup, self._gives_up = Wakeup(), False

    def give_up(self) -> None:
        """End every worker, as if the trainer had exited. Called from another thread."""
        self._gives_up = True
        self._wakeup.set()

    def claim_signals(self) -> None:
        signals.set_for_launcher(self._wakeup.writer)

    def run(self) -> None:
        while self.groups or self.requests is not None:
            self._wait()
            if self._gives_up or (self._trainer and self._trainer.has_ended):
                self._abandon()
            self._read_requests()
            self._listen()
            self.service.tend(closing=self.requests is None)
            self._serve_groups()

    def _listen(self) -> None:
        for group in self.groups:
            group.listen()

    def _serve_groups(self) -> None:
        for group in list(self.groups):
            if group.can_start:
                group.start_one()
            group.reap()
            group.control.flush()
            if group.dismissed and not group.children:
                group.control.close()
                self.groups.remove(group)

    def _read_requests(self) -> None:
        if self.requests is not None:
            for message in self.requests.receive():
                self.admit(message)
            if self.requests.ended:
                self.requests = None

    def _abandon(self) -> None:
        self.requests = self._trainer = None
        for group in self.groups:
            group.dismiss()
            for child in group.children.values():
                # the trainer can no longer tell the worker to stop
                if child.status_page is not None:
                    StatusPage(child.status_page).progress[STOP] = 1

    def _wait(self) -> None:
        poller = Poller()
        event = self._trainer.event if self._trainer else None
        for source in (self._wakeup, event, self.requests):
            if source is not None:
                poller.watch(source)
        waits = [] if event else [ProcessWatch.BLIND_SECONDS]
        now = time.monotonic()
        if self.service.due_at < math.inf:
            waits.append(self.service.due_at - now)
        for channel in self.service.channels():
            poller.watch(channel, writing=channel.backed_up)
        for group in self.groups:
            for exit_event in group.exits():
                poller.watch(exit_event)
            if not group.dismissed:
                poller.watch(group.control, writing=group.control.backed_up)
            if group.can_start:
                waits.append(0)
            waits += [c.deadline - now for c in group.children.values() if c.deadline is not None]
        if self._wakeup in poller.wait(min(waits, default=None)):
            self._wakeup.clear()


def serve(trainer: int, prepare: Callable[[Launcher], object]) -> None:
    # The collector would finalize the trainer's garbage here, and touch every page of its heap.
    gc.freeze()
    launcher = Launcher(trainer)
    launcher.claim_signals()
    torch_internals.allow_children()
    prepare(launcher)
    launcher.run()
