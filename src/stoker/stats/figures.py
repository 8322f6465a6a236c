"""A loader's metrics as figures. Runs in the trainer."""

from dataclasses import dataclass, field
from typing import Any

from stoker.metrics import TRAINER, CacheUse, Circumstances, Fill, Metrics, Skip, Usage


@dataclass(frozen=True)
class Figures:
    """Since the loader was made. Times are in seconds and sizes in bytes."""

    epochs: int = 0
    batches: int = 0
    samples: int = 0
    workers: int = 0
    seconds: float = 0.0
    """In epochs, from each `iter()` to its last `next()`."""
    waiting_share: float = 0.0
    """The part of that which the loop spent in `iter()` and `next()`."""

    startup_seconds: float = 0.0
    """`iter()`, for an epoch."""
    first_batch_seconds: float = 0.0
    fork_seconds: float = 0.0

    computing_seconds: float = 0.0
    """For a sample, as are the next two."""
    io_seconds: float = 0.0
    core_wait_seconds: float = 0.0
    collate_seconds: float = 0.0
    """For a batch, as are the next two."""
    transport_seconds: float = 0.0
    device_copy_seconds: float = 0.0
    slowest: list[tuple[Any, float]] = field(default_factory=list)
    """(index, seconds), the slowest first."""

    batch_bytes: int = 0
    worker_memory: dict[int, int] = field(default_factory=dict)
    """PSS by worker."""
    memory_trend: float = 0.0
    """Bytes a second by which a worker grows."""

    restarts: int = 0
    replaced_for: str | None = None
    """The attribute whose change last had persistent workers replaced."""
    skipped: list[Skip] = field(default_factory=list)
    filled: list[Fill] = field(default_factory=list)
    cache_hits: int = 0
    cache_misses: int = 0
    """Both count the loader's cache of files, and each `stoker.cache` in the dataset."""
    cache_bytes: int = 0
    cache_dir_bytes: int = 0
    """What the cache of files holds in memory, and in its folder."""
    compiled: str = ""
    """What `explain()` says, in a line."""

    @property
    def batch_size(self) -> float:
        return self.samples / max(1, self.batches)

    @property
    def sample_seconds(self) -> float:
        return self.computing_seconds + self.io_seconds + self.core_wait_seconds


def figures_of(metrics: Metrics, around: Circumstances) -> Figures:
    work = metrics.work
    epochs, batches, samples = (max(1, n) for n in (metrics.epochs, metrics.batches, work.samples))
    # Collating and sending compute, so whatever else the clocks show belongs to the reads.
    idle = min(work.read, max(0.0, work.busy - work.cpu - work.queued))
    # Only what computes can wait for a core.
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
