"""Measurements: a `Meter` wherever loading runs, and the `Metrics` that they add up to."""

import itertools
import math
import operator
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

clock = time.perf_counter

TRAINER = -1
"""The worker number of loading that the trainer does itself."""

_REPORT_SECONDS = 0.02
_EARLY_REPORTS = 8  # sent after every batch, so that the tuner has something to go on
_SILENT_SECONDS = 0.25  # or the tuner would seldom hear from many workers with little to do
_MAX_LISTED = 100_000
_SLOWEST = 10
_SPANS = 3000
_MEMORY_SAMPLES = 256
_VISIBLE_WAIT = 0.0005


def plain_index(index: Any) -> Any:
    """Return an index as reports show it: unchanged if a number or text, or else its `repr`."""
    try:
        return index if isinstance(index, str) else operator.index(index)
    except TypeError:
        return repr(index)[:200]


class Work(NamedTuple):
    """The work of one process over an interval, which a worker reports periodically."""

    started: float
    ended: float
    samples: int
    batches: int
    read: float
    collate: float
    send: float
    busy: float
    """The sum of `read`, `collate` and `send`."""
    cpu: float
    queued: float
    """The seconds of `busy` that were spent waiting for a core."""
    beside: float
    """The CPU time of the process's other threads, such as a library's own."""
    slowest: tuple[float, Any] | None
    """The seconds and the index of the slowest single sample."""
    fastest: float
    cold: bool
    """Whether this is the process's first work, which pays for page faults and lazy imports."""


class Meter:
    """Sums up a loading process's times, and reads the slower system clocks once per report."""

    def __init__(self, seconds_queued: Callable[[], float], *, whole_process: bool) -> None:
        self.samples = self.batches = self.reports = 0
        self._fastest, self._seconds_queued = math.inf, seconds_queued
        self.read = self.collate = self.send = 0.0
        self._cpu_clock = time.process_time if whole_process else time.thread_time
        self._slowest: tuple[float, Any] | None = None
        self._usual = self._started = 0.0
        self._before: tuple[float, float, float] | None = None
        self._shares = 1.0, 0.0, 0.0

    @property
    def needs_clocks(self) -> bool:
        """Whether nothing has been measured between `resume` and `pause` since the last report."""
        return not self._started

    def _clocks(self) -> tuple[float, float, float]:
        return self._cpu_clock(), self._seconds_queued(), time.process_time() - time.thread_time()

    def resume(self) -> None:
        """Start counting CPU time as loading, unless that has started already."""
        if self._before is None:
            self._before, self._busy_before = self._clocks(), self.busy
            self._started = self._started or clock()

    def pause(self) -> None:
        """Stop counting CPU time as loading, and update the shares of computing and queueing."""
        if self._before is not None:
            cpu, queued, beside = map(operator.sub, self._clocks(), self._before)
            if busy := self.busy - self._busy_before:
                computing = min(1.0, cpu / busy)
                self._shares = computing, min(1 - computing, queued / busy), beside / busy
            self._before = None

    @property
    def busy(self) -> float:
        return self.read + self.collate + self.send

    def count(self, seconds: float, samples: int, batches: int = 0) -> None:
        self.samples += samples
        self.batches += batches
        self.read += seconds

    def count_batch(self, collate_seconds: float) -> None:
        self.batches += 1
        self.collate += collate_seconds

    def count_each(self, stamps: list[float], indices: Any, start: int) -> None:
        """Count the samples from position `start` on, given the times that delimit their reads."""
        seconds, size = stamps[-1] - stamps[0], len(stamps) - 1
        self.count(seconds, size)
        usual, self._usual = self._usual, self._usual + (seconds / max(1, size) - self._usual) / 8
        # Single samples are looked at once in each report, and whenever a read runs long.
        if size and (self._slowest is None or seconds > (size + min(size, 8)) * usual):
            times = list(map(operator.sub, stamps[1:], stamps))
            self._fastest = min(self._fastest, min(times))
            if (longest := max(times)) > (self._slowest or (0,))[0]:
                self._slowest = longest, plain_index(indices[start + times.index(longest)])

    @property
    def due(self) -> bool:
        if self.busy >= _REPORT_SECONDS:
            return True
        is_early = self.reports < _EARLY_REPORTS
        return self.samples > 0 and (is_early or clock() > self._started + _SILENT_SECONDS)

    def report(self) -> Work:
        self.pause()
        now, busy, (computing, queued, beside) = clock(), self.busy, self._shares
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
            beside=busy * beside,
            slowest=self._slowest,
            fastest=self._fastest,
            cold=self.reports == 0,
        )
        self.samples, self.batches, self.reports = 0, 0, self.reports + 1
        self.read = self.collate = self.send = self._started = 0.0
        self._slowest = None
        return work


