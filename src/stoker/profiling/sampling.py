"""Reading a few samples eagerly and then lazily, to see what each line does. In a subprocess."""

import contextlib
import io
import itertools
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from stoker import torch_internals
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import given
from stoker.compiler.strategies.lazy import LazyStrategy
from stoker.compiler.strategies.vectorised import VectorisedStrategy
from stoker.engine.context import LoaderContext
from stoker.engine.iterator import LoaderIterator
from stoker.fetch.decision import KEPT
from stoker.metrics import clock
from stoker.options import Options
from stoker.profiling.apart import seed_globals
from stoker.profiling.line_clock import CodePlace, LineClock

_BATCH_SIZE, _MAX_BATCHES = 4, 4
_SECONDS = 0.15

Line = tuple[str, int]


class SampleProfile(NamedTuple):
    seconds: dict[CodePlace, float]
    """Each place's time in one eager sample."""
    deferred: dict[CodePlace, float]
    """The number of steps deferred or recalled at each place that a lazy run enters."""
    cacheable: set[Line]
    """The lines whose calls a cache keeps."""
    uncacheable: dict[Line, str]
    """The lines with a call that a cache cannot keep, and why."""
    has_hits: bool
    fused: frozenset[Line] = frozenset()
    """The lines whose steps are deferred even with no cache."""
    skipped: frozenset[CodePlace] = frozenset()
    """The transforms that run with no cache, but not with a full one."""


class _Reader:
    """Reads the same few small batches again and again, with no workers."""

    def __init__(self, loader: DataLoader[Any], collates: bool) -> None:
        collate_fn = loader.collate_fn if collates else list
        settings: dict[str, Any]
        self.size = min(_BATCH_SIZE, loader.batch_size or _BATCH_SIZE)
        if not torch_internals.is_batched(loader):
            self.size, settings = 1, {"batch_size": None}
            if not torch_internals.is_stream(loader):
                settings["sampler"] = self._indices(iter(loader.sampler))
        elif torch_internals.is_stream(loader):
            settings = {"batch_size": self.size}
        else:
            batches = torch_internals.index_sampler(loader)
            indices = self._indices(itertools.chain.from_iterable(batches))
            settings = {"batch_size": self.size, "sampler": indices}
        self._loader = DataLoader(loader.dataset, collate_fn=collate_fn, **settings)

    @staticmethod
    def _indices(indices: Iterator[Any]) -> Any:
        return list(itertools.islice(indices, _BATCH_SIZE * _MAX_BATCHES))

    def read(
        self, options: Options, context: LoaderContext, most: int, seconds: float = math.inf
    ) -> int:
        """Read at most so many batches or for so long, and return their number."""
        seed_globals()
        deadline, count = clock() + seconds, 0
        for _ in itertools.islice(LoaderIterator(self._loader, options, context), most):
            count += 1
            if clock() > deadline:
                break
        return count


class _StepCounter:
    """Finds the lazy runs, and counts the calls that they answer without making them."""

    def __init__(self) -> None:
        self.runs: set[LazyRun] = set()
        self._answers = 0

    def on_call(self, frame: FrameType) -> None:
        self._answers += frame.f_code is given.__code__
        if frame.f_code is LazyRun.call.__code__:
            self.runs.add(frame.f_locals["self"])

    def count(self) -> int:
        return self._answers


def profile_samples(loader: DataLoader[Any], collates: bool, is_lazy: bool) -> SampleProfile:
    """Profile a few samples, with the collate function if `collates`. Call this in a subprocess."""
    warnings.simplefilter("ignore")
    logging.disable()
    sys.stdout = io.StringIO()
    reader, eager = _Reader(loader, collates), Options(compile=False)
    count = max(2, reader.read(eager, LoaderContext(), _MAX_BATCHES, _SECONDS))  # warms up, too
    times = LineClock(clock)
    samples = reader.size * times.run(lambda: reader.read(eager, LoaderContext(), count))
    seconds = {place: total / max(1, samples) for place, total in times.totals.items()}
    if is_lazy:
        with contextlib.suppress(OSError):  # there may be no room for the cache
            profile = _with_lazy_runs(seconds, reader, count)
            return profile if profile.skipped else _with_batch_cache(profile, reader)
    return SampleProfile(seconds, {}, set(), {}, has_hits=False)


def _own_cache() -> Options:
    """Return the options for a cache of this process's own. Ranks share one of the same size."""
    return Options(cache_bytes=(1 << 30) + os.getpid())


def _with_batch_cache(profile: SampleProfile, reader: _Reader) -> SampleProfile:
    """Add the calls that are worth caching only for a whole batch, such as a quick tokenizer's."""
    reader.read(_own_cache(), context := LoaderContext(), 1)
    decision = context.profile.decision
    lines = set(decision.kept) if decision.trials[VectorisedStrategy.name].has_succeeded else set()
    steps = {x.in_any_function() for x in profile.seconds if x.step and (x.file, x.line) in lines}
    return profile._replace(cacheable=profile.cacheable | lines, skipped=profile.skipped | steps)


def _lazy_context() -> LoaderContext:
    context = LoaderContext()
    context.profile.decision.record(LazyStrategy.name, KEPT)
    context.profile.decision.record(VectorisedStrategy.name, "only the lazy run is of interest")
    return context


def _count_steps(
    reader: _Reader, options: Options, context: LoaderContext, count: int
) -> tuple[dict[CodePlace, float], set[LazyRun]]:
    """Read so many batches, and return how many steps each place deferred, and the lazy runs."""
    counter = _StepCounter()
    steps = LineClock(counter.count, counter.on_call)
    steps.run(lambda: reader.read(options, context, count))
    return {place.in_any_function(): x for place, x in steps.totals.items()}, counter.runs


def _with_lazy_runs(seconds: dict[CodePlace, float], reader: _Reader, count: int) -> SampleProfile:
    """Read the batches lazily: with no cache, and with a full one."""
    uncached, _ = _count_steps(reader, Options(), _lazy_context(), 1)
    options, context = _own_cache(), _lazy_context()
    reader.read(options, context, count)
    cached, runs = _count_steps(reader, options, context, count)
    sites = [site for run in runs if run.tracer for site in run.tracer.sites.values()]
    use = context.caching.use()
    return SampleProfile(
        seconds,
        cached,
        cacheable={site.line for site in sites if site.record_size and not site.closed_because},
        uncacheable={site.line: site.closed_because for site in sites if site.closed_because},
        has_hits=bool(use and use.hits),
        fused=frozenset((place.file, place.line) for place, steps in uncached.items() if steps),
        skipped=frozenset(place for place in uncached if place.step and place not in cached),
    )
