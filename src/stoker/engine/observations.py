"""What `stats()` needs to know of a loader besides its metrics. Runs in the trainer."""

import dataclasses

from stoker import ranks
from stoker.compiler.explain import Explanation
from stoker.engine.context import LoaderContext
from stoker.fetch.decision import Decision
from stoker.fetch.spec import FetchSpec
from stoker.introspect import walk
from stoker.introspect.weight import biggest_collection
from stoker.metrics import Circumstances, Metrics
from stoker.pipeline import explain, may_cache, reads_files
from stoker.system import limits
from stoker.worker.footprint import usage_of


def observe(context: LoaderContext) -> tuple[Metrics, Circumstances]:
    """Return what `stats()` reports on. Live workers are measured now, others as last reported."""
    metrics = context.metrics
    metrics.settle()
    for iterator in list(context.iterators):
        iterator.settle()
        for process in iterator.live_workers():
            if process.record.pid is not None and (usage := usage_of(process.record.pid)):
                metrics.record_usage(process.worker, usage)
    if (spec := context.checkpoint.spec) is None:
        return metrics, Circumstances()
    return metrics, dataclasses.replace(
        circumstances_of(context),
        memory_limit=limits.memory()[0],
        big_list=biggest_collection(spec.dataset),
        compiled=explanation_of(spec, context).summary,
        cache_counts=_cache_counts(spec),
        reads_files=reads_files(spec),
        may_cache=may_cache(spec),
    )


def circumstances_of(context: LoaderContext) -> Circumstances:
    """Return the circumstances that need no look at the dataset, so that a finalizer may ask."""
    metrics, profile = context.metrics, context.profile
    spec, config = context.checkpoint.spec, context.checkpoint.config
    if spec is None or config is None:
        return Circumstances()
    return Circumstances(
        cores=(config.remote and profile.cluster_cores) or ranks.cores_for_rank(),
        ranks=ranks.local_ranks(),
        world=ranks.rank_and_world()[1],
        stream=spec.stream,
        dynamic=spec.dynamic,
        auto=config.auto,
        fork=config.fork,
        persistent=config.persistent,
        scan_seconds=metrics.scanning if metrics.replaced_for is None else 0.0,
        threads=max(spec.threads, profile.threads),
        prefetch=config.prefetch,
        other_thread=metrics.other_thread,
        repeated_order=metrics.repeated_order,
        saturated=profile.tuner.saturated if profile.tuner else _more_did_not_help(metrics),
        fastest_sample=metrics.fastest,
        cores_beside=metrics.work.beside / metrics.work.busy if metrics.work.busy else 0.0,
        worker_growth=metrics.worker_growth,
        batch_bytes=profile.batch_bytes,
        file_cache=context.caching.use(),
        reads_files=spec.cache is not None,
        builder=context.builder,
        warnings=frozenset(context.notices.said),
    )


def explanation_of(spec: FetchSpec, context: LoaderContext) -> Explanation:
    """Explain the loader's decision. Both `explain()` and `stats()` report this."""
    decision = context.profile.decision
    if not decision.is_about(spec.dataset, spec.collate_fn):
        decision = Decision()
    return explain(dataclasses.replace(spec, decision=decision))


def _cache_counts(spec: FetchSpec) -> tuple[int, int]:
    counts = [
        type(value)._stoker_counts(value)
        for _, value in walk.walk(spec.roots())
        if hasattr(type(value), "_stoker_counts")
    ]
    return sum(hits for hits, _ in counts), sum(misses for _, misses in counts)


def _more_did_not_help(metrics: Metrics) -> bool:
    """Whether epochs at the highest worker count were no faster than at a much lower one."""
    rates = {n: max(1, n) * x.samples / x.busy for n, x in metrics.by_count.items() if x.busy}
    most = max(rates, default=0)
    return any(n <= most / 1.5 and rates[most] < 1.1 * rate for n, rate in rates.items() if most)