class Usage(NamedTuple):
    """A worker's memory use, which it reports periodically."""

    time: float
    pid: int
    pss: int
    private: int
    """The worker's growth, since a fork starts with almost no private memory."""


class Skip(NamedTuple):
    index: Any
    error: str


class Fill(NamedTuple):
    """The samples that replaced skipped ones in a batch."""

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
    beside: float = 0.0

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
        self.beside += work.beside


class MetricsSnapshot(NamedTuple):
    time: float
    batches: int
    waited: float
    stepped: float
    work: Totals
    warm_reports: int


@dataclass(slots=True)
class Metrics:
    """A loader's running totals in the trainer, which change only through its methods."""

    epochs: int = 0
    batches: int = 0
    waited: float = 0.0
    """Seconds in `iter()` and `next()`."""
    stepped: float = 0.0
    """Seconds between one `next()` and the following one."""
    starting: float = 0.0
    """The part of `waited` in `iter()`."""
    scanning: float = 0.0
    """The time that the latest `iter()` took to copy the dataset, or to find it unchanged."""
    first_batches: float = 0.0
    """The part of `waited` for each epoch's first batch."""
    forking: float = 0.0
    blocked: float = 0.0
    """The part of `waited` in which the trainer had nothing to do."""
    device_copy: float = 0.0
    other_thread: bool = False
    workers: int = 0
    restarts: int = 0
    replacements: int = 0
    replaced_for: str | None = None
    repeated_order: bool = False
    first_witness: str | None = None
    skipped: list[Skip] = field(default_factory=list)
    filled: list[Fill] = field(default_factory=list)
    work: Totals = field(default_factory=Totals)
    by_worker: dict[int, Totals] = field(default_factory=lambda: defaultdict(Totals))
    by_count: dict[int, Totals] = field(default_factory=lambda: defaultdict(Totals))
    batch_seconds: float = 0.0
    """The seconds per batch in the latest warm report, without the wait for a core."""
    fastest: float = math.inf
    slowest: dict[Any, float] = field(default_factory=dict)
    spans: deque[tuple[int, float, float]] = field(default_factory=lambda: deque(maxlen=_SPANS))
    waits: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_SPANS))
    memory: dict[int, list[Usage]] = field(default_factory=dict)
    _warm: deque[Work] = field(default_factory=lambda: deque(maxlen=_SPANS // 4))
    _warm_reports: int = 0
    _parked: list[Meter] = field(default_factory=list)

    @property
    def worker_growth(self) -> int:
        """The largest private memory that any worker had at its last report."""
        return max((history[-1].private for history in self.memory.values()), default=0)

    def record_usage(self, worker: int, usage: Usage) -> None:
        history = self.memory.setdefault(worker, [])
        history.append(usage)
        if len(history) > _MEMORY_SAMPLES:
            del history[1:-1:2]

    def record_work(self, worker: int, work: Work) -> None:
        self.work.add(work)
        self.by_worker[worker].add(work)
        self.spans.append((worker, max(work.started, work.ended - work.busy), work.ended))
        self.fastest = min(self.fastest, work.fastest)
        if work.cold:
            return
        if work.batches:
            self.batch_seconds = (work.busy - work.queued) / work.batches
        self.by_count[self.workers].add(work)
        self._warm.append(work)
        self._warm_reports += 1
        if work.slowest is not None:
            seconds, index = work.slowest
            self.slowest[index] = max(seconds, self.slowest.get(index, 0.0))
            if len(self.slowest) > _SLOWEST:
                del self.slowest[min(self.slowest, key=self.slowest.__getitem__)]

    def record_wait(self, started: float, ended: float, stepped: float, batches: int) -> None:
        self.waited += ended - started
        self.stepped += stepped
        self.batches += batches
        if ended - started > _VISIBLE_WAIT:
            self.waits.append((started, ended))

    def park_meter(self, meter: Meter) -> None:
        """Keep the trainer's meter for the next epoch, so that a short one need not report."""
        meter.pause()
        self._parked.append(meter)

    def take_meter(self) -> Meter | None:
        """Return a parked meter with its unreported work, if there is one."""
        try:
            return self._parked.pop()
        except IndexError:
            return None

    def settle(self) -> None:
        """Record the unreported work of the parked meters."""
        while (meter := self.take_meter()) is not None:
            if meter.samples:
                self.record_work(TRAINER, meter.report())

    def record_epoch(self) -> None:
        self.scanning = 0.0
        self.epochs += 1

    def record_scan(self, seconds: float) -> None:
        self.scanning = seconds

    def record_start(self, started: float, ended: float) -> None:
        self.starting += ended - started
        self.record_wait(started, ended, 0.0, 0)

    def record_first_batch(self, seconds: float, other_thread: bool, witness: str | None) -> None:
        """Record an epoch's first batch. `witness` digests its indices, if they are shuffled."""
        self.first_batches += seconds
        self.other_thread |= other_thread
        self.repeated_order = witness is not None and witness == self.first_witness
        self.first_witness = witness

    def record_fork(self, seconds: float) -> None:
        self.forking += seconds

    def record_blocked(self, seconds: float) -> None:
        self.blocked += seconds

    def record_device_copy(self, seconds: float) -> None:
        self.device_copy += seconds

    def record_workers(self, count: int) -> None:
        if count != self.workers:
            self.settle()
        self.workers = count

    def record_restart(self) -> None:
        self.restarts += 1

    def record_replacement(self, attribute: str | None) -> None:
        self.replacements += 1
        self.replaced_for = attribute

    def record_skip(self, skip: Skip) -> None:
        if len(self.skipped) < _MAX_LISTED:
            self.skipped.append(skip)

    def record_fill(self, fill: Fill) -> None:
        if len(self.filled) < _MAX_LISTED:
            self.filled.append(fill)

    def snapshot(self) -> MetricsSnapshot:
        work = replace(self.work)
        return MetricsSnapshot(
            clock(), self.batches, self.waited, self.stepped, work, self._warm_reports
        )

    def warm_work_since(self, earlier: MetricsSnapshot) -> Totals:
        """Return the totals of the retained warm reports that began after the snapshot."""
        totals, count = Totals(), self._warm_reports - earlier.warm_reports
        for work in itertools.islice(reversed(self._warm), count):
            if work.started >= earlier.time:
                totals.add(work)
        return totals


class CacheUse(NamedTuple):
    """The counts and sizes of a loader's file cache. Sizes are in bytes."""

    hits: int
    misses: int
    memory: int
    max_memory: int
    folder: int
    max_folder: int
    is_paused: bool


@dataclass(frozen=True)
class Circumstances:
    """The facts about a loader and its machine that a report needs besides the metrics."""

    cores: float = 1.0
    ranks: int = 1
    world: int = 1
    memory_limit: int = 1 << 60
    stream: bool = False
    dynamic: bool = False
    auto: bool = False
    fork: bool = True
    persistent: bool = False
    scan_seconds: float = 0.0
    """What each `iter()` takes to copy the dataset, or to find that it has never changed."""
    threads: int = 1
    prefetch: int = 2
    other_thread: bool = False
    repeated_order: bool = False
    saturated: bool = False
    """Whether more workers were tried and delivered no more."""
    fastest_sample: float = 0.0
    cores_beside: float = 0.0
    """How many cores the other threads of a process use while it loads."""
    worker_growth: int = 0
    big_list: tuple[str, int] | None = None
    """The path and size of the dataset's biggest list or frame of Python objects."""
    batch_bytes: int = 0
    compiled: str = ""
    cache_counts: tuple[int, int] = (0, 0)
    """The hits and misses of `stoker.cache`."""
    file_cache: CacheUse | None = None
    reads_files: bool = False
    """Whether a file cache could serve the dataset."""
    may_cache: bool = False
    """Whether the cache could keep some of the dataset's steps, files or not."""
    builder: str = "stoker"
    """Either "stoker" for its own class, or under `patch` "torch" or the library that makes it."""
    warnings: frozenset[str] = frozenset()
    """The kinds of warning that the loader has given, which advice must not contradict."""
