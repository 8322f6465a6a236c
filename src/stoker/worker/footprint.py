"""How much memory a worker holds. Measured by the worker, as counting pages takes milliseconds."""

import math

from stoker.metrics import Usage, clock
from stoker.system.processes import memory_of

FIRST_SECONDS = 0.3
_MIN_SECONDS = 0.5
_MAX_SHARE = 0.003
_WATCHED_WORKERS = 4  # they all run the same code, so a few stand for the rest


def usage_of(pid: int | None = None) -> Usage | None:
    memory = memory_of(pid)
    return memory and Usage(clock(), *memory)


class Footprint:
    def __init__(self, worker: int) -> None:
        self.due_at = clock() + FIRST_SECONDS if worker < _WATCHED_WORKERS else math.inf

    def measure(self) -> Usage | None:
        started, usage = clock(), usage_of()
        self.due_at = started + max(_MIN_SECONDS, (clock() - started) / _MAX_SHARE)
        return usage
