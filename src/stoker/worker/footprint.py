"""How much memory a worker holds. Measured by the worker, as counting pages takes milliseconds."""

import math
from typing import NamedTuple

from stoker.fetch.meter import clock
from stoker.system.processes import memory_of
from stoker.transport.channel import message

FIRST_SECONDS = 0.3
_LEAST_SECONDS = 0.5
_MOST_SHARE = 0.003
_WATCHED_WORKERS = 4  # they all run the same code, so a few stand for the rest


@message
class Usage(NamedTuple):
    """From a worker, now and then."""

    time: float
    pid: int
    pss: int
    private: int
    """A fork starts with next to nothing of its own, so this is its growth."""


def usage_of(pid: int | None = None) -> Usage | None:
    memory = memory_of(pid)
    return memory and Usage(clock(), *memory)


class Footprint:
    def __init__(self, worker: int) -> None:
        self.due_at = clock() + FIRST_SECONDS if worker < _WATCHED_WORKERS else math.inf

    def measure(self) -> Usage | None:
        started, usage = clock(), usage_of()
        self.due_at = started + max(_LEAST_SECONDS, (clock() - started) / _MOST_SHARE)
        return usage
