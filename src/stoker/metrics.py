"""The running totals behind `stats()` and the tuner. Runs in the trainer."""

import math
import operator
from collections import deque
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from stoker.fetch.meter import Work
from stoker.worker.footprint import Usage

TRAINER = -1
"""The worker number of loading that the trainer does itself."""

_SLOWEST = 10
_SPANS = 3000
_MEMORY_SAMPLES = 256
_VISIBLE_WAIT = 0.0005


class Skip(NamedTuple):
    index: Any
    error: str


class Fill(NamedTuple):
    """These samples stood in for skipped ones."""

    batch: int
    indices: list[Any]


@dataclass(slots=True)
class Totals:
    """Sums of `Work`."""

    reports: int = 0
    samples: int = 0
    batches: int = 0
    read: float = 0.0
    collate: float = 0.0
    send: float = 0.0
    busy: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(*map(operator.sub, astuple(self), astuple(earlier)))

    def add(self, work: Work) -> None:
        self.reports += 1
        self.samples += work.samples
        self.batches += work.batches
        self.read += work.read
        self.collate += work.collate
        self.send += work.send
        self.busy += work.busy
        self.cpu += work.cpu
        self.queued += work.queued


@dataclass(slots=True)
class Metrics:
    epochs: int = 0
    batches: int = 0
    waited: float = 0.0
    """Seconds in `iter()` and `next()`."""
    stepped: float = 0.0
    """Seconds between one `next()` and the following one."""
    starting: float = 0.0
    """The part of `waited` in `iter()`."""
    first_batches: float = 0.0
    """The part of `waited` for each epoch's first batch."""
    forking: float = 0.0
    blocked: float = 0.0
    """The part of `waited` in which the trainer had nothing to do."""
    device_copy: float = 0.0
    other_thread: bool = False
    workers: int = 0
    restarts: int = 0
    replaced_for: str | None = None
    repeated_order: bool = False
    first_witness: str | None = None
    skipped: list[Skip] = field(default_factory=list)
    filled: list[Fill] = field(default_factory=list)
    work: Totals = field(default_factory=Totals)
    recent: Totals = field(default_factory=Totals)
    """Warm work begun since `recent_since`. The tuner resets both."""
    recent_since: float = 0.0
    by_worker: dict[int, Totals] = field(default_factory=dict)
    by_count: dict[int, Totals] = field(default_factory=dict)
    batch_seconds: float = 0.0
    """What a batch took in the latest warm report, without the wait for a core."""
    fastest: float = math.inf
    slowest: dict[Any, float] = field(default_factory=dict)
    spans: deque[tuple[int, float, float]] = field(default_factory=lambda: deque(maxlen=_SPANS))
    waits: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_SPANS))
    memory: dict[int, list[Usage]] = field(default_factory=dict)
    in_flight: int = 0

    @property
    def worker_growth(self) -> int:
        """The most memory of its own that a worker had at its last report."""
        return max((history[-1].private for history in self.memory.values()), default=0)

    def add_usage(self, worker: int, usage: Usage) -> None:
        history = self.memory.setdefault(worker, [])
        history.append(usage)
        if len(history) > _MEMORY_SAMPLES:
            del history[1:-1:2]

    def add(self, worker: int, work: Work) -> None:
        self.work.add(work)
        self.by_worker.setdefault(worker, Totals()).add(work)
        self.spans.append((worker, max(work.started, work.ended - work.busy), work.ended))
        self.fastest = min(self.fastest, work.fastest)
        if work.cold:
            return
        if work.batches:
            self.batch_seconds = (work.busy - work.queued) / work.batches
        self.by_count.setdefault(self.workers, Totals()).add(work)
        if work.started >= self.recent_since:
            self.recent.add(work)
        if work.slowest is not None:
            seconds, index = work.slowest
            self.slowest[index] = max(seconds, self.slowest.get(index, 0.0))
            if len(self.slowest) > _SLOWEST:
                del self.slowest[min(self.slowest, key=self.slowest.__getitem__)]

    def add_wait(self, started: float, ended: float) -> None:
        self.waited += ended - started
        if ended - started > _VISIBLE_WAIT:
            self.waits.append((started, ended))
