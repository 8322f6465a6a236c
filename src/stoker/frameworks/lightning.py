"""Adapts a loader's saved state to Lightning's fit loop. Runs in the trainer.

Lightning saves and loads a loader's state automatically, but does not tell the loader that it has
cut the epoch short, that it is holding a batch back, or which epoch `iter()` is for. Only the fit
loop knows those facts, so this module wraps the two methods of the loop that make these calls.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import ranks
from stoker.base import BaseLoader, context_of
from stoker.engine.context import LoaderContext
from stoker.engine.sampling.epoch import EpochRun, length
from stoker.engine.sampling.seed_source import SeedSeries
from stoker.frameworks.wrapping import wrap_on_import
from stoker.plan.state import State

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_inside = {name: ContextVar[Any](name) for name in ("setup_data", "on_save_checkpoint")}
_series = weakref.WeakKeyDictionary[Any, dict[int, SeedSeries]]()
"""Each fit loop's seed series, by loader position. Lightning may rebuild loaders each epoch."""


def follow() -> None:
    for module, method in itertools.product(_MODULES, _inside):
        wrap_on_import(module, f"_FitLoop.{method}", functools.partial(_entered, method))
    # Lightning and Fabric rebuild a loader from its public attributes, which lack "auto".
    for package in "lightning.fabric", "lightning_fabric":
        wrap_on_import(f"{package}.utilities.data", "_reinstantiate_wrapped_cls", _rebuild)


def _rebuild(build: Callable[..., Any], source: Any, /, *arguments: Any, **keywords: Any) -> Any:
    rebuilt = build(source, *arguments, **keywords)
    if isinstance(source, BaseLoader) and isinstance(rebuilt, BaseLoader):
        rebuilt._set_options(source._options())
    return rebuilt


def _entered(method: str, run: Callable[..., Any], loop: Any, /, *given: Any, **named: Any) -> Any:
    token = _inside[method].set(loop)
    try:
        return run(loop, *given, **named)
    finally:
        _inside[method].reset(token)


def _fit_loop(method: str) -> Any:
    """Return the fit loop if the current call is inside that method of it, or else None."""
    return _inside[method].get(None)


def state_to_save(loader: DataLoader[Any], run: EpochRun) -> State:
    """Return the loader's state, without the batch that Lightning may have read ahead.

    Lightning reads every loader one batch ahead if the length of any is unknown.
    """
    fetcher = getattr(_fit_loop("on_save_checkpoint"), "_data_fetcher", None)
    is_ahead = getattr(fetcher, "batches", None)
    return run.state_before_last_batch(loader) if is_ahead else run.state(loader)


def state_to_load(state: State | None, context: LoaderContext) -> State | None:
    if state is None or (loop := _fit_loop("setup_data")) is None:
        return state
    if state.epoch_start.in_blocks and not state.rank_seeds:
        state.rank_seeds = [state.epoch_start.base_seed]
    if state.complete:
        return state
    batches, limit = loop.epoch_loop.batch_progress, loop.trainer.limit_train_batches
    if batches.is_last_batch or (type(limit) is int and batches.current.ready >= limit):
        return dataclasses.replace(state, complete=True)
    if state.streams and ranks.rank_and_world()[1] > 1:
        # Start afresh: if only the saving rank resumed, it would finish first and the rest would
        # hang.
        context.notices.add(
            "Lightning saves the position of only one rank's IterableDataset, so every rank starts "
            "its stream afresh. Resume from an epoch's end to repeat no sample."
        )
        return None
    return state


def get_iterator(loader: DataLoader[Any], make: Callable[[], Any]) -> Any:
    """Return `make()`, giving a Lightning training loader its epoch and its series of seeds."""
    if (loop := _fit_loop("setup_data")) is None:
        return make()
    loaders = getattr(loop._combined_loader, "flattened", ())
    position = next((at for at, one in enumerate(loaders) if one is loader), None)
    context, known = context_of(loader), _series.setdefault(loop, {})
    if loop.trainer.ckpt_path is not None:
        _set_resumed_epoch(loader, loop)
    if position is None:
        return make()
    if (loaded := context.checkpoint.loaded) is None:
        context.seeds.series = known.get(position)
    iterator, run = make(), context.checkpoint.run
    if loaded is not None and run is not None and not run.streams:
        _move_batch_count(loader, loop, loaded, run)
    if context.seeds.series is None and run is not None and run.epoch_start.in_blocks:
        # Gather here, since every rank makes this call. Only one rank may save a checkpoint, so
        # gathering then could hang.
        strategy = loop.trainer.strategy
        own = torch.tensor([run.epoch_start.base_seed], device=strategy.root_device)
        context.seeds.series = SeedSeries(strategy.all_gather(own).flatten().tolist())
    if context.seeds.series is not None:
        known[position] = context.seeds.series
    return iterator


def _move_batch_count(loader: DataLoader[Any], loop: Any, loaded: State, run: EpochRun) -> None:
    """Set Lightning's count of the epoch's batches to the loader's, if the epoch's length changed.

    Lightning ends an epoch by that count, so it would cut the rest short or miss its last batch.
    """
    batches, limit = length(loader), loop.trainer.limit_train_batches
    if batches is None or not (run.earlier or batches != loaded.fit.get("number of batches")):
        return
    combined = loop._combined_loader
    end = (min if combined._mode == "min_size" else max)(combined.limits)
    ends_the_epoch = combined.limits[combined.flattened.index(loader)] == end
    is_capped = type(limit) is int and limit < batches  # then the count is one of steps
    if not ends_the_epoch or (is_capped and not loaded.complete):
        return
    counts = loop.epoch_loop.batch_progress.current
    if loaded.complete and not counts.processed:
        return  # Lightning has moved on to the next epoch
    shift = (end if loaded.complete else min(run.first_position, end - 1)) - counts.processed
    for name in "ready", "started", "processed", "completed":
        setattr(counts, name, getattr(counts, name) + shift)


def _set_resumed_epoch(loader: DataLoader[Any], loop: Any) -> None:
    """Call `set_epoch` on resume. Lightning does so after `iter()`, when the order is fixed."""
    epochs = loop.epoch_progress.current
    uncounted = loop.epoch_loop.batch_progress.is_last_batch and epochs.started > epochs.processed
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    for sampler in {id(one): one for one in samplers}.values():
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epochs.processed + uncounted)
