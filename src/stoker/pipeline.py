"""Builds the pipeline. It is the only chooser of fast paths. Runs wherever the loading does."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from stoker.compiler import explain as explanation
from stoker.compiler.analysis import reach as deferred_survey
from stoker.compiler.analysis import threads
from stoker.compiler.analysis.interpreter import ignores_identity, is_stateless
from stoker.compiler.batch import dry_run
from stoker.compiler.batch.dry_run import Explanation as Explanation
from stoker.compiler.batch.dry_run import refused
from stoker.compiler.strategies import arrow, gather, plain_copy
from stoker.compiler.strategies.lazy import DeferredPipeline
from stoker.compiler.strategies.snapshot import Snapshot, SnapshotPipeline, take_snapshot
from stoker.compiler.strategies.vectorised import Compiled
from stoker.fetch.concurrency import ConcurrentPipeline
from stoker.fetch.getitems import GetitemsPipeline
from stoker.fetch.interface import Traits
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.overlapping import OverlappingPipeline
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import Progress
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.introspect.ownership import Ownership
from stoker.kernels import pixels
from stoker.metrics import Meter
from stoker.storage.read_ahead import ReadAhead


def is_gathered(spec: FetchSpec) -> bool:
    """Then no code of the user's runs, nothing is drawn, and the indices may be an array."""
    return spec.compiles and gather.can_gather(spec)


def _refusal(spec: FetchSpec) -> Explanation | None:
    if not spec.compiles:
        return refused("compiling is turned off", "leave out compile=False and STOKER_COMPILE=0")
    if spec.stream:
        return refused("an IterableDataset has no indices", "make it a map-style dataset")
    if not spec.batched:
        return refused("there are no batches", "pass a batch_size")
    if spec.reads_whole and not plain_copy.reads_one_by_one(spec.dataset):
        return refused("its own __getitems__ reads a whole batch already")
    if spec.threads > 1 or spec.is_async:
        return refused("its samples are read on threads or an event loop", "leave out threads=")
    return None


def _is_tried(spec: FetchSpec) -> bool:
    return spec.may_gain and _refusal(spec) is None


def _may_defer(spec: FetchSpec) -> bool:
    return (
        spec.may_defer and not spec.reads_whole and _refusal(spec) is None and bool(pixels.VERSION)
    )


def reads_files(spec: FetchSpec) -> bool:
    """Whether it seems to, in a way that the cache and reading ahead can serve."""
    return _may_defer(spec) and deferred_survey.reads_files(spec.dataset)


def _waits(spec: FetchSpec) -> bool:
    return any(map(threads.is_wait, deferred_survey.reached(spec.dataset, False)))


def _looks_threaded(spec: FetchSpec) -> bool:
    """A worker completes the proof, on its own copy, before it starts a thread."""
    return (
        spec.picks_threads
        and spec.has_integer_indices
        and not spec.reads_whole
        and _refusal(spec) is None
        and _waits(spec)
        and threads.suits_threads(spec.dataset, glance=True)
    )


def build_pipeline(
    spec: FetchSpec,
    base_seed: int,
    progress: Progress,
    meter: Meter,
    report: Callable[[ProbeReport], None],
    *,
    is_cold: bool = False,
) -> MapPipeline:
    """For one epoch of a map-style dataset, after `worker_init_fn`. A stream has no fast path."""
    if type(spec.dataset) is Snapshot:
        return SnapshotPipeline(spec.dataset, base_seed, progress, meter)
    if is_gathered(spec):
        return gather.GatherPipeline(spec, progress, meter)
    seeder = PieceSeeder(spec, base_seed) if spec.dynamic else None
    if _looks_threaded(spec):
        prove = functools.partial(threads.suits_threads, spec.dataset)
        return OverlappingPipeline(spec, seeder, progress, meter, prove=prove)
    kind: Callable[..., MapPipeline] = MapPipeline
    if arrow.applies(spec):
        kind = functools.partial(arrow.ArrowPipeline, report=report)
    elif spec.reads_whole:
        kind = GetitemsPipeline
    elif spec.is_async or spec.threads > 1:
        kind = ConcurrentPipeline
    elif _may_defer(spec) and deferred_survey.may_apply(spec.dataset):
        kind = functools.partial(DeferredPipeline, report=report, readers=ReadAhead)
    pipeline = kind(spec, seeder, progress, meter)
    if _is_tried(spec):
        pipeline.fast_path = Compiled(spec, seeder, progress, meter, report, is_cold)
    return pipeline


def traits_of(spec: FetchSpec) -> Traits:
    """Those of the pipeline that would be built now. Only the dynamic schedule needs proofs."""
    traits = Traits()
    if is_gathered(spec):
        traits = gather.TRAITS
    elif _looks_threaded(spec):
        traits = Traits(stateless=True, threaded=True)
    elif _is_tried(spec) and not (_may_defer(spec) and deferred_survey.opens_images(spec.dataset)):
        traits = dry_run.traits_of(spec)
    if spec.dynamic and plain_copy.looks_provable(spec):
        traits = traits._replace(needs_worker=False)
    if spec.splits and traits.stateless is None and not traits.vectorized:
        traits = traits._replace(stateless=is_stateless(spec.dataset) or None)
    if spec.splits and traits.stateless and not ignores_identity(spec.collate_fn):
        traits = traits._replace(stateless=None)
    return traits


def private_copy(spec: FetchSpec, room: int, ownership: Ownership) -> FetchSpec | None:
    """A spec that the trainer can read in place of workers, if that is proved to give the same."""
    if plain_copy.looks_provable(spec):
        return plain_copy.private_copy(spec, room, ownership)
    room = min(room, plain_copy.MOST_BYTES)
    snapshot = take_snapshot(spec, room, ownership) if _is_tried(spec) else None
    return None if snapshot is None else dataclasses.replace(spec, dataset=snapshot)


def suits_workers(spec: FetchSpec) -> bool:
    """Whether workers can take over from the trainer, on a `private_copy`."""
    return type(spec.dataset) is not Snapshot


def explain(
    spec: FetchSpec, undeferred: str = "", real_at: Iterable[tuple[str, int, str]] = ()
) -> Explanation:
    """The last two are from the `ProbeReport`s so far."""
    if is_gathered(spec):
        return Explanation(True, ["one gather for each tensor"])
    if arrow.applies(spec):
        return Explanation(True, ["one gather from the Arrow table"])
    if (refusal := _refusal(spec)) is not None:
        return refusal
    found = dry_run.explain(spec)
    if found.compiled or spec.reads_whole:
        return found
    if _looks_threaded(spec):
        found = refused('its samples wait, and "auto" may read them on threads')
    elif _waits(spec):
        found = refused("its samples wait", "if it is thread-safe, threads= overlaps the waits")
    return explanation.explain(spec.dataset, found, undeferred, real_at)
