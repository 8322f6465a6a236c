"""Dividing the rest of a saved epoch among another number of ranks. Runs in the trainer.

`DistributedSampler` and `ChunkSampler` divide one order that every rank can work out. Ranks train
in step, so any rank's state tells which samples all of them have had. A state lists the epoch's
divisions so far, and every new rank derives the same remainder from that list.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from stoker import torch_internals
from stoker.engine.sampling.builtin import is_chunk_sampler, is_torch_sampler
from stoker.engine.sampling.index_queue import witness
from stoker.introspect.libraries import module_of
from stoker.plan.state import Cursor, Division, Misfit, State

Indices = np.ndarray[Any, np.dtype[np.int64]]

_MAY_CHANGE = "world size", "batch size", "number of batches"
_ORDER_ATTRIBUTES = ".epoch", ".seed"


def _divisible_sampler(loader: DataLoader[Any]) -> Any:
    """Return the loader's sampler if every rank's batches can be worked out, or else None."""
    sampler: Any = torch_internals.index_sampler(loader)
    if type(sampler) is BatchSampler and is_torch_sampler(sampler):
        sampler = sampler.sampler
    elif torch_internals.is_batched(loader):
        return None
    return sampler if is_chunk_sampler(sampler) or _divides_as_torch(sampler) else None


def _divides_as_torch(sampler: Any) -> bool:
    """Whether this is a `DistributedSampler`, or a subclass with the same order and padding."""
    if not isinstance(sampler, DistributedSampler):
        return False
    if module_of(type(sampler).__iter__) != DistributedSampler.__module__:
        return False
    samples: Any = sampler.dataset
    stock = DistributedSampler[int](samples, sampler.num_replicas, 0, drop_last=sampler.drop_last)
    return sampler.total_size == stock.total_size


def division_of(loader: DataLoader[Any]) -> Division | None:
    """Return how the loader divides an epoch, or None if that cannot be worked out."""
    if (sampler := _divisible_sampler(loader)) is None:
        return None
    batches: Any = torch_internals.index_sampler(loader)
    torchs_remainder = "drop" if sampler.drop_last else "pad"
    return Division(
        replicas=int(sampler.num_replicas),
        rank=int(sampler.rank),
        batch_size=1 if batches is sampler else int(batches.batch_size),
        drop_last=batches is not sampler and batches.drop_last,
        remainder=sampler.remainder if is_chunk_sampler(sampler) else torchs_remainder,
        in_order=bool(loader.in_order),
    )


def adapted(loader: DataLoader[Any], state: State, fit: dict[str, Any]) -> State:
    """Return the state for a loader with this `fit`, which may divide the epoch another way."""
    present = division_of(loader)
    if present is None or state.streams:
        return state
    saved = state.division or _assumed_division(state, present, fit)
    if saved._replace(rank=present.rank, in_order=present.in_order) == present:
        # Ranks may differ by a batch. With no recorded division, that number checks the guess.
        names = _MAY_CHANGE if state.division else ["world size"]
        state = dataclasses.replace(state, fit=state.fit | {name: fit[name] for name in names})
        if not (state.complete and state.earlier):  # a finished remainder need not be worked out
            return state
    if not (saved.in_order or state.complete):
        raise Misfit(
            "the ranks or the batch size have changed, and with in_order=False it does not tell "
            "which batches the other ranks had"
        )
    earlier = list(state.earlier)
    if state.delivered:
        earlier.append(saved._replace(delivered=state.delivered, witness=state.witness))
    return dataclasses.replace(
        state,
        fit=state.fit | {name: fit[name] for name in _MAY_CHANGE},
        earlier=[] if state.complete else earlier,
        delivered=0,
        also_delivered=[],
        sampler=Cursor(),
        witness=None,
        history={path: x for path, x in state.history.items() if path.endswith(_ORDER_ATTRIBUTES)},
    )


def _assumed_division(state: State, present: Division, fit: dict[str, Any]) -> Division:
    """Return the likely division of a state that records none. Its witness checks the guess."""
    world, size = state.fit["world size"], state.fit["batch size"] or 1
    samples, batches = state.fit["dataset length"] or 0, state.fit["number of batches"] or 0
    if world == fit["world size"] or abs(samples / world / size - batches) > 1:
        return present
    in_order = present.in_order and not state.also_delivered
    return present._replace(replicas=world, rank=state.rank, batch_size=size, in_order=in_order)


class Remainder:
    """The samples that an epoch's earlier divisions have left, and this rank's batches of them."""

    def __init__(self, loader: DataLoader[Any], earlier: Sequence[Division]) -> None:
        """The sampler must be set to the saved epoch. Raises `Misfit` if its order has changed."""
        if (present := division_of(loader)) is None:
            raise Misfit("its epoch was divided anew, which this loader's sampler cannot follow")
        self._sampler = _divisible_sampler(loader)
        self._is_batched = torch_internals.index_sampler(loader) is not self._sampler
        self._order = self._whole_order(earlier[0])
        for number, division in enumerate(earlier):
            self._remove_delivered(division, is_first=number == 0)
        self._share, self._edges = self._batches(present, present.rank, is_first=False)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[Any]:
        for start, stop in itertools.pairwise(self._edges):
            indices = self._share[start:stop].tolist()
            yield indices if self._is_batched else indices[0]

    def _whole_order(self, first: Division) -> Indices:
        """Return the order that `_batches` divides into the shares that the sampler gave."""
        sampler = self._sampler
        if is_chunk_sampler(sampler):
            return np.asarray(sampler._whole_order(first.replicas, first.remainder))
        samples: Any = range(len(sampler.dataset))
        whole = DistributedSampler[int](samples, 1, 0, sampler.shuffle, sampler.seed)
        whole.set_epoch(sampler.epoch)
        return np.fromiter(whole, np.int64, len(samples))

    def _remove_delivered(self, division: Division, *, is_first: bool) -> None:
        is_left = np.ones(len(self._sampler.dataset), bool)
        for rank in range(division.replicas):
            share, edges = self._batches(division, rank, is_first=is_first)
            edges = edges[: division.delivered + 1]
            is_left[share[: edges[-1]]] = False
            if rank == division.rank and division.witness is not None:
                last_batch = share[edges[-2:][0] : edges[-1]]
                if witness(last_batch.tolist(), batched=True) != division.witness:
                    raise Misfit("the sampler gave another order this time (give it the same seed)")
        left = self._order[is_left[self._order]]
        if len(left) > is_left.sum():  # the order includes the first division's padding
            left = left[np.sort(np.unique(left, return_index=True)[1])]
        self._order = left

    def _batches(self, division: Division, rank: int, *, is_first: bool) -> tuple[Indices, Indices]:
        """Return a rank's share of the order, and the places at which its batches start and end."""
        replicas, size = division.replicas, division.batch_size
        count = self._divided_count(division, is_first=is_first)
        if is_chunk_sampler(self._sampler):
            places = np.arange(rank * count // replicas, (rank + 1) * count // replicas)
        else:
            places = np.arange(rank, count, replicas)
        share = self._order[places % max(1, len(self._order))]
        edges = np.append(np.arange(0, len(share), size), len(share))
        if is_first:
            return share, edges
        # Where shares differ by a sample, a rank with one batch more would wait forever.
        if division.drop_last:
            return share, edges[: count // replicas // size + 1]
        if len(share) * replicas < count and len(share) % size == 0 and len(share) >= size > 1:
            edges = np.insert(edges, -1, len(share) - size // 2)
        return share, edges

    def _divided_count(self, division: Division, *, is_first: bool) -> int:
        """Return the length of the order once the sampler has padded or cut it."""
        count, replicas, remainder = len(self._order), division.replicas, division.remainder
        if remainder == "drop":
            return count - count % replicas
        # By default a ChunkSampler does not pad, but here no batch can be split to even the ranks.
        must_pad = remainder is None and not is_first
        must_pad &= division.batch_size == 1 or count < replicas
        return count + -count % replicas if remainder == "pad" or must_pad else count
