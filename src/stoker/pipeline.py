"""Builds the pipeline, and is the only place that picks strategies. Runs wherever loading does."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from stoker.compiler.analysis import Hints, hints_of, ignores_identity, is_stateless, suits_threads
from stoker.compiler.batch import dry_run
from stoker.compiler.explain import Explanation, refused
from stoker.compiler.strategies import (
    arrow,
    collates,
    collator_copy,
    gather,
    graphs,
    plain_copy,
    record_hints,
    records,
    user_collate,
)
from stoker.compiler.strategies.lazy import LazyStrategy
from stoker.compiler.strategies.lazy_explanation import explain_lazy
from stoker.compiler.strategies.snapshot import DatasetSnapshot, snapshot_loaders, take_snapshot
from stoker.compiler.strategies.stream import StreamStrategy
from stoker.compiler.strategies.table import TableStrategy
from stoker.compiler.strategies.vectorised import ListStrategy, VectorisedStrategy
from stoker.fetch.collating import CollateRunner
from stoker.fetch.concurrency import ConcurrentPipeline
from stoker.fetch.decision import KEPT
from stoker.fetch.getitems import GetitemsPipeline
from stoker.fetch.interface import Pipeline, Traits
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.overlapping import OverlappingPipeline
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import Progress
from stoker.fetch.runner import BatchStrategy, Runner
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import stacks_by_default
from stoker.fetch.stream import StreamPipeline
from stoker.introspect.ownership import Ownership
from stoker.kernels import pixels
from stoker.metrics import Meter
from stoker.plan.state import Cursor
from stoker.storage.read_ahead import ReadAhead

_COLD_SECONDS = 0.01  # about what vectorising costs a new worker, so a short epoch does without


def is_gathered(spec: FetchSpec) -> bool:
    """Whether batches are gathered: no code of the user's runs, and indices may be an array."""
    return spec.compiles and gather.can_gather(spec)


def _refusal(spec: FetchSpec) -> Explanation | None:
    """Return why the loader's settings rule out compiling the dataset's code, if they do."""
    if not spec.compiles:
        return refused("compiling is turned off", "leave out compile=False and STOKER_COMPILE=0")
    if spec.stream:
        return refused("it is an IterableDataset that names no library of images or sounds")
    if not spec.batched:
        return refused("there are no batches", "pass a batch_size")
    if spec.reads_whole and not plain_copy.reads_one_by_one(spec.dataset):
        return refused("its own __getitems__ reads a whole batch already")
    if spec.threads > 1 or spec.is_async:
        return refused("its samples are read on threads or an event loop", "leave out threads=")
    return None


def _may_vectorise(spec: FetchSpec) -> bool:
    return not spec.decision.rejects(VectorisedStrategy.name) and _refusal(spec) is None


def _may_be_lazy(spec: FetchSpec) -> bool:
    if spec.reads_whole or not pixels.VERSION or _refusal(spec) is not None:
        return False
    has_code = type(look_through(spec.dataset)[0]) not in (list, tuple)
    return has_code and not spec.decision.rejects(LazyStrategy.name)


def _lazy_use(spec: FetchSpec) -> str:
    """Return what the lazy strategy seems to be good for: "files", "images", "cache" or "lists"."""
    if not _may_be_lazy(spec):
        return ""
    hints = _hints(spec)
    has_images = hints.image_steps and "torchvision" in sys.modules
    decodes = spec.decision.hint("decodes", lambda: record_hints.holds_decoder(spec.dataset))
    use = "files" if hints.reads_files or decodes else "images" if has_images else ""
    return use or ("cache" if spec.cache is not None else "lists" if hints.has_quick_calls else "")


def _has_media_records(spec: FetchSpec) -> bool:
    """Whether it is a stream, or has `__getitems__`, and seems to handle images or sounds."""
    return spec.compiles and (spec.stream or spec.reads_whole) and records.hints(spec).has_media


def _may_defer_records(spec: FetchSpec) -> bool:
    is_possible = bool(pixels.VERSION) and not spec.decision.rejects(records.NAME)
    return is_possible and _has_media_records(spec)


def _reads_records_lazily(spec: FetchSpec) -> bool:
    if not _may_defer_records(spec):
        return False
    return spec.cache is not None or bool(records.hints(spec).image_steps)


def reads_files(spec: FetchSpec) -> bool:
    """Whether the dataset seems to read files in a way that the cache and read-ahead can serve."""
    return _lazy_use(spec) == "files" or _may_defer_records(spec)


def may_cache(spec: FetchSpec) -> bool:
    """Whether the lazy strategy would run the dataset, and so could find steps worth caching."""
    if reads_files(spec):
        return True
    if not _may_be_lazy(spec) or is_gathered(spec) or _looks_threaded(spec):
        return False
    return not (_may_vectorise(spec) and _vectorised_traits(spec).vectorized)


