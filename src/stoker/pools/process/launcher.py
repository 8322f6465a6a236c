"""The process that forks, reaps and ends workers. Runs in the launcher.

It starts no thread, nor any torch operation that would, so it stays as safe to fork as it was.
"""

import abc
import contextlib
import gc
import math
import multiprocessing
import os
import select
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import NoReturn

from stoker import torch_internals
from stoker.pools.process.control import Exited, NotStarted, Start, Started, Terminate
from stoker.system import forks, signals
from stoker.system.memory import File
from stoker.transport.channel import Channel, socket_pair

FINISH_SECONDS = 1.0
"""How long a worker may take over the sample in hand before it gets SIGTERM."""
UNWIND_SECONDS = 0.5
"""From SIGTERM to SIGKILL."""
_BLIND_SECONDS = 0.5  # between looks at the parent's pid, where its exit cannot be waited for


@dataclass
class Child:
    process: BaseProcess
    deadline: float | None = None
    terminated: bool = False

    def end_by(self, deadline: float) -> None:
        if not self.terminated and (self.deadline is None or deadline < self.deadline):
            self.deadline = deadline

    def enforce(self, now: float) -> None:
        if self.deadline is None or now < self.deadline:
            return
        if self.terminated:
            self.process.kill()
            self.deadline = None
        else:
            self.process.terminate()
            self.terminated, self.deadline = True, now + UNWIND_SECONDS


@dataclass
class Crew(abc.ABC):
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
                self.dismiss(FINISH_SECONDS)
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

    def dismiss(self, seconds: float) -> None:
        self.dismissed = True
        self.pending.clear()
        for child in self.children.values():
            child.end_by(time.monotonic() + seconds)

    @property
    def can_start(self) -> bool:
        return bool(self.pending)

    @abc.abstractmethod
    def start_one(self) -> None: ...

    @abc.abstractmethod
    def reap(self) -> None: ...


@dataclass(kw_only=True)
class ForkingCrew(Crew):
    work: Callable[[Start], None]
    """What a new worker runs."""
    files: Sequence[File | None] = ()
    """What its workers inherit."""

    def start_one(self) -> None:
        start = self.pending.popleft()
        context = multiprocessing.get_context("fork")
        process = context.Process(target=self.work, args=(start,), daemon=True)
        try:
            with signals.held(), forks.keeping(start.channel, start.board, *self.files):
                process.start()
        except OSError as error:
            self.control.post(NotStarted(start.serial, str(error)))
        else:
            self.children[start.serial] = Child(process)
            self.control.post(Started(start.serial, process.pid or 0))
        start.channel.close()
        start.board.close()

    def reap(self) -> None:
        now = time.monotonic()
        for serial, child in list(self.children.items()):
            if (code := child.process.exitcode) is None:
                child.enforce(now)
            else:
                child.process.close()
                del self.children[serial]
                self.control.post(Exited(serial, code))


class Service:
    """Processes that a launcher keeps between crews. By default, none."""

    def watched(self) -> Iterable[tuple[Channel, float]]:
        """For each, its channel and the time at which it needs tending."""
        return ()

    def tend(self, *, closing: bool) -> None:
        """With `closing`, no more crews will come."""


class Launcher:
    """Serves its crews until the last one has gone, or the trainer has."""

    def __init__(self, trainer: int) -> None:
        self.crews: list[Crew] = []
        self.door: Channel | None = None
        """A channel on which more crews may come, through `admit`."""
        self.admit: Callable[[object], None] = lambda _message: None
        self.service = Service()
        self._trainer = trainer
        self._trainer_exit = _watch_exit(trainer)
        self._woken, self._wake = socket_pair()
        os.set_blocking(self._wake.descriptor, False)
        self.claim_signals()
        torch_internals.allow_children()

    def claim_signals(self) -> None:
        signals.set_for_launcher(self._wake.descriptor)

    def run(self) -> None:
        while self.crews or self.door is not None or any(self.service.watched()):
            self._wait()
            if os.getppid() != self._trainer:
                self._abandon()
            self._answer_door()
            self._listen()
            self.service.tend(closing=self.door is None)
            self._serve_crews()

    def _listen(self) -> None:
        for crew in self.crews:
            crew.listen()

    def _serve_crews(self) -> None:
        for crew in list(self.crews):
            if crew.can_start:
                crew.start_one()
            crew.reap()
            crew.control.flush()
            if crew.dismissed and not crew.children:
                crew.control.close()
                self.crews.remove(crew)

    def _answer_door(self) -> None:
        if self.door is not None:
            for message in self.door.receive():
                self.admit(message)
            if self.door.ended:
                self.door = None

    def _abandon(self) -> None:
        self.door = self._trainer_exit = None
        for crew in self.crews:
            crew.dismiss(0)

    def _wait(self) -> None:
        poller = select.poll()
        poller.register(self._woken.descriptor, select.POLLIN)
        waits = []
        if self._trainer_exit is None:
            waits.append(_BLIND_SECONDS)
        else:
            poller.register(self._trainer_exit.descriptor, select.POLLIN)
        if self.door is not None:
            poller.register(self.door.descriptor, select.POLLIN)
        now = time.monotonic()
        for channel, deadline in self.service.watched():
            if not channel.ended:
                poller.register(channel.descriptor, channel.events)
            if deadline < math.inf:
                waits.append(deadline - now)
        for crew in self.crews:
            if not crew.dismissed:
                poller.register(crew.control.descriptor, crew.control.events)
            if crew.can_start:
                waits.append(0)
            waits += [c.deadline - now for c in crew.children.values() if c.deadline is not None]
        for descriptor, _ in poller.poll(max(0, 1000 * min(waits)) if waits else None):
            if descriptor == self._woken.descriptor:
                os.read(descriptor, 4096)


def _watch_exit(pid: int) -> File | None:
    """A descriptor that becomes readable when the process ends.

    The parent-death signal would not do: it fires when the thread that forked ends.
    """
    with contextlib.suppress(AttributeError, OSError):
        return File(os.pidfd_open(pid))
    with contextlib.suppress(AttributeError, OSError):
        bsd = vars(select)
        if "kqueue" in bsd:
            with contextlib.closing(bsd["kqueue"]()) as queue:
                exits = {"filter": bsd["KQ_FILTER_PROC"], "fflags": bsd["KQ_NOTE_EXIT"]}
                queue.control([bsd["kevent"](pid, **exits)], 0)
                return File(os.dup(queue.fileno()))
    return None


def serve(trainer: int, prepare: Callable[[Launcher], object]) -> NoReturn:
    """Be a launcher, and leave without running the exit handlers of whoever was forked."""
    code = 1
    try:
        # The collector would finalize the trainer's garbage here, and touch every page of its heap.
        gc.freeze()
        launcher = Launcher(trainer)
        prepare(launcher)
        launcher.run()
        code = 0
    except BaseException:
        traceback.print_exc()
        forks.flush_output()
    finally:
        os._exit(code)
