"""Looking at the workers' memory now and then, and warning in time. Runs in the trainer."""

import contextlib
from collections.abc import Sequence

import psutil

from stoker import machine
from stoker.engine.counters import Counters, MemorySample
from stoker.engine.ledger import Ledger
from stoker.fetch.meter import clock
from stoker.pools.process import WorkerProcess
from stoker.sizes import format_size

FIRST_SECONDS = 0.25
EVERY_SECONDS = 1.0
_MOST_SHARE = 0.003  # of the trainer's time; counting a process's pages takes milliseconds
_MOST_WORKERS = 8  # they run the same code, so a few stand for all
_MOST_SAMPLES = 512
_LOW = 0.1
_WARNING_SECONDS = 30.0


class MemoryWatch:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.due_at = clock() + FIRST_SECONDS
        self._count_at = 0.0
        self._last: tuple[float, int] | None = None

    def look(self, workers: Sequence[WorkerProcess], in_flight: int) -> None:
        now, (limit, free) = clock(), machine.memory()
        # A steep fall is as bad as a low level: the next look may come too late.
        falling = (self._last[1] - free) / (now - self._last[0]) if self._last else 0.0
        low = free < _LOW * limit or (free < 3 * _LOW * limit and free < falling * _WARNING_SECONDS)
        self._last, self.due_at = (now, free), now + EVERY_SECONDS
        counters = self._ledger.counters
        if now >= self._count_at:
            sample(counters, workers, in_flight)
            self._count_at = now + (clock() - now) / _MOST_SHARE
        private = counters.memory[-1].private if counters.memory else {}
        ours = in_flight + sum(private.values()) * len(workers) // max(1, len(private))
        if low and ours > free / 4:
            self._ledger.notice(
                f"Memory is running out: {format_size(free)} of {format_size(limit)} are left"
                f"{breakdown(counters, in_flight)}. For batches, lower prefetch_factor or "
                "prefetch_bytes. Workers grow when they read big lists of Python objects (wrap "
                "those in stoker.share()) or keep samples.",
                once="memory",
            )


def sample(counters: Counters, workers: Sequence[WorkerProcess], in_flight: int) -> None:
    pss, private = {}, {}
    for process in workers[:_MOST_WORKERS]:
        if process.record.pid is not None and process.record.exitcode is None:
            with contextlib.suppress(psutil.Error, OSError):
                pss[process.worker], private[process.worker] = _usage(process.record.pid)
    if pss:
        counters.memory.append(MemorySample(clock(), in_flight, pss, private))
    if len(counters.memory) > _MOST_SAMPLES:
        del counters.memory[1:-1:2]


def _usage(pid: int) -> tuple[int, int]:
    usage = psutil.Process(pid).memory_full_info()
    return getattr(usage, "pss", usage.uss), usage.uss


def breakdown(counters: Counters, in_flight: int) -> str:
    """A clause to follow a statement about memory."""
    text = f"; batches in flight hold {format_size(in_flight)}"
    if counters.memory:
        sizes = counters.memory[-1].private.items()
        grown = ", ".join(f"worker {worker} by {format_size(size)}" for worker, size in sizes)
        text += f", and at the last look the workers had grown: {grown}"
    return text
