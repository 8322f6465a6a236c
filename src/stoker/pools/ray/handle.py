"""One worker on the cluster, as the trainer sees it. Runs in the trainer."""

import contextlib
import math
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayError

from stoker.fetch.meter import Work, clock
from stoker.fetch.progress import BATCH, POSITION, UNKNOWN, Progress, unwatched
from stoker.pools.interface import Died, Lost
from stoker.pools.process.control import Started
from stoker.pools.process.session import Record
from stoker.pools.ray.actor import RECEIVES
from stoker.pools.ray.actor_pool import Actor, Reserve
from stoker.pools.ray.messages import Answer, Order, Sighting
from stoker.pools.ray.proxy import RESULTS
from stoker.transport.receiving import Landed
from stoker.worker.footprint import Usage
from stoker.worker.protocol import Load, Loaded

MOST_HISTORY = 2000
"""Messages kept for a replay. It takes as long as the batches took the first time."""

_STACK_SECONDS = 3.0


@dataclass
class Line:
    """The calls of one shift. Their results come in any order, and are read in the actor's."""

    actor: Actor
    reused: bool
    opened_at: float = field(default_factory=clock)
    sent: int = 0
    read: int = 0
    early: dict[int, Answer] = field(default_factory=dict)
    lag: float = math.inf
    """The least that this clock was ahead of an answer's: the clocks' difference, near enough."""


@dataclass
class BoardCopy:
    progress: Progress = field(default_factory=unwatched)
    stack: str = ""


Watch = Callable[["RemoteWorker", Line, Future[Any]], None]


class RemoteWorker:
    """`watch` is given the future of every call whose result `take` should get."""

    def __init__(
        self,
        worker: int,
        reserve: Reserve,
        job: Any,
        *,
        replays: bool,
        watch: Watch,
        listen: Callable[[float | None], None],
    ) -> None:
        self.worker = worker
        self.record, self.board, self.buffers = Record(), BoardCopy(), Landed()
        self.ended_by_user = False
        self.line: Line | None = None
        self._reserve, self._job, self._watch, self._listen = reserve, job, watch, listen
        self._replays = replays
        self._unsent: list[Any] = []
        self._history: list[Any] | None = []
        self._had = 0, 0

    def post(self, message: object) -> None:
        self._unsent.append(message)
        if self._history is not None:
            self._history.append(message)
            if len(self._history) > MOST_HISTORY:
                self._history = None

    def flush(self) -> None:
        """Send what is posted, to a new shift if there is none. Ray queues the calls."""
        if self.record.exitcode is not None:
            return
        line = self.line or self._open()
        if self._unsent:
            messages, self._unsent = self._unsent, []
            line.actor.call("post", line.sent, messages)
            line.sent += 1

    def _open(self) -> Line:
        actor = self._reserve.take()
        line = self.line = Line(actor, reused=actor.ending is not None)
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._ask(line, "begin", Order(self.worker, path, os.getcwd(), self._had), self._job)
        for _ in range(RECEIVES):
            self._ask(line, "receive")
        return line

    def _ask(self, line: Line, method: str, *arguments: Any) -> None:
        self._watch(self, line, line.actor.call(method, *arguments).future())

    def take(self, line: Line, result: Any, came_at: float) -> list[Any]:
        """The events that follow from one call's result."""
        if line is not self.line or result is None or self.record.exitcode is not None:
            return []
        if isinstance(result, BaseException):
            return self._lose(line, result)
        line.lag = min(line.lag, came_at - result.time)
        line.early[result.sequence] = result
        events = []
        while answer := line.early.pop(line.read, None):
            line.read += 1
            self._ask(line, "receive")
            events += [self._event(line, answer, message) for message in answer.messages]
        if not self._replays:
            self._history = None
        return [event for event in events if event is not None]

    def _event(self, line: Line, answer: Answer, message: Any) -> Any:
        if type(message) in RESULTS:
            epoch, count = self._had
            self._had = message.epoch, count + 1 if message.epoch == epoch else 1
        match message:
            case Loaded():
                copy = self._reserve.landing.copy
                memory = {buffer: copy(source) for buffer, source in answer.memory.items()}
                self.buffers.add(message.parcel, memory)
            case Work(started, ended):
                return message._replace(started=started + line.lag, ended=ended + line.lag)
            case Usage():
                return message._replace(time=message.time + line.lag)
            case Started():
                self.record.pid = message.pid
                return None
            case Sighting(record):
                self._copy_board(message)
                self.record = record
                return Died()
        return message

    def _lose(self, line: Line, error: BaseException) -> list[Any]:
        placed = not isinstance(error, ActorUnschedulableError)
        self._reserve.write_off(line.actor, placed=placed)
        if getattr(error, "actor_init_failed", False):
            raise RuntimeError(
                f"A Ray actor could not start DataLoader worker {self.worker}. Install the same "
                "versions of stoker and torch on every node, or name them in Ray's runtime_env."
            ) from error
        if (line.reused or not placed) and not line.read and self.can_replay:
            self.replay()  # the actor never ran, or went while it was idle, so no worker was lost
            return []
        self.record.exitcode = -signal.SIGKILL
        lines = str(getattr(error, "cause", None) or error).strip().splitlines()
        return [Lost(f"{type(error).__name__}: {lines[-1].strip().rstrip('.') if lines else ''}")]

    @property
    def can_replay(self) -> bool:
        return self._history is not None

    def replay(self) -> None:
        """Have a new worker do all that this one was asked to, and so reach the same state."""
        assert self._history is not None
        history = self._history
        self.release()
        self.record = Record()
        # No pause for room: the trainer may have delivered the batch that it would be asked about.
        self._unsent = [x._replace(allowance=0) if type(x) is Load else x for x in history]
        self.flush()

    def release(self) -> None:
        line, self.line = self.line, None
        if line is not None:
            line.early.clear()
            self._reserve.give_back(line.actor)
        if self.record.exitcode is None:
            self.record.exitcode = 0

    @property
    def is_starting(self) -> bool:
        return self.line is not None and not self.line.read and self.record.exitcode is None

    def stack(self) -> str:
        if self.line is not None and self.record.exitcode is None:
            self.board.progress[POSITION], self.board.stack = UNKNOWN, ""
            with contextlib.suppress(RayError):
                if seen := ray.get(self.line.actor.call("look"), timeout=_STACK_SECONDS):
                    self._copy_board(seen)
        return self.board.stack

    def _copy_board(self, seen: Sighting) -> None:
        progress, self.board.stack = self.board.progress, seen.stack
        progress[BATCH], progress[POSITION] = seen.batch, seen.position

    @property
    def pid(self) -> int | None:
        """On its own node."""
        self.flush()
        while self.record.pid is None and self.record.exitcode is None:
            self._listen(None)
        return self.record.pid

    @property
    def exitcode(self) -> int | None:
        if self.record.exitcode is None:
            self._listen(0)
        return self.record.exitcode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        deadline = clock() + (math.inf if timeout is None else timeout)
        while self.is_alive() and clock() < deadline:
            self._listen(None if timeout is None else deadline - clock())

    def terminate(self) -> None:
        if self.pid is not None and self.line is not None:
            self.ended_by_user = True
            self.line.actor.call("terminate")
