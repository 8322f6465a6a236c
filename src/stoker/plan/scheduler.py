"""Which batches are in flight, and which is delivered next. Runs in the trainer.

A scheduler takes events as method calls and leaves commands in `outbox`. Its policy for choosing
workers is the static one here, or that of `dynamic.py`.
"""

import enum
import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class TaskStage(enum.Enum):
    HELD = enum.auto()
    """The batch is drawn from the sampler, and waits for room under the memory bound."""
    SENT = enum.auto()
    PAUSED = enum.auto()
    """The worker found the batch too big for the room that was left, and waits for `Release`."""
    DONE = enum.auto()


@dataclass(slots=True, eq=False)
class TaskState:
    """The state of one batch, from the sampler to its delivery."""

    number: int
    work: Any
    """The work to load. The scheduler does not look inside."""
    original: Any = None
    """The work that the sampler asked for, in case something else is loaded in its place."""
    pieces: int = 1
    message: Any = None
    """The packed form of `work`, which is sent to the worker."""
    worker: int = -1
    stage: TaskStage = TaskStage.HELD
    result: Any = None
    kept: int = 0
    """The owner loads the pieces below this, and `thieves` the rest."""
    thieves: dict[int, int] = field(default_factory=dict)


class Send(NamedTuple):
    """Have `task.worker` load the task, unless it would take more than `allowance` bytes."""

    task: TaskState
    allowance: int = 0


class Release(NamedTuple):
    """Let a paused task go on."""

    task: TaskState


class Steal(NamedTuple):
    """Have `thief` load this piece, and the owner leave it alone."""

    task: TaskState
    piece: int
    thief: int


class HandBack(NamedTuple):
    """Have the owner load this piece after all."""

    task: TaskState
    piece: int


Command = Send | Release | Steal | HandBack


