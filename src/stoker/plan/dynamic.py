"""The dynamic schedule: the least busy worker owns a batch, and idle ones take pieces of it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from stoker.plan.scheduler import HandBack, Scheduler, Steal, TaskStage, TaskState


def _longest_run(task: TaskState) -> int:
    return max(Counter(task.thieves.values()).values(), default=1)


class DynamicScheduler(Scheduler):
    def __init__(
        self, workers: int, prefetch: int, in_order: bool, budget: int, batch_bytes: int = 0
    ) -> None:
        super().__init__(in_order, budget, batch_bytes)
        self.prefetch = prefetch
        self._workers = 0
        self._loads: list[int] = []  # unfinished batches that each worker owns
        self._stealing: list[int] = []
        self.has_ended = False
        self.resize(workers)

    def resize(self, workers: int) -> None:
        """Change the worker count. Workers past it finish what they have, and get no more."""
        self._workers = workers
        for counts in (self._loads, self._stealing):
            counts += [0] * (workers - len(counts))

    def is_idle(self, worker: int) -> bool:
        return worker >= len(self._loads) or not (self._loads[worker] or self._stealing[worker])

    @property
    def has_idle(self) -> bool:
        return 0 in self._loads[: self._workers]

    @property
    def shortest_queue(self) -> int:
        return min(self._loads[: self._workers], default=0)

    def wants_more(self) -> bool:
        return len(self.tasks) < self._workers * self.prefetch and not self.has_ended

    def sampler_ended(self) -> None:
        self.has_ended = True

    def _assign(self, task: TaskState) -> None:
        loads = self._loads[: max(1, self._workers)]
        task.worker = loads.index(min(loads))
        self._loads[task.worker] += 1

    def finished(self, number: int, result: Any, size: int = 0) -> None:
        super().finished(number, result, size)
        self._loads[self.tasks[number].worker] -= 1

    def again(self, task: TaskState, work: Any) -> None:
        self._assign(task)
        super().again(task, work)

    def spread(self) -> None:
        """Share an epoch's first batch among all workers, before any has begun a batch of its own.

        Each worker that is still idle takes a run of pieces of a later batch, which comes back in
        one message.
        """
        if not self.tasks:
            return
        first, *later = [task for task in self.tasks.values() if task.stage is TaskStage.SENT]
        others = [worker for worker in range(self._workers) if worker != first.worker]
        others.sort(key=self._loads.__getitem__)
        for turn in range(first.pieces - -(-first.pieces // self._workers)):
            self._steal(first, others[turn % len(others)])
        idle = [worker for worker in reversed(others) if self.is_idle(worker)]
        for done, task in enumerate(later):
            loaders = min(task.pieces, 1 + -(-len(idle) // (len(later) - done)))
            for thief in [idle.pop() for _ in range(loaders - 1)]:
                for _ in range(task.pieces // loaders):
                    self._steal(task, thief)

    def steal(self, begun: Callable[[TaskState], int]) -> None:
        """Give each idle worker one piece, from the end of the earliest batch that has one left.

        `begun` tells how many of its pieces a task's owner has started on. A batch in which a thief
        has as many pieces as the owner comes last, since a steal would not end it sooner.
        """
        idle = [worker for worker in reversed(range(self._workers)) if self.is_idle(worker)]
        for min_kept in _longest_run, lambda _: 1:
            for task in self.tasks.values():
                if not idle:
                    return
                if task.stage is TaskStage.SENT and task.kept > (limit := min_kept(task)):
                    limit = max(limit, begun(task))
                    while idle and task.kept > limit:
                        self._steal(task, idle.pop())

    def _steal(self, task: TaskState, thief: int) -> None:
        task.kept -= 1
        task.thieves[task.kept] = thief
        self._stealing[thief] += 1
        self.outbox.append(Steal(task, task.kept, thief))

    def stolen(self, thief: int, number: int, piece: int) -> TaskState | None:
        """Record a thief's answer, and return the task unless it no longer needs that piece."""
        self._stealing[thief] -= 1
        task = self.tasks.get(number)
        if task is None or task.stage is TaskStage.DONE or task.thieves.get(piece) != thief:
            return None
        del task.thieves[piece]
        return task

    def worker_lost(self, worker: int) -> None:
        self._stealing[worker] = 0
        for task in self.tasks.values():
            for piece in [piece for piece, thief in task.thieves.items() if thief == worker]:
                del task.thieves[piece]
                if task.stage is not TaskStage.DONE:
                    self.outbox.append(HandBack(task, piece))
        super().worker_lost(worker)
