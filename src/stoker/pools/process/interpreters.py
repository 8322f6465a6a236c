"""Spawned interpreters, kept from one group to the next. Runs in the launcher.

An interpreter gets its worker only after it has answered `Import`. Until then the worker's channel
is unread, so a kept one that has died or stalled is replaced without the trainer noticing.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker import torch_internals
from stoker.pools.process import interpreter
from stoker.pools.process.control import (
    Assign,
    Done,
    Exited,
    Import,
    NotStarted,
    Prepare,
    Prepared,
    Ready,
    Request,
    Restoring,
    Start,
    Started,
)
from stoker.pools.process.imported import GeneratorState, Path
from stoker.pools.process.launcher import Child, Group, Service
from stoker.system import host, signals
from stoker.system.connections import Waitable, connected_pair
from stoker.transport.channel import Channel

IDLE_SECONDS = 300.0
"""An interpreter that nobody has used for this long is ended."""
_RESTORE_SECONDS = 4.0
_ANSWER_SECONDS = 5.0  # for a kept one
_IMPORT_SECONDS = 20.0  # a new one that is older, and that its group gave up on, may be stuck


@dataclass(kw_only=True)
class Interpreter(Child):
    line: Channel
    born: float = field(default_factory=time.monotonic)
    has_answered: bool = False
    has_served: bool = False
    is_restoring: bool = False
    generators: list[GeneratorState] = field(default_factory=list)
    unanswered: int = 0
    setup: str = ""
    """The `Request.setup` that it has run, and cannot undo."""
    group: "SpawningGroup | None" = None
    serial: int = 0
    start: Start | None = None
    """The worker that it is about to become."""
    announced: bool = False

    def suits(self, request: Request) -> bool:
        return not self.terminated and not self.line.ended and self.setup in ("", request.setup)

    def end_by(self, deadline: float) -> None:
        if not self.is_restoring:
            super().end_by(deadline)

    def announce(self, group: Group) -> None:
        if not self.announced:
            self.announced = True
            group.control.post(Started(self.serial, self.process.pid or 0))

    def leave_group(self, exitcode: int) -> None:
        if (group := self.group) is not None:
            del group.children[self.serial]
            if self.start is not None and not self.announced and not group.dismissed:
                group.pending.appendleft(self.start)
            else:
                group.control.post(Exited(self.serial, exitcode))
        self.group = self.start = None
        if not self.terminated:
            self.deadline = time.monotonic() + IDLE_SECONDS

    def hear(self, message: Ready | Restoring | Done) -> None:
        if self.terminated:
            return
        self.is_restoring = type(message) is Restoring
        if self.is_restoring:
            self.deadline = time.monotonic() + _RESTORE_SECONDS
            return
        if type(message) is Done:
            self.leave_group(0)
            return
        self.has_answered, self.unanswered = True, self.unanswered - 1
        if (group := self.group) is not None and self.start is not None and not self.unanswered:
            if not self.announced:
                self.deadline = None
            self.announce(group)
            self.line.post(Assign(self.start, group.request.payload))
            self.start, self.setup, self.has_served = None, group.request.setup, True


class _Exit(NamedTuple):
    descriptor: int


class Interpreters(Service):
    def __init__(self, trainer: int) -> None:
        self._trainer = trainer
        self._all: list[Interpreter] = []
        self._prepare: Prepare | None = None
        self._on_prepared: Callable[[Prepared | None], None] = lambda _prepared: None
        self._digests = defaultdict[Path, dict[int | None, str]](dict)
        """What each process's import made of the generator at each path."""

    def prepare_each(self, message: Prepare, tell: Callable[[Prepared | None], None]) -> None:
        """For a launcher that has not imported the script. `tell` hears None of an exit."""
        self._prepare, self._on_prepared = message, tell

    def witness(self, pid: int | None, generators: Iterable[GeneratorState]) -> None:
        for path, digest in generators:
            self._digests[path].setdefault(pid, digest)

    def seeded_for(self, one: Interpreter) -> frozenset[str] | None:
        """None while no other import can show whether one of its generators is seeded."""
        others = [
            [digest for pid, digest in self._digests[path].items() if pid != one.process.pid]
            for path, _ in one.generators
        ]
        return frozenset(itertools.chain(*others)) if all(others) else None

    def _suits(self, one: Interpreter, request: Request) -> bool:
        return one.suits(request) and (not one.has_served or self.seeded_for(one) is not None)

    def idle(self, request: Request) -> Interpreter | None:
        fit = [one for one in self._all if one.group is None and self._suits(one, request)]
        return min(fit, key=lambda one: one.setup != request.setup, default=None)

    def expects_one(self, request: Request) -> bool:
        """Whether one is finishing an earlier epoch, which is quicker than a spawn."""
        return any(x.group and x.group.dismissed and self._suits(x, request) for x in self._all)

    def spawn_up_to(self, count: int) -> None:
        with contextlib.suppress(OSError):  # a worker's start meets it again, and reports it
            for _ in range(count - len(self._all)):
                self.spawn().deadline = time.monotonic() + IDLE_SECONDS
        if not self._all:
            self._on_prepared(None)

    def spawn_for(self, request: Request) -> Interpreter:
        """One that ran the same function with other values makes room, so that none pile up."""
        function = request.setup.partition("\n")[0] + "\n"
        for one in self._all:
            if one.group is None and one.setup.startswith(function) and not one.terminated:
                one.end_by(time.monotonic())
                one.enforce(time.monotonic())
                break
        return self.spawn()

    def spawn(self) -> Interpreter:
        ours, theirs = connected_pair()
        process = multiprocessing.get_context("spawn").Process(
            target=interpreter.main, args=(theirs, self._trainer, os.getpid()), daemon=True
        )
        with signals.held():
            torch_internals.spawn_apart(process, imports_main=self._prepare is None)
        host.take_along(process.sentinel)
        theirs.close()
        self._all.append(one := Interpreter(process, line=Channel(ours)))
        if self._prepare is not None:
            one.line.post(self._prepare)
            one.line.flush()
        return one

    def watched(self) -> Iterator[tuple[Channel, Waitable, float]]:
        return ((x.line, _Exit(x.process.sentinel), x.deadline or math.inf) for x in self._all)

    def tend(self, *, closing: bool) -> None:
        for one in list(self._all):
            for message in [] if one.line.ended else one.line.receive():
                self._hear(one, message)
            one.line.flush()
            if closing and one.group is None:
                one.terminated = True
                one.process.kill()
            if (code := one.process.exitcode) is None:
                one.enforce(time.monotonic())
            elif one.line.ended or not one.line.wait(0) or one.line.backed_up:
                one.leave_group(code)
                one.process.close()
                one.line.close()
                self._all.remove(one)
                self._on_prepared(None)

    def _hear(self, one: Interpreter, message: Prepared | Ready | Restoring | Done) -> None:
        if isinstance(message, Prepared):
            self._on_prepared(message)
            return
        if isinstance(message, Ready):
            one.generators = message.generators
            self.witness(one.process.pid, one.generators)
        one.hear(message)

    def kill_all(self) -> None:
        for one in self._all:
            one.process.kill()
            one.process.join()