class Scheduler:
    def __init__(self, in_order: bool, budget: int, batch_bytes: int) -> None:
        self.outbox: list[Command] = []
        self.tasks: dict[int, TaskState] = {}
        self.batch_bytes = batch_bytes
        """The size of the biggest recent batch, or 0 before the first."""
        self.hit_bound = False
        self._sized_by = -1
        self._in_order, self._budget = in_order, budget
        self._held: deque[TaskState] = deque()
        self._paused: list[TaskState] = []
        self._arrived: deque[TaskState] = deque()

    def wants_more(self) -> bool:
        """Whether to ask the sampler now. Each true result allows exactly one request."""
        raise NotImplementedError

    def sampler_ended(self) -> None:
        pass

    @property
    def has_news(self) -> bool:
        """Whether the events since the last `admit` may call for another."""
        return bool(self.outbox or self._held or self._paused)

    def add(self, task: TaskState) -> None:
        self.tasks[task.number] = task
        self._held.append(task)

    def _assign(self, task: TaskState) -> None:
        """Give the task its worker, if it has none yet, as it is about to be sent."""

    @property
    def in_flight(self) -> int:
        return len(self.tasks) - len(self._held)

    def admit(self) -> None:
        """Send what fits under the memory bound. One batch always does."""
        room = max(1, self._budget // self.batch_bytes) if self.batch_bytes else len(self.tasks)
        if self._paused:
            leading = set(itertools.islice(self.tasks.values(), room))
            for task in [task for task in self._paused if task in leading]:
                self._release(task)
        while self._held and (ahead := self.in_flight) < room:
            task = self._held.popleft()
            self._assign(task)
            self._send(task, ahead)
        if self._held or self._paused:
            self.hit_bound = True

    def _send(self, task: TaskState, ahead: int = 0) -> None:
        """Send a task. One that follows others gets a size limit, since batches may grow."""
        if task.stage is TaskStage.PAUSED:
            self._paused.remove(task)
        task.stage, task.kept = TaskStage.SENT, task.pieces
        task.thieves.clear()
        self.outbox.append(Send(task, max(1, self._budget // (ahead + 1)) if ahead else 0))

    def _release(self, task: TaskState) -> None:
        self._paused.remove(task)
        task.stage = TaskStage.SENT
        self.outbox.append(Release(task))

    def too_big(self, number: int, size: int) -> None:
        self.batch_bytes, self._sized_by = max(self.batch_bytes, size), max(self._sized_by, number)
        task = self.tasks[number]
        task.stage = TaskStage.PAUSED
        self._paused.append(task)

    def finished(self, number: int, result: Any, size: int = 0) -> None:
        task = self.tasks[number]
        if task.stage is TaskStage.PAUSED:
            self._paused.remove(task)
        task.stage, task.result = TaskStage.DONE, result
        # An earlier batch that arrives late does not show that batches have shrunk again.
        if size >= self.batch_bytes or (size and number > self._sized_by):
            self.batch_bytes = max(size, self.batch_bytes - self.batch_bytes // 16)
            self._sized_by = number
        if not self._in_order:
            self._arrived.append(task)

    def due(self) -> TaskState | None:
        """Return the batch to deliver next, if it has arrived."""
        if self._arrived:
            return self._arrived[0]
        for task in self.tasks.values():
            return task if task.stage is TaskStage.DONE else None
        return None

    def next_due(self, count: int) -> Iterable[TaskState]:
        return itertools.islice(self.tasks.values() if self._in_order else self._arrived, count)

    def delivered(self, task: TaskState) -> None:
        del self.tasks[task.number]
        if not self._in_order:
            self._arrived.popleft()

    def again(self, task: TaskState, work: Any) -> None:
        """Load something else in place of the batch that is due."""
        if not self._in_order:
            self._arrived.popleft()
        task.work, task.result, task.pieces = work, None, 1
        self._send(task)

    def worker_lost(self, worker: int) -> None:
        """Send a lost worker's unfinished tasks to the new worker that has its number."""
        for rank, task in enumerate(self.tasks.values()):
            if task.worker == worker and task.stage in (TaskStage.SENT, TaskStage.PAUSED):
                self._send(task, rank)

    def unsent(self) -> list[TaskState]:
        return list(self._held)


class StaticScheduler(Scheduler):
    """torch's schedule: the workers take turns, and each delivery earns one more batch."""

    def __init__(
        self,
        workers: int,
        prefetch: int,
        in_order: bool,
        budget: int,
        batch_bytes: int = 0,
        turn: int = 0,
    ) -> None:
        super().__init__(in_order, budget, batch_bytes)
        self._turn = turn  # the worker that the next batch is offered to
        self._window = self._pulls = workers * prefetch
        self._loads = [0] * workers
        self._active = [True] * workers

    @property
    def has_news(self) -> bool:
        return self._pulls > 0 or super().has_news

    def wants_more(self) -> bool:
        if not self._pulls:
            return False
        self._pulls -= 1
        return True

    def add(self, task: TaskState) -> None:
        """Give the task to the next active worker, or drop it if every stream has ended."""
        count = len(self._active)
        for _ in range(count):
            worker, self._turn = self._turn, (self._turn + 1) % count
            if self._active[worker] and (
                self._in_order or self._loads[worker] < self._window // sum(self._active)
            ):
                self._loads[worker] += 1
                task.worker = worker
                super().add(task)
                return

    def delivered(self, task: TaskState) -> None:
        super().delivered(task)
        self._loads[task.worker] -= 1
        self._pulls += 1

    def stream_ended(self, worker: int) -> bool:
        """Stop using the worker, and return whether all its batches have been delivered."""
        self._active[worker] = False
        self._pulls += 1
        for task in list(self.tasks.values()):
            if task.worker == worker and task.stage is not TaskStage.DONE:
                del self.tasks[task.number]
        self._held = deque(task for task in self._held if task.worker != worker)
        self._paused = [task for task in self._paused if task.worker != worker]
        return all(task.worker != worker for task in self.tasks.values())
