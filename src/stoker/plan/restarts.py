"""When to replace a dead worker, and when a sample is to blame. Runs in the trainer."""

import enum
from collections import Counter


class RestartAction(enum.Enum):
    RETRY = enum.auto()
    SINGLY = enum.auto()
    """Retry one index at a time, to learn which one kills."""
    SKIP = enum.auto()
    GIVE_UP = enum.auto()


class Restarts:
    """The budget of restarts. Progress refills it, since some loaders run one endless epoch."""

    def __init__(self, limit: int, may_skip: bool) -> None:
        self.limit = self.left = limit
        self._may_skip = may_skip
        self._deaths: dict[int, Counter[int | None]] = {}

    def deaths_at(self, batch: int, position: int | None) -> int:
        return self._deaths.get(batch, Counter())[position]

    def died(self, batch: int | None, position: int | None) -> RestartAction:
        """Count a death, and return what to do. `position` is the sample being read, if known."""
        repeats = 0
        if batch is not None:
            self._deaths.setdefault(batch, Counter())[position] += 1
            repeats = self._deaths[batch][position]
        if self._may_skip and position is not None and repeats > 1:
            self.left = min(self.limit, self.left + repeats - 1)
            return RestartAction.SKIP
        # Other batches may go on arriving and refill the budget, so repeats count by themselves.
        if not self.left or repeats > self.limit:
            return RestartAction.GIVE_UP
        self.left -= 1
        return RestartAction.SINGLY if repeats and position is None else RestartAction.RETRY

    def delivered(self, batch: int) -> None:
        self.left = min(self.limit, self.left + 1)
        self._deaths.pop(batch, None)

    def new_epoch(self) -> None:
        self._deaths.clear()
