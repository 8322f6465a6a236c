"""Spawned interpreters, kept from one group to the next. Runs in the fork server.

An interpreter gets its worker only after it has answered `Import`. Until then the worker's channel
is unread, so a kept one that has died or stalled is replaced without the trainer noticing.
"""

import math
import multiprocessing
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from stoker.pools.process import interpreter
from stoker.pools.process.control import (
    Assign,
    Done,
    Exited,
    Import,
    NotStarted,
    Ready,
    Request,
    Start,
    Started,
)
from stoker.pools.process.launcher import Child, Group, Service
from stoker.system import signals
from stoker.system.posix import socket_pair
from stoker.transport.channel import Channel

IDLE_SECONDS = 300.0
"""An interpreter that nobody has used for this long is ended."""
_ANSWER_SECONDS = 5.0  # for a kept one
_IMPORT_SECONDS = 20.0  # a new one that is older, and that its group gave up on, may be stuck


@dataclass(kw_only=True)
class Interpreter(Child):
    line: Channel
    born: float = field(default_factory=time.monotonic)
    has_answered: bool = False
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

    def hear(self, message: Ready | Done) -> None:
        if self.terminated:
            return
        if type(message) is Done:
            self.leave_group(0)
            return
        self.has_answered, self.unanswered = True, self.unanswered - 1
        if (group := self.group) is not None and self.start is not None and not self.unanswered:
            if not self.announced:
                self.deadline = None
            self.announce(group)
            self.line.post(Assign(self.start, group.request.payload, group.seeded))
            self.start, self.setup = None, group.request.setup


class Interpreters(Service):
    def __init__(self, trainer: int) -> None:
        self._trainer = trainer
        self._all: list[Interpreter] = []

    def idle(self, request: Request) -> Interpreter | None:
        fit = [one for one in self._all if one.group is None and one.suits(request)]
        return min(fit, key=lambda one: one.setup != request.setup, default=None)

    def expects_one(self, request: Request) -> bool:
        """Whether one is finishing an earlier epoch, which is quicker than a spawn."""
        return any(one.group and one.group.dismissed and one.suits(request) for one in self._all)

    def spawn(self) -> Interpreter:
        ours, theirs = socket_pair()
        process = multiprocessing.get_context("spawn").Process(
            target=interpreter.main, args=(theirs, self._trainer, os.getpid()), daemon=True
        )
        with signals.held():
            process.start()
        theirs.close()
        self._all.append(Interpreter(process, line=Channel(ours)))
        return self._all[-1]

    def watched(self) -> Iterator[tuple[Channel, float]]:
        return ((one.line, one.deadline or math.inf) for one in self._all)

    def tend(self, *, closing: bool) -> None:
        for one in list(self._all):
            for message in [] if one.line.ended else one.line.receive():
                one.hear(message)
            one.line.flush()
            if closing and one.group is None:
                one.terminated = True
                one.process.kill()
            if (code := one.process.exitcode) is None:
                one.enforce(time.monotonic())
            else:
                one.leave_group(code)
                one.process.close()
                one.line.close()
                self._all.remove(one)


@dataclass(kw_only=True)
class SpawningGroup(Group):
    interpreters: Interpreters
    request: Request
    seeded: frozenset[str]

    @property
    def can_start(self) -> bool:
        pool, request = self.interpreters, self.request
        return bool(self.pending and (pool.idle(request) or not pool.expects_one(request)))

    def start_one(self) -> None:
        start = self.pending.popleft()
        try:
            one = self.interpreters.idle(self.request) or self.interpreters.spawn()
        except OSError as error:
            self.control.post(NotStarted(start.serial, str(error)))
            return
        self.children[start.serial] = one
        one.group, one.serial, one.start, one.announced = self, start.serial, start, False
        one.deadline = time.monotonic() + _ANSWER_SECONDS if one.has_answered else None
        if not one.has_answered:
            one.announce(self)
        one.unanswered += 1
        one.line.post(Import(self.request.payload.environment, list(self.request.modules)))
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
