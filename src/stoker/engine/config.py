"""A loader's attributes and options, as read at `iter()`. Runs in the trainer."""

import contextlib
import multiprocessing
import multiprocessing.context
import os
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from stoker import ranks, torch_internals
from stoker.devices import built_accelerator, check_device
from stoker.fetch.decision import Decision
from stoker.fetch.spec import FetchSpec
from stoker.options import OpenPrefetch, Options
from stoker.sizes import parse_size
from stoker.system import limits
from stoker.warn import warn_user

_PREFETCH_SHARE = 0.25  # of free memory; a batch being built takes twice its size
_MAX_AHEAD = 1 << 16  # batches of indices, over all workers
_MAX_DEPTH = 1024  # for one worker


def start_method(loader: DataLoader[Any]) -> str | None:
    """Return the loader's start method, or None for a context of an unknown class."""
    context = loader.multiprocessing_context or multiprocessing.get_context()
    known = ("ForkContext", "SpawnContext", "ForkServerContext")
    if type(context) in [getattr(multiprocessing.context, name, None) for name in known]:
        return str(context.get_start_method())
    return None


def why_torchs_engine(loader: DataLoader[Any]) -> str | None:
    """Return why torch's own iterator must serve this loader, or None if stoker's can."""
    if torch_internals.is_datapipe(loader.dataset):
        return "for a DataPipe"
    if loader.num_workers and start_method(loader) is None:
        return "with a multiprocessing context of an unknown class"
    return None


def _gives_integers(batch_sampler: Any) -> bool:
    data = torch.utils.data
    kinds = data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler
    is_builtin = type(batch_sampler) is data.BatchSampler
    return is_builtin and type(batch_sampler.sampler) in (*kinds, data.DistributedSampler)


def spec_of(
    loader: DataLoader[Any], options: Options, decision: Decision | None = None
) -> FetchSpec:
    """Return what it takes to load the loader's batches, from its present attributes."""
    stream = torch_internals.is_stream(loader)
    return FetchSpec(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        batched=torch_internals.is_batched(loader),
        stream=stream,
        drop_last=loader.drop_last or getattr(loader.batch_sampler, "drop_last", None) is True,
        exclude=options.excluded,
        dynamic=options.is_dynamic(loader.num_workers) and not stream,
        threads=options.threads,
        picks_threads=options.is_auto(loader.num_workers),
        skips=options.on_error == "skip",
        has_integer_indices=_gives_integers(loader.batch_sampler),
        compiles=options.compile and os.environ.get("STOKER_COMPILE") != "0",
        decision=decision or Decision(),
    )


class RuntimeConfig(NamedTuple):
    """The settings that the trainer needs to run an epoch, with defaults resolved."""

    workers: int
    auto: bool
    fork: bool
    prefetch: int
    picks_prefetch: bool
    """Whether quick, small batches may be queued deeper than `prefetch`."""
    budget: int
    in_order: bool
    timeout: float
    persistent: bool
    tracks: bool
    pin: bool
    device: torch.device | None
    max_restarts: int
    remote: bool
    max_losses: int
    """The restart limit for lost actors and nodes, whose replacement keeps the data the same."""

    def with_one_worker(self) -> "RuntimeConfig":
        """Return the settings for one worker, on a loader that was set up with none."""
        fork = multiprocessing.get_start_method() == "fork"
        budget = self.budget or int(_PREFETCH_SHARE * limits.free_memory())
        return self._replace(workers=1, fork=fork, prefetch=2, budget=budget)

    @classmethod
    def of(cls, loader: DataLoader[Any], options: Options) -> "RuntimeConfig":
        count, stream = loader.num_workers, torch_internals.is_stream(loader)
        auto, prefetch = options.is_auto(count), loader.prefetch_factor
        left_open = prefetch is None or options.open_prefetch or type(prefetch) is OpenPrefetch
        if auto:
            count, prefetch = count or 1, 2 if prefetch is None else prefetch
        if not count and loader.timeout:
            raise AssertionError("timeout needs num_workers > 0: set one or drop the other")
        if count and (prefetch or 0) <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 when there are workers")
        if options.prefetch_bytes is not None:
            budget = parse_size(options.prefetch_bytes, "prefetch_bytes")
        else:
            budget = count and int(_PREFETCH_SHARE * limits.free_memory() / ranks.local_ranks())
        if count and not auto and count > (most := limits.max_workers()):
            raise ValueError(
                f"num_workers={count} needs more open files than `ulimit -n` allows, which is "
                f"enough for {most} workers. Lower the count, or raise that limit."
            )
        restarts = options.max_restarts
        return cls(
            workers=1 if auto and stream else int(count),  # a stream's count decides its data
            auto=auto and not stream,
            fork=bool(count) and not options.cluster and start_method(loader) == "fork",
            prefetch=_depth(loader, options, count, prefetch) if count else 0,
            picks_prefetch=auto and left_open and not options.cluster,
            budget=budget,
            in_order=loader.in_order,
            timeout=loader.timeout,
            persistent=loader.persistent_workers and bool(loader.num_workers),
            tracks=options.track_changes,
            pin=options.device is None and _wants_pinning(loader),
            device=None if options.device is None else check_device(options.device),
            max_restarts=3 * options.is_dynamic(count) if restarts is None else restarts,
            remote=bool(count and options.cluster),
            max_losses=3 if restarts is None else restarts,
        )


def _depth(loader: DataLoader[Any], options: Options, workers: int, factor: Any) -> int:
    """Return `prefetch_factor`. A huge one is capped if the data stays the same, or else raises."""
    if factor % 1:
        raise TypeError(f"prefetch_factor must be a whole number of batches, not {factor!r}.")
    if int(factor) * workers <= _MAX_AHEAD:
        return int(factor)
    if torch_internals.is_stream(loader) or options.is_dynamic(loader.num_workers):
        return min(int(factor), _MAX_DEPTH)
    # How far ahead a sampler is read decides which random numbers it gets.
    sampler: Any = torch_internals.index_sampler(loader)
    with contextlib.suppress(TypeError, NotImplementedError):
        if (batches := len(sampler)) <= _MAX_AHEAD:
            return batches // workers + 1
    raise ValueError(
        f"prefetch_factor={factor} would have iter() draw more than {_MAX_AHEAD:,} batches from "
        f"the sampler at once. Pass at most {_MAX_AHEAD // workers}; 2 to 8 is usual."
    )


def _wants_pinning(loader: DataLoader[Any]) -> bool:
    """Whether `pin_memory` is set and possible. Warns where torch does."""
    if not loader.pin_memory:
        return False
    if loader.pin_memory_device:
        warn_user(
            f"pin_memory_device is deprecated, so {loader.pin_memory_device!r} is ignored and "
            "memory is pinned for the current accelerator.",
        )
    accelerator = built_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        reason = "no accelerator is found"
    elif accelerator.type == "mps":
        reason = "not supported on MPS"
    else:
        return True
    warn_user(f"'pin_memory' argument is set as true but {reason}: not pinning.")
    return False
