"""torch's schedule: the workers take turns, and each delivery earns one more batch."""

from collections import deque

from stoker.plan.scheduler import Scheduler, Stage, TaskState


class StaticScheduler(Scheduler):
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
        """The task is dropped if every worker's stream has ended."""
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
        """Returns whether every batch of that worker has been delivered."""
        self._active[worker] = False
        self._pulls += 1
        for task in list(self.tasks.values()):
            if task.worker == worker and task.stage is not Stage.DONE:
                del self.tasks[task.number]
        self._held = deque(task for task in self._held if task.worker != worker)
        self._paused = [task for task in self._paused if task.worker != worker]
        return all(task.worker != worker for task in self.tasks.values())