@dataclass(kw_only=True)
class SpawningGroup(Group):
    interpreters: Interpreters
    request: Request

    @property
    def can_start(self) -> bool:
        pool, request = self.interpreters, self.request
        return bool(self.pending and (pool.idle(request) or not pool.expects_one(request)))

    def start_one(self) -> None:
        start = self.pending.popleft()
        try:
            one = self.interpreters.idle(self.request) or self.interpreters.spawn_for(self.request)
        except OSError as error:
            self.control.post(NotStarted(start.serial, str(error)))
            return
        self.children[start.serial] = one
        one.group, one.serial, one.start, one.announced = self, start.serial, start, False
        one.deadline = time.monotonic() + _ANSWER_SECONDS if one.has_answered else None
        if not one.has_answered:
            one.announce(self)
        one.unanswered += 1
        seeded = self.interpreters.seeded_for(one) or frozenset()
        one.line.post(Import(self.request.payload.environment, list(self.request.modules), seeded))
        one.line.flush()

    def dismiss(self, seconds: float) -> None:
        self.dismissed = True
        for one in list(self.children.values()):
            assert isinstance(one, Interpreter)
            is_sound = one.has_answered or time.monotonic() < one.born + _IMPORT_SECONDS
            if one.start is not None and is_sound:
                one.leave_group(0)
        super().dismiss(seconds)

    def reap(self) -> None:
        """`Interpreters.tend` does that."""
