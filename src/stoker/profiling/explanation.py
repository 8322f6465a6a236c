"""Puts together the result of `explain()`, for a loader and for the doctor. Runs in the trainer."""

import dataclasses
import functools
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader

from stoker.compiler.analysis import analyse
from stoker.compiler.explain import Explanation, describe_kept, refused
from stoker.engine.config import spec_of, why_torchs_engine
from stoker.engine.context import LoaderContext
from stoker.engine.observations import explanation_of
from stoker.fetch.spec import FetchSpec
from stoker.options import Options
from stoker.pipeline import may_cache, reads_files
from stoker.profiling.apart import TrialFailed, in_subprocess
from stoker.profiling.lines import explained_lines
from stoker.profiling.sampling import profile_samples
from stoker.stats.caching import describe_use, gain_from_more
from stoker.system import host

_ASKED_SECONDS, _UNASKED_SECONDS = 60.0, 5.0
_NOT_PROFILED = "explain(profile=True) reads a few samples in a subprocess, and times each line."


def explain_loader(
    loader: DataLoader[Any], options: Options, context: LoaderContext, profile: bool | None
) -> Explanation:
    if (reason := why_torchs_engine(loader)) is not None:
        return refused(f"torch's own iterator runs {reason}")
    spec = spec_of(loader, options)
    has_cache = options.has_cache(loader.num_workers)
    found = explanation_of(spec, context)
    found = dataclasses.replace(found, cache=_describe_cache(spec, context, has_cache))
    if profile is None and not _may_read_unasked(spec):
        return dataclasses.replace(found, note=_NOT_PROFILED)
    if profile is False:
        return found
    is_lazy = found.deferred or may_cache(spec)
    read = functools.partial(profile_samples, loader, bool(profile), is_lazy)
    try:
        samples = in_subprocess(read, _ASKED_SECONDS if profile else _UNASKED_SECONDS)
    except (TrialFailed, OSError) as error:
        return dataclasses.replace(found, note=f"Profiling a few samples failed: {error}")
    # Before the first epoch, only the profile can tell whether the cache will keep anything.
    keeps = samples.cacheable or samples.skipped
    if has_cache and keeps and not (found.compiled or context.metrics.epochs):
        found = dataclasses.replace(found, compiled=True, cached=True, obstacles=[])
    lines = explained_lines(samples, found, has_cache)
    return dataclasses.replace(found, lines=tuple(lines))


def _may_read_unasked(spec: FetchSpec) -> bool:
    """Whether a fork that reads samples is proved to leave no trace, and to ask no server."""
    if not (host.FORKS_SAFELY and spec.has_integer_indices) or spec.stream or spec.reads_whole:
        return False
    return spec.worker_init_fn is None and analyse(spec.dataset).only_reads


def _describe_cache(spec: FetchSpec, context: LoaderContext, has_cache: bool) -> str:
    if (use := context.caching.use()) is None:
        if has_cache and may_cache(spec):
            return "It is on, and fills from the next iter()."
        return gain_from_more(None, 0) if reads_files(spec) else ""
    decision = context.profile.decision
    if decision.rejects("lazy") and use.misses and not decision.kept:
        return f"{describe_use(use)} It is not in use now: {decision.verdicts['lazy']}."
    texts = [describe_use(use), gain_from_more(use, context.metrics.epochs)]
    samples = len(spec.dataset) if isinstance(spec.dataset, Sized) else 0
    kept = describe_kept(decision.kept.values(), samples)
    return "\n".join([" ".join(filter(None, texts)), *kept])
