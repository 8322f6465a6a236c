"""Standbys: spawned interpreters that wait with their libraries imported. Runs in the launcher.

Each standby becomes one worker, and exits with it. A replacement is started once the workers are
loading.
"""

import contextlib
import math
import multiprocessing
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from stoker import torch_internals
from stoker.pools.process import interpreter, preloading
from stoker.pools.process.control import Assign, NotStarted, Payload, Prepare, Ready, Started
from stoker.pools.process.launcher import Child, Group, Service
from stoker.system import host, processes, signals
from stoker.system.connections import Waitable, connected_pair
from stoker.transport.channel import Channel

IDLE_SECONDS = 600.0
"""A standby that nobody has used for this long is ended."""
MAX_STANDBYS = 8
_PAUSE_SECONDS = 0.5  # a delay, so that replacements do not compete with the first batches
_USUAL_BYTES = 400 << 20  # a standby's assumed memory, until one has been measured


@dataclass(kw_only=True)
class Interpreter(Child):
    line: Channel
    ready: Ready | None = None


class _Exit(NamedTuple):
    descriptor: int


class Standbys(Service):
    def __init__(self) -> None:
        self._waiting: list[Interpreter] = []
        self._starting: list[Interpreter] = []  # workers that still import the script
        self._prepare: Prepare | None = None
        self._refusal: preloading.Refusal | None = None
        self._bytes_each = _USUAL_BYTES
        self._fill_at = math.inf

    @property
    def due_at(self) -> float:
        return min([self._fill_at, *(one.deadline or math.inf for one in self._waiting)])

    def prepare(self, message: Prepare) -> preloading.Refusal | None:
        """Record what new standbys must import.

        Return a `Refusal` if the current ones are unfit.
        """
        self._prepare = message
        stale = (preloading.find_stale(one.ready.stamps) for one in self._waiting if one.ready)
        return self._refusal or next(filter(None, stale), None)

    def can_serve(self, workers: int) -> bool:
        """Return False if it is quicker to wait for the standbys that are still importing."""
        return workers > len(self._waiting) or any(one.ready for one in self._waiting)

    def take(self) -> Interpreter:
        """Return a standby, or a new interpreter if none is ready."""
        if one := next((one for one in self._waiting if one.ready), None):
            self._waiting.remove(one)
        one = one or _spawn()
        one.deadline, self._fill_at = None, math.inf
        self._starting.append(one)
        return one

    @property
    def _limit(self) -> int:
        assert self._prepare is not None
        return min(MAX_STANDBYS, self._prepare.room // self._bytes_each)

    def fill(self) -> None:
        assert self._prepare is not None
        self._fill_at = math.inf
        with contextlib.suppress(OSError):  # starting a worker will raise it again, and report it
            while len(self._waiting) < min(self._prepare.workers, self._limit):
                self._waiting.append(one := _spawn())
                one.deadline = time.monotonic() + IDLE_SECONDS
                one.line.post(self._prepare)

    def channels(self) -> list[Channel]:
        return [one.line for one in (*self._waiting, *self._starting)]

    def tend(self, *, closing: bool) -> None:
        now = time.monotonic()
        if now >= self._fill_at and not closing and self._refusal is None:
            self.fill()
        for one in (*self._waiting, *self._starting):
            one.line.flush()
            for ready in one.line.receive():
                self._note(one, ready)
        for one in [one for one in self._starting if one.line.ended]:
            one.line.close()
            self._starting.remove(one)
            self._fill_at = math.inf if self._starting else now + _PAUSE_SECONDS
        for place, one in enumerate(list(self._waiting)):
            is_spent = one.line.ended or now >= (one.deadline or math.inf) or place >= self._limit
            if is_spent or closing or self._refusal is not None:
                self._discard(one)
        if closing or self._refusal is not None:
            self._fill_at = math.inf

    def _note(self, one: Interpreter, ready: Ready) -> None:
        one.ready, self._refusal = ready, self._refusal or ready.refusal
        if memory := processes.memory_of(one.process.pid):
            self._bytes_each = memory[2] or self._bytes_each

    def _discard(self, one: Interpreter) -> None:
        one.process.kill()
        one.process.join()
        one.process.close()
        one.line.close()
        self._waiting.remove(one)

    def close(self) -> None:
        for one in list(self._waiting):
            self._discard(one)


def _spawn() -> Interpreter:
    ours, theirs = connected_pair()
    process = multiprocessing.get_context("spawn").Process(
        target=interpreter.main, args=(theirs, os.getpid()), daemon=True
    )
    with signals.held():
        torch_internals.spawn_apart(process, imports_main=False)
    host.take_along(process.sentinel)
    theirs.close()
    return Interpreter(process, line=Channel(ours))


@dataclass(kw_only=True)
class SpawningGroup(Group):
    standbys: Standbys
    payload: Payload

    @property
    def can_start(self) -> bool:
        return bool(self.pending) and self.standbys.can_serve(len(self.pending))

    def start_one(self) -> None:
        start = self.pending.popleft()
        try:
            one = self.children[start.serial] = self.standbys.take()
        except OSError as error:
            self.control.post(NotStarted(start.serial, str(error)))
        else:
            one.status_page = start.status_page
            self.control.post(Started(start.serial, one.process.pid or 0))
            one.line.post(Assign(start, self.payload))
            one.line.flush()

    def exits(self) -> list[Waitable]:
        return [_Exit(child.process.sentinel) for child in self.children.values()]