def _hints(spec: FetchSpec) -> Hints:
    return spec.decision.hint("code", lambda: hints_of(spec.dataset))


def _looks_threaded(spec: FetchSpec) -> bool:
    """Whether samples may overlap on threads. A worker completes the proof on its own copy."""
    return (
        spec.picks_threads
        and spec.has_integer_indices
        and not spec.reads_whole
        and _refusal(spec) is None
        and _hints(spec).waits
        and suits_threads(spec.dataset, glance=True)
    )


def build_pipeline(
    spec: FetchSpec,
    base_seed: int,
    progress: Progress,
    meter: Meter,
    report: Callable[[ProbeReport], None],
    *,
    is_cold: bool = False,
) -> Pipeline:
    """Return the pipeline for one epoch of a map-style dataset. `worker_init_fn` has run."""
    if type(spec.dataset) is DatasetSnapshot:
        return Runner(*snapshot_loaders(spec.dataset, base_seed, progress, meter), None, report)
    for name, verdict in list(spec.decision.verdicts.items()):
        if verdict != KEPT and not is_cold:  # the trainer may have dropped a worker's verdict
            report(ProbeReport(strategy=name, verdict=verdict))
    if is_gathered(spec):
        eager = MapPipeline(spec, None, progress, meter)
        return _runner(eager, gather.GatherStrategy(spec), None, report)
    seeder = PieceSeeder(spec, base_seed) if spec.dynamic else None
    parts = spec, seeder, progress, meter
    if _looks_threaded(spec):
        prove = functools.partial(suits_threads, spec.dataset)
        return OverlappingPipeline(*parts, prove=prove)
    eager, each = _eager_class(spec)(*parts), None
    eager.collate_fn = _collate_fn(spec, report)
    if arrow.applies(spec):
        return _runner(eager, arrow.ArrowStrategy(spec), None, report)
    if graphs.applies(spec):
        return _runner(eager, graphs.GraphsStrategy(spec), None, report)
    if _reads_records_lazily(spec):
        table = TableStrategy(*parts, report=report)
        table.collate_fn = eager.collate_fn
        return table
    if use := _lazy_use(spec):
        each = LazyStrategy(
            *parts, report=report, readers=ReadAhead, leads=use in ("files", "cache")
        )
        each.collate_fn = eager.collate_fn
    strategy = ListStrategy if type(look_through(spec.dataset)[0]) is list else VectorisedStrategy
    whole = strategy(spec, seeder) if _may_vectorise(spec) else None
    return _runner(eager, whole, each, report, _COLD_SECONDS * is_cold)


def build_stream(
    spec: FetchSpec,
    start: Cursor,
    progress: Progress,
    meter: Meter,
    report: Callable[[ProbeReport], None],
    *,
    just_seeded: bool,
) -> StreamPipeline:
    """Return the pipeline for one epoch of an `IterableDataset`."""
    if _reads_records_lazily(spec):
        return StreamStrategy(spec, start, progress, meter, just_seeded=just_seeded, report=report)
    stream = StreamPipeline(spec, start, progress, meter, just_seeded=just_seeded)
    stream.collate_fn = _collate_fn(spec, report)
    return stream


def _has_substitute(spec: FetchSpec) -> bool:
    return collates.applies(spec) and not spec.decision.rejects(collates.CollateStrategy.name)


def _collate_fn(spec: FetchSpec, report: Callable[[ProbeReport], None]) -> Callable[[Any], Any]:
    """Return the loader's collate function, or a runner that tries a quicker way first."""
    if _has_substitute(spec):
        return CollateRunner(spec, collates.CollateStrategy(spec), report)
    if user_collate.applies(spec):
        return CollateRunner(spec, user_collate.UserCollateStrategy(spec, report), report)
    return spec.collate_fn


def _runner(
    eager: MapPipeline,
    whole: BatchStrategy | None,
    each: LazyStrategy | None,
    report: Callable[[ProbeReport], None],
    patience: float = 0.0,
) -> Pipeline:
    """Return a runner of the strategies, or the eager pipeline if none is left."""
    if whole is not None and eager.spec.decision.rejects(whole.name):
        whole = None
    return Runner(eager, whole, each, report, patience) if whole or each else eager


def _eager_class(spec: FetchSpec) -> type[MapPipeline]:
    if spec.reads_whole:
        return GetitemsPipeline
    return ConcurrentPipeline if spec.is_async or spec.threads > 1 else MapPipeline


def _vectorised_traits(spec: FetchSpec) -> Traits:
    is_lazy = _lazy_use(spec) and "open" in _hints(spec).image_steps
    return spec.decision.hint("traits", lambda: Traits() if is_lazy else dry_run.traits_of(spec))


