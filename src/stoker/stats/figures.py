"""Turns a loader's metrics into the figures that `stats()` shows. Runs in the trainer."""

from dataclasses import dataclass, field
from typing import Any

from stoker.metrics import TRAINER, CacheUse, Circumstances, Fill, Metrics, Skip, Usage


@dataclass(frozen=True)
class Figures:
    """Measurements since the loader was created. Times are in seconds and sizes in bytes."""

    epochs: int = 0
    batches: int = 0
    samples: int = 0
    workers: int = 0
    seconds: float = 0.0
    """The total time in epochs, from each `iter()` to its last `next()`."""
    waiting_share: float = 0.0
    """The fraction of `seconds` that the loop spent in `iter()` and `next()`."""

    startup_seconds: float = 0.0
    """The time in `iter()`, per epoch."""
    first_batch_seconds: float = 0.0
    fork_seconds: float = 0.0

    computing_seconds: float = 0.0
    """The CPU time per sample. The next two fields are per sample too."""
    io_seconds: float = 0.0
    core_wait_seconds: float = 0.0
    collate_seconds: float = 0.0
    """The collate time per batch. The next two fields are per batch too."""
    transport_seconds: float = 0.0
    device_copy_seconds: float = 0.0
    slowest: list[tuple[Any, float]] = field(default_factory=list)
    """(index, seconds), the slowest first."""

    batch_bytes: int = 0
    worker_memory: dict[int, int] = field(default_factory=dict)
    """Each worker's proportional memory (PSS)."""
    memory_trend: float = 0.0
    """The growth of the fastest-growing worker, in bytes per second."""

    restarts: int = 0
    replaced_for: str | None = None
    """The attribute whose change last caused persistent workers to be replaced."""
    skipped: list[Skip] = field(default_factory=list)
    filled: list[Fill] = field(default_factory=list)
    cache_hits: int = 0
    cache_misses: int = 0
    """Hits and misses count both the loader's file cache and each `stoker.cache` in the dataset."""
    cache_bytes: int = 0
    cache_dir_bytes: int = 0
    """The bytes that the file cache holds in its folder. `cache_bytes` is those in memory."""
    compiled: str = ""
    """A one-line summary of `explain()`."""

    @property
    def batch_size(self) -> float:
        return self.samples / max(1, self.batches)

    @property
    def sample_seconds(self) -> float:
        return self.computing_seconds + self.io_seconds + self.core_wait_seconds


def figures_of(metrics: Metrics, around: Circumstances) -> Figures:
    work = metrics.work
    epochs, batches, samples = (max(1, n) for n in (metrics.epochs, metrics.batches, work.samples))
    # Collating and sending only compute, so any idle time is attributed to the reads.
    idle = min(work.read, max(0.0, work.busy - work.cpu - work.queued))
    # Only code that computes can wait for a core.
    queued = (work.read - idle) * work.queued / (work.cpu + work.queued) if work.queued else 0.0
    handling = metrics.waited - metrics.starting - metrics.blocked
    in_trainer = metrics.by_worker.get(TRAINER)
    handling -= in_trainer.busy if in_trainer else 0.0
    loaded = max(1, work.batches)
    use = around.file_cache or CacheUse(0, 0, 0, 0, 0, 0, False)
    hits, misses = around.cache_counts
    total = metrics.waited + metrics.stepped
    return Figures(
        epochs=metrics.epochs,
        batches=metrics.batches,
        samples=round(metrics.batches * work.samples / loaded),
        workers=metrics.workers,
        seconds=total,
        waiting_share=metrics.waited / total if total else 0.0,
        startup_seconds=metrics.starting / epochs,
        first_batch_seconds=metrics.first_batches / epochs,
        fork_seconds=metrics.forking / epochs,
        computing_seconds=(work.read - queued - idle) / samples,
        io_seconds=idle / samples,
        core_wait_seconds=queued / samples,
        collate_seconds=work.collate / loaded,
        transport_seconds=work.send / loaded + max(0.0, handling) / batches if work.send else 0.0,
        device_copy_seconds=metrics.device_copy / batches,
        slowest=sorted(metrics.slowest.items(), key=lambda pair: -pair[1]),
        batch_bytes=around.batch_bytes,
        worker_memory={worker: usages[-1].pss for worker, usages in sorted(metrics.memory.items())},
        memory_trend=max(map(_trend, metrics.memory.values()), default=0.0),
        restarts=metrics.restarts,
        replaced_for=metrics.replaced_for,
        skipped=list(metrics.skipped),
        filled=list(metrics.filled),
        cache_hits=hits + use.hits,
        cache_misses=misses + use.misses,
        cache_bytes=use.memory,
        cache_dir_bytes=use.folder,
        compiled=around.compiled,
    )


def _trend(history: list[Usage]) -> float:
    own = [usage for usage in history if usage.pid == history[-1].pid]
    first, last = own[(len(own) - 1) // 2], own[-1]  # the later half, when start-up is over
    return (last.private - first.private) / (last.time - first.time) if len(own) > 1 else 0.0
