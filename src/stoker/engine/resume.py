"""Going on from a saved state. Runs in the trainer."""

import dataclasses
from typing import Any

from torch.utils.data import DataLoader

from stoker import machine, torch_internals
from stoker.engine.epoch import EpochRun, fit_of, witness
from stoker.engine.lookahead import carry_on_apart, read_in_blocks
from stoker.engine.order import Order
from stoker.engine.sampling import Sampling
from stoker.fetch.bookmarks import is_stateful
from stoker.plan import keys, plain
from stoker.plan.state import Bookmark, State, misfit
from stoker.snapshot.generators import GLOBALS, Preserved, restore_all, states_of
from stoker.snapshot.marks import generator_digest


class Misfit(Exception):
    """Why a state cannot go on in this loader."""


def resume(loader: DataLoader[Any], state: State, streams: int) -> EpochRun | None:
    """The rest of the saved epoch, or None if nothing is left of it."""
    if reason := misfit(state.fit, fit_of(loader, streams)):
        raise Misfit(reason)
    sampling = Sampling(loader)
    epoch_before = sampling.epoch
    order = _replay(loader, sampling, state)
    if not order.has_more():
        _keep_later_epoch(sampling, epoch_before)
        return None
    run = EpochRun(sampling, dataclasses.replace(state.opening), order, streams)
    run.resumed, run.next_stream = True, state.next_stream
    run.donor = state.donor and plain.loads(state.donor)
    run.streams = list(state.streams)
    # A stream that is replayed needs its old seed. Other workers must not repeat their first draws.
    if state.delivered or (streams and all(mark.state or mark.ended for mark in state.streams)):
        place = state.delivered or keys.owned_key(repr(state.streams).encode(), b"")
        run.worker_seed = keys.derived_seed(state.opening.base_seed, "resumed", place)
    return run


def finish(loader: DataLoader[Any], state: State) -> None:
    """Leave the sampler and its generators as the saved epoch did at its end."""
    sampling = Sampling(loader)
    remembers = sampling.owned or sampling.dated or is_stateful(sampling.stateful)
    if remembers and not misfit(state.fit, fit_of(loader, len(state.streams))):
        epoch_before = sampling.epoch
        try:
            _replay(loader, sampling, state).has_more()
        except Misfit:
            return
        _keep_later_epoch(sampling, epoch_before)


def _keep_later_epoch(sampling: Sampling, epoch: int | None) -> None:
    """The user may have called `set_epoch` for the next epoch already."""
    if epoch is not None and epoch > (sampling.epoch or 0):
        sampling.set_epoch(epoch)


def _replay(loader: DataLoader[Any], sampling: Sampling, state: State) -> Order:
    """Run the sampler under the saved random states, and put the trainer's own back."""
    foreign = state.rank != machine.rank_and_world()[0]
    start = state.sampler
    if foreign or not _takes_state(sampling, start):
        start = Bookmark(None, state.delivered)
    own, own_epoch = states_of(sampling.owned), sampling.epoch
    try:
        with Preserved(GLOBALS.values()):
            restore_all(sampling.generators, plain.loads(state.opening.random))
            sampling.set_epoch(state.opening.sampler_epoch)
            order = _catch_up(sampling, state, start, foreign)
        if foreign:
            restore_all(sampling.owned, own)
        elif start.since and state.witness:
            batched = torch_internals.is_batched(loader)
            if witness(order.last_indices, batched) != state.witness:
                raise Misfit(
                    "the sampler gave another order this time (give it a seed of its own, or "
                    "state_dict and load_state_dict methods)"
                )
    except Misfit:
        restore_all(sampling.owned, own)
        sampling.set_epoch(own_epoch)
        raise
    return order


def _takes_state(sampling: Sampling, start: Bookmark) -> bool:
    held = plain.loads(start.state) if start.state else {}
    return "source" not in held or is_stateful(sampling.stateful)


def _catch_up(sampling: Sampling, state: State, start: Bookmark, foreign: bool) -> Order:
    def digests() -> list[int]:
        return [generator_digest(generator) for generator in sampling.generators.values()]

    if foreign:
        with Preserved(sampling.generators.values()):
            if state.opening.draws_seed:
                sampling.draw_seed()
            after_seed_alone = digests()
    order, _ = sampling.open(state.opening, start, state.delivered - start.since)
    if state.opening.in_blocks:
        read_in_blocks(order, state.opening.base_seed)
    order.catch_up(state.delivered, state.also_delivered, start)
    order.has_more()
    if foreign and digests() != after_seed_alone:
        raise Misfit(f"it is rank {state.rank}'s, and its order came from that rank's generators")
    if not state.opening.in_blocks:
        carry_on_apart(order)
    return order
