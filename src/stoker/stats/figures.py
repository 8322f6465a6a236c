"""A loader's metrics as figures. Runs in the trainer."""

from dataclasses import dataclass, field
from typing import Any

from stoker import ranks
from stoker.engine.context import LoaderContext
from stoker.fetch.spec import FetchSpec
from stoker.introspect import walk
from stoker.introspect.weight import weigh
from stoker.metrics import TRAINER, Fill, Metrics, Skip
from stoker.system import limits
from stoker.worker.footprint import Usage, usage_of

_LONG_LIST = 10_000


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

    @property
    def batch_size(self) -> float:
        return self.samples / max(1, self.batches)

    @property
    def sample_seconds(self) -> float:
        return self.computing_seconds + self.io_seconds + self.core_wait_seconds


@dataclass(frozen=True)
class Circumstances:
    """What else a verdict rests on."""

    cores: float = 1.0
    ranks: int = 1
    world: int = 1
    memory_limit: int = 1 << 60
    stream: bool = False
    dynamic: bool = False
    auto: bool = False
    fork: bool = True
    persistent: bool = False
    threads: int = 1
    prefetch: int = 2
    other_thread: bool = False
    repeated_order: bool = False
    saturated: bool = False
    """More workers were tried, and gave no more."""
    fastest_sample: float = 0.0
    worker_growth: int = 0
    big_list: tuple[str, int] | None = None
    """The path and size of the dataset's biggest list of Python objects."""


def figures_of(context: LoaderContext) -> Figures:
    metrics, work = context.metrics, context.metrics.work
    epochs, batches, samples = (max(1, n) for n in (metrics.epochs, metrics.batches, work.samples))
    # Collating and sending compute, so whatever else the clocks show belongs to the reads.
    idle = min(work.read, max(0.0, work.busy - work.cpu - work.queued))
    # Only what computes can wait for a core.
    queued = (work.read - idle) * work.queued / (work.cpu + work.queued) if work.queued else 0.0
    handling = metrics.waited - metrics.starting - metrics.blocked
    in_trainer = metrics.by_worker.get(TRAINER)
    handling -= in_trainer.busy if in_trainer else 0.0
    loaded = max(1, work.batches)
    hits, misses = _cache_counts(context.spec)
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
        batch_bytes=context.batch_bytes,
        worker_memory=_worker_memory(context),
        memory_trend=max(map(_trend, metrics.memory.values()), default=0.0),
        restarts=metrics.restarts,
        replaced_for=metrics.replaced_for,
        skipped=list(metrics.skipped),
        filled=list(metrics.filled),
        cache_hits=hits,
        cache_misses=misses,
    )


def _worker_memory(context: LoaderContext) -> dict[int, int]:
    """Live workers are measured now, and the others as they last reported."""
    metrics = context.metrics
    for iterator in list(context.iterators):
        for process in iterator.live_workers():
            if process.record.pid is not None and (usage := usage_of(process.record.pid)):
                metrics.add_usage(process.worker, usage)
    return {worker: history[-1].pss for worker, history in sorted(metrics.memory.items())}


def _trend(history: list[Usage]) -> float:
    own = [usage for usage in history if usage.pid == history[-1].pid]
    first, last = own[(len(own) - 1) // 2], own[-1]  # the later half, when start-up is over
    return (last.private - first.private) / (last.time - first.time) if len(own) > 1 else 0.0


def _cache_counts(spec: FetchSpec | None) -> tuple[int, int]:
    counts = [
        type(value)._stoker_counts(value)
        for _, value in walk.walk(spec.roots() if spec else {})
        if hasattr(type(value), "_stoker_counts")
    ]
    return sum(hits for hits, _ in counts), sum(misses for _, misses in counts)


def _biggest_list(spec: FetchSpec) -> tuple[str, int] | None:
    sizes = [
        (walk.spell(path), weigh(value))
        for path, value in walk.walk({"dataset": spec.dataset})
        if (base := walk.container_type(value)) and base.__len__(value) >= _LONG_LIST
    ]
    return max(sizes, key=lambda pair: pair[1], default=None)


def _more_did_not_help(metrics: Metrics) -> bool:
    """From epochs at different counts: the highest delivers no more than a much lower one."""
    rates = {n: max(1, n) * x.samples / x.busy for n, x in metrics.by_count.items() if x.busy}
    most = max(rates, default=0)
    return any(n <= most / 1.5 and rates[most] < 1.1 * rate for n, rate in rates.items() if most)


def circumstances_of(context: LoaderContext) -> Circumstances:
    spec, config, metrics = context.spec, context.config, context.metrics
    if spec is None or config is None:
        return Circumstances()
    return Circumstances(
        cores=(config.remote and context.cluster_cores) or ranks.cores_for_rank(),
        ranks=ranks.local_ranks(),
        world=ranks.rank_and_world()[1],
        memory_limit=limits.memory()[0],
        stream=spec.stream,
        dynamic=spec.dynamic,
        auto=config.auto,
        fork=config.fork,
        persistent=config.persistent,
        threads=spec.threads,
        prefetch=config.prefetch,
        other_thread=metrics.other_thread,
        repeated_order=metrics.repeated_order,
        saturated=context.tuner.saturated if context.tuner else _more_did_not_help(metrics),
        fastest_sample=metrics.fastest,
        worker_growth=metrics.worker_growth,
        big_list=_biggest_list(spec),
    )
