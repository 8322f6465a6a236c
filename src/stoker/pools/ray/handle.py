"""The trainer's handle on one worker on the cluster. Runs in the trainer."""

import contextlib
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayError

from stoker.fetch.progress import BATCH, POSITION, UNKNOWN, Progress, unwatched
from stoker.metrics import Usage, Work, clock
from stoker.pools.interface import Died, Lost, Record
from stoker.pools.process.control import Started
from stoker.pools.ray.actor import RECEIVES
from stoker.pools.ray.actor_pool import Actor, ActorPool
from stoker.pools.ray.messages import Answer, Begin, WorkerStatus
from stoker.pools.ray.proxy import RESULTS
from stoker.system import signals
from stoker.transport.receiving import ReceivedMemory
from stoker.worker.protocol import Load, Loaded

MAX_HISTORY = 2000
"""The most messages kept for a replay, which takes as long as the batches took the first time."""

_STACK_SECONDS = 3.0


@dataclass
class ActorCalls:
    """The calls to one proxy. Results arrive in any order, and are read in the actor's order."""

    actor: Actor
    reused: bool
    opened_at: float = field(default_factory=clock)
    sent: int = 0
    read: int = 0
    early: dict[int, Answer] = field(default_factory=dict)
    lag: float = math.inf
    """The smallest gap between an answer's timestamp and its arrival: about the clocks' offset."""


@dataclass
class StatusCopy:
    progress: Progress = field(default_factory=unwatched)
    stack: str = ""


Watch = Callable[["RemoteWorker", ActorCalls, Future[Any]], None]


class RemoteWorker:
    """A remote worker. `watch` receives the future of each call whose result goes to `take`."""

    def __init__(
        self,
        worker: int,
        actor_pool: ActorPool,
        spec: Any,
        *,
        replays: bool,
        watch: Watch,
        listen: Callable[[float | None], None],
    ) -> None:
        self.worker = worker
        self.record, self.status_page, self.buffers = Record(), StatusCopy(), ReceivedMemory()
        self.ended_by_user = False
        self.calls: ActorCalls | None = None
        self._actor_pool, self._spec, self._watch, self._listen = actor_pool, spec, watch, listen
        self._replays = replays
        self._unsent: list[Any] = []
        self._history: list[Any] | None = []
        self._had = 0, 0

    def post(self, message: object) -> None:
        self._unsent.append(message)
        if self._history is not None:
            self._history.append(message)
            if len(self._history) > MAX_HISTORY:
                self._history = None

    def flush(self) -> None:
        """Send the posted messages, first opening a proxy if there is none.

        Ray queues the calls.
        """
        if self.record.exitcode is not None:
            return
        calls = self.calls or self._open()
        if self._unsent:
            messages, self._unsent = self._unsent, []
            calls.actor.call("post", calls.sent, messages)
            calls.sent += 1

    def _open(self) -> ActorCalls:
        actor = self._actor_pool.take()
        calls = self.calls = ActorCalls(actor, reused=actor.has_served)
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        self._ask(calls, "begin", Begin(self.worker, path, os.getcwd(), self._had), self._spec)
        for _ in range(RECEIVES):
            self._ask(calls, "receive")
        return calls

    def _ask(self, calls: ActorCalls, method: str, *arguments: Any) -> None:
        self._watch(self, calls, calls.actor.call(method, *arguments).future())

    def take(self, calls: ActorCalls, result: Any, came_at: float) -> list[Any]:
        """Return the events that follow from one call's result."""
        if calls is not self.calls or result is None or self.record.exitcode is not None:
            return []
        if isinstance(result, BaseException):
            return self._lose(calls, result)
        calls.lag = min(calls.lag, came_at - result.time)
        calls.early[result.sequence] = result
        events = []
        while answer := calls.early.pop(calls.read, None):
            calls.read += 1
            self._ask(calls, "receive")
            events += [self._event(calls, answer, message) for message in answer.messages]
        if not self._replays:
            self._history = None
        return [event for event in events if event is not None]

    def _event(self, calls: ActorCalls, answer: Answer, message: Any) -> Any:
        if type(message) in RESULTS:
            epoch, count = self._had
            self._had = message.epoch, count + 1 if message.epoch == epoch else 1
        match message:
            case Loaded():
                copy = self._actor_pool.buffers.copy
                memory = {buffer: copy(source) for buffer, source in answer.memory.items()}
                self.buffers.add(message.content, memory)
            case Work(started, ended):
                return message._replace(started=started + calls.lag, ended=ended + calls.lag)
            case Usage():
                return message._replace(time=message.time + calls.lag)
            case Started():
                self.record.pid = message.pid
                return None
            case WorkerStatus(record):
                self._copy_status(message)
                self.record = record
                return Died()
        return message

    def _lose(self, calls: ActorCalls, error: BaseException) -> list[Any]:
        placed = not isinstance(error, ActorUnschedulableError)
        self._actor_pool.write_off(calls.actor, placed=placed)
        if getattr(error, "actor_init_failed", False):
            raise RuntimeError(
                f"A Ray actor could not start DataLoader worker {self.worker}. Install the same "
                "versions of stoker and torch on every node, or name them in Ray's runtime_env."
            ) from error
        if (calls.reused or not placed) and not calls.read and self.can_replay:
            self.replay()  # the actor never ran, or died while idle, so no worker was lost
            return []
        self.record.exitcode = signals.KILLED
        lines = str(getattr(error, "cause", None) or error).strip().splitlines()
        reason = f"{type(error).__name__}: {lines[-1].strip().rstrip('.') if lines else ''}"
        replay = self.replay if self.can_replay else None
        return [Lost(calls.actor.node, reason, calls.opened_at, replay)]

    @property
    def can_replay(self) -> bool:
        return self._history is not None

    def replay(self) -> None:
        assert self._history is not None
        history = self._history
        self.release()
        self.record = Record()
        # Lift the memory allowance, or the worker could pause on a batch that the trainer has
        # already delivered.
        self._unsent = [x._replace(allowance=0) if type(x) is Load else x for x in history]
        self.flush()

    def release(self) -> None:
        calls, self.calls = self.calls, None
        if calls is not None:
            calls.early.clear()
            self._actor_pool.give_back(calls.actor)
        if self.record.exitcode is None:
            self.record.exitcode = 0

    @property
    def is_starting(self) -> bool:
        return self.calls is not None and not self.calls.read and self.record.exitcode is None

    def stack(self) -> str:
        if self.calls is not None and self.record.exitcode is None:
            self.status_page.progress[POSITION], self.status_page.stack = UNKNOWN, ""
            with contextlib.suppress(RayError):
                if seen := ray.get(self.calls.actor.call("look"), timeout=_STACK_SECONDS):
                    self._copy_status(seen)
        return self.status_page.stack

    def _copy_status(self, seen: WorkerStatus) -> None:
        progress, self.status_page.stack = self.status_page.progress, seen.stack
        progress[BATCH], progress[POSITION] = seen.batch, seen.position

    @property
    def pid(self) -> int | None:
        """The worker's process id on its own node."""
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
        if self.pid is not None and self.calls is not None:
            self.ended_by_user = True
            self.calls.actor.call("terminate")
