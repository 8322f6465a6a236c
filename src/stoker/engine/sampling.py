"""Calling `iter()` on the sampler, for a new epoch or for a saved one. Runs in the trainer."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from stoker import torch_internals
from stoker.engine import shuffles
from stoker.engine.order import LOOKAHEAD, Order
from stoker.fetch import bookmarks
from stoker.fetch.seeding import seed_globals
from stoker.plan import keys
from stoker.plan.state import Bookmark, Opening
from stoker.snapshot import generators

GLOBALS = generators.with_globals({})
_SAMPLER_PIECE = -2


def states_of(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: generators.state_of(generator) for name, generator in found.items()}


def restore(found: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in found.keys() & states.keys():
        generators.restore(found[name], states[name])


class Sampling:
    """A loader's sampler, and everything that decides its order."""

    def __init__(self, loader: DataLoader[Any], *, as_arrays: bool = False) -> None:
        """With `as_arrays`, a batch of indices may be an array in place of a list."""
        self._as_arrays = as_arrays
        self.sampler = torch_internals.index_sampler(loader)
        self._generator = loader.generator
        # torch's batch sampler draws exactly one batch at a time, so the state inside it will do.
        inner = self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler
        self.stateful: Any = inner
        roots = {"generator": loader.generator, "sampler": self.sampler}
        self.owned = generators.find(roots, skip=[loader.dataset])
        self.generators = generators.with_globals(self.owned)
        candidates = self.sampler, getattr(self.sampler, "sampler", None), loader.sampler
        self.dated: Any = next(filter(_has_epoch, candidates), None)

    @property
    def epoch(self) -> int | None:
        return None if self.dated is None else int(self.dated.epoch)

    def set_epoch(self, epoch: int | None) -> None:
        if self.dated is not None and epoch is not None and epoch != self.epoch:
            self.dated.set_epoch(epoch)

    def draw_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._generator))

    def open(self, opening: Opening, start: Bookmark, number: int = 0) -> tuple[Order, int | None]:
        """The order from batch `number` on, and the seed if one was drawn, at torch's moments."""
        seed = None
        if opening.iterates_twice:
            iter(self.sampler)
            seed = self.draw_seed() if opening.draws_seed else None
        if shuffles.applies(self.sampler):
            iterator = shuffles.batches(self.sampler, as_arrays=self._as_arrays)
        else:
            iterator = bookmarks.iterate(self.sampler, self.stateful, start.state)
        if opening.draws_seed and seed is None:
            seed = self.draw_seed()
        full = self.sampler.batch_size if type(self.sampler) is BatchSampler else None
        return Order(iterator, bookmarks.Keeper(self.stateful, iterator), number, full), seed


def _has_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int)


def read_in_blocks(order: Order, base_seed: int) -> None:
    """Make the trainer's random stream independent of how far the workers run ahead.

    The first batches come under the trainer's own states, so a sampler that shuffles at its start
    gives torch's order. The later ones come under states of their own.
    """

    @contextlib.contextmanager
    def isolation(number: int) -> Iterator[None]:
        with generators.Preserved(GLOBALS.values()):
            seed_globals(keys.piece_name(base_seed, number, _SAMPLER_PIECE, None))
            yield

    order.fill(max(1, LOOKAHEAD - order.read))
    order.isolation, order.reads_ahead = isolation, True


def carry_on_apart(order: Order) -> None:
    """Have a replayed sampler go on under the random states that it has now."""
    states = states_of(GLOBALS)

    @contextlib.contextmanager
    def isolation(_number: int) -> Iterator[None]:
        with generators.Preserved(GLOBALS.values()):
            restore(GLOBALS, states)
            yield
            states.update(states_of(GLOBALS))

    order.isolation = isolation
