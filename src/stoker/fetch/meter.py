"""Where a loading process spends its time. Any process."""

import math
import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.fetch.spec import plain_index
from stoker.system import host
from stoker.transport.channel import message

clock = time.perf_counter
_REPORT_SECONDS = 0.02
_SILENT_SECONDS = 0.25  # or the tuner would seldom hear from many workers with little to do


@message
class Work(NamedTuple):
    """What one process did in a stretch of time. Sent by a worker now and then."""

    started: float
    ended: float
    samples: int
    batches: int
    read: float
    collate: float
    send: float
    busy: float
    """The sum of those three."""
    cpu: float
    queued: float
    """Seconds of all that which were spent waiting for a core."""
    slowest: tuple[float, Any] | None
    """The seconds and the index of the slowest single sample."""
    fastest: float
    cold: bool
    """The process's first work, which pays for page faults and lazy imports."""


class Meter:
    """Sums up cheaply, and reads the system's dearer clocks once for each report."""

    def __init__(self, *, whole_process: bool) -> None:
        self.samples = self.batches = self.reports = 0
        self._fastest = math.inf
        self.read = self.collate = self.send = 0.0
        self._cpu_clock = time.process_time if whole_process else time.thread_time
        self._slowest: tuple[float, Any] | None = None
        self._usual = self._started = 0.0
        self._before: tuple[float, float] | None = None
        self._shares = 1.0, 0.0

    def _clocks(self) -> tuple[float, float]:
        return self._cpu_clock(), host.seconds_queued()

    def resume(self) -> None:
        """Work begins, if it has not already."""
        if self._before is None:
            self._before, self._busy_before = self._clocks(), self.busy
            self._started = self._started or clock()

    def pause(self) -> None:
        """From here on, the process's CPU time is not spent on loading."""
        if self._before is not None:
            (cpu, queued), (cpu_before, queued_before) = self._clocks(), self._before
            if busy := self.busy - self._busy_before:
                computing = min(1.0, (cpu - cpu_before) / busy)
                self._shares = computing, min(1 - computing, (queued - queued_before) / busy)
            self._before = None

    @property
    def busy(self) -> float:
        return self.read + self.collate + self.send

    def count(self, seconds: float, samples: int) -> None:
        self.samples += samples
        self.read += seconds

    def count_each(self, stamps: list[float], indices: Sequence[Any], start: int) -> None:
        """`stamps` has the time before each sample from position `start` on, and after the last."""
        seconds, size = stamps[-1] - stamps[0], len(stamps) - 1
        self.count(seconds, size)
        usual, self._usual = self._usual, self._usual + (seconds / max(1, size) - self._usual) / 8
        # Single samples are looked at once in each report, and whenever a read runs long.
        if size and (self._slowest is None or seconds > (size + min(size, 8)) * usual):
            times = list(map(operator.sub, stamps[1:], stamps))
            self._fastest = min(self._fastest, min(times))
            if (most := max(times)) > (self._slowest or (0,))[0]:
                self._slowest = most, plain_index(indices[start + times.index(most)])

    @property
    def due(self) -> bool:
        if self.busy >= _REPORT_SECONDS:
            return True
        return self.samples > 0 and (self.reports < 8 or clock() > self._started + _SILENT_SECONDS)

    def report(self) -> Work:
        self.pause()
        now, busy, (computing, queued) = clock(), self.busy, self._shares
        work = Work(
            started=self._started or now - busy,
            ended=now,
            samples=self.samples,
            batches=self.batches,
            read=self.read,
            collate=self.collate,
            send=self.send,
            busy=busy,
            cpu=busy * computing,
            queued=busy * queued,
            slowest=self._slowest,
            fastest=self._fastest,
            cold=self.reports == 0,
        )
        self.samples, self.batches, self.reports = 0, 0, self.reports + 1
        self.read = self.collate = self.send = self._started = 0.0
        self._slowest = None
        return work