def traits_of(spec: FetchSpec) -> Traits:
    """Return the traits of the pipeline that would be built now.

    Only the dynamic schedule needs proofs, and unlike hints those are made anew for each epoch.
    """
    traits = Traits()
    if is_gathered(spec):
        traits = gather.TRAITS._replace(needs_worker=False if spec.dynamic else None)
    elif graphs.applies(spec):
        traits = Traits(vectorized=True)
    elif _looks_threaded(spec):
        traits = Traits(stateless=True, threaded=True)
    else:
        if _lazy_use(spec):  # forked workers inherit the hints, and the checks' first results
            LazyStrategy.warm_up(spec)
        user_collate.applies(spec)
        _has_media_records(spec)
        if _may_vectorise(spec):
            traits = _vectorised_traits(spec)
    if spec.dynamic and collator_copy.applies(spec):
        traits = traits._replace(needs_worker=False, vectorized=True)
    if spec.splits and traits.stateless is None and not traits.vectorized:
        traits = traits._replace(stateless=is_stateless(spec.dataset) or None)
    if spec.splits and traits.stateless and not ignores_identity(spec.collate_fn):
        traits = traits._replace(stateless=None)
    return traits


def private_copy(spec: FetchSpec, room: int, ownership: Ownership) -> FetchSpec | None:
    """Return a spec that the trainer can read in place of workers, if one is proved equal."""
    if is_gathered(spec):
        return plain_copy.copy_table(spec, room, ownership)
    if collator_copy.applies(spec):
        return collator_copy.private_copy(spec)
    snapshot = take_snapshot(spec, room, ownership) if _may_vectorise(spec) else None
    return None if snapshot is None else dataclasses.replace(spec, dataset=snapshot)


def initialises_workers(spec: FetchSpec) -> bool:
    """Whether a `worker_init_fn` may make a difference under the dynamic schedule."""
    return spec.worker_init_fn is not None and not collator_copy.only_seeds(spec.worker_init_fn)


def _unless_rejected(spec: FetchSpec, strategy: str, found: Explanation) -> Explanation:
    if found.compiled and spec.decision.rejects(strategy):
        verdict = spec.decision.verdicts[strategy]
        return refused(f"loading a batch at once was turned off, because {verdict}")
    return found


def explain(spec: FetchSpec) -> Explanation:
    """Describe how batches are loaded. The runners' verdicts overrule what the code suggests."""
    found = _explain_reading(spec)
    if _has_substitute(spec):
        return dataclasses.replace(found, collate=collates.describe(spec))
    if found.deferred and spec.batched and not stacks_by_default(spec):
        return dataclasses.replace(found, collate="images are rendered where it puts them")
    if spec.decision.verdicts.get(user_collate.UserCollateStrategy.name) == KEPT:
        return dataclasses.replace(found, collate="its lists become tensors in one step")
    return found


def _explain_reading(spec: FetchSpec) -> Explanation:
    if is_gathered(spec):
        found = Explanation(True, ["one gather for each tensor"])
        return _unless_rejected(spec, gather.GatherStrategy.name, found)
    if arrow.applies(spec):
        found = Explanation(True, ["one gather from the Arrow table"])
        return _unless_rejected(spec, arrow.ArrowStrategy.name, found)
    if graphs.applies(spec):
        found = Explanation(True, ["one gather for each field of the graphs"])
        return _unless_rejected(spec, graphs.GraphsStrategy.name, found)
    if _has_media_records(spec):
        return records.explain(spec)
    if (refusal := _refusal(spec)) is not None:
        return refusal
    if _looks_threaded(spec):
        return refused('its samples wait, and "auto" may read them on threads')
    verdicts = spec.decision.verdicts
    found = _unless_rejected(spec, VectorisedStrategy.name, dry_run.explain(spec))
    if verdicts.get(VectorisedStrategy.name) == KEPT:  # whatever the dry run's two indices met
        found = dataclasses.replace(found, compiled=True)
    if found.compiled or spec.reads_whole:
        return found
    if _hints(spec).waits:
        found = refused("its samples wait", "if it is thread-safe, threads= overlaps the waits")
    elif _hints(spec).reads_files:  # which is a further obstacle, so one cure would not do
        uncured = [dataclasses.replace(x, cure="") for x in found.obstacles]
        found = dataclasses.replace(found, obstacles=uncured)
    rejection = verdicts.get(LazyStrategy.name, KEPT)
    found = explain_lazy(spec.dataset, found, rejection, spec.decision.materialised_at)
    is_cached = spec.decision.kept and rejection == KEPT and not found.compiled
    return Explanation(True, cached=True) if is_cached else found
