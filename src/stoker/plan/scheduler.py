"""Which worker loads which batch, and which batch is delivered next. Runs in the trainer."""

from collections import deque
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Task:
    """One batch, from the sampler to its delivery."""

    number: int
    indices: Any
    worker: int
    result: Any = None


class StaticScheduler:
    """torch's schedule: the workers take turns, and each delivery earns one more batch."""

    def __init__(self, workers: int, prefetch: int, in_order: bool) -> None:
        self.wanted = workers * prefetch
        """How many times the sampler should be asked now."""
        self._window = self.wanted
        self._in_order = in_order
        self._tasks: dict[int, Task] = {}
        self._arrived: deque[int] = deque()
        self._loads = [0] * workers
        self._active = [True] * workers
        self._turn = 0

    @property
    def drained(self) -> bool:
        return not self._tasks

    def add(self, number: int, indices: Any) -> Task | None:
        """The sampler gave a batch. Returns it as a task to send, if any worker is left."""
        count = len(self._active)
        for _ in range(count):
            worker, self._turn = self._turn, (self._turn + 1) % count
            if self._active[worker] and (
                self._in_order or self._loads[worker] < self._window // sum(self._active)
            ):
                self._loads[worker] += 1
                task = self._tasks[number] = Task(number, indices, worker)
                return task
        return None

    def finished(self, number: int, result: Any) -> None:
        self._tasks[number].result = result
        if not self._in_order:
            self._arrived.append(number)

    def stream_ended(self, worker: int) -> None:
        self._active[worker] = False
        self.wanted += 1
        for task in list(self._tasks.values()):
            if task.worker == worker and task.result is None:
                del self._tasks[task.number]

    @property
    def ready(self) -> bool:
        """Whether the batch to deliver next has arrived."""
        for task in self._tasks.values():
            return task.result is not None or bool(self._arrived)
        return False

    def take(self) -> Task:
        task = self._tasks[self._arrived.popleft() if self._arrived else next(iter(self._tasks))]
        del self._tasks[task.number]
        self._loads[task.worker] -= 1
        self.wanted += 1
        return task

    def abandon(self) -> list[Task]:
        tasks = list(self._tasks.values())
        self._tasks.clear()
        self._arrived.clear()
        return tasks
