"""Calling `iter()` on the sampler, for a new epoch or for a saved one. Runs in the trainer."""

import functools
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from stoker import torch_internals
from stoker.engine.sampling import shuffles
from stoker.engine.sampling.index_queue import IndexQueue
from stoker.engine.sampling.sampler_tree import SamplerTree, has_epoch
from stoker.engine.sampling.steering import is_builtin_sampler
from stoker.fetch import cursors
from stoker.fetch.spec import has_getitems
from stoker.introspect import generators
from stoker.plan.state import Cursor, EpochStart


class _Inside:
    """Stands for a `BatchSampler` and its sampler, so that the keeper makes that one's iterator."""

    def __init__(self, batches: Any, keeper: cursors.StateKeeper, state: str | None) -> None:
        self._batches, self._keeper, self._state = batches, keeper, state

    def __getattr__(self, name: str) -> Any:
        return self if name == "sampler" else getattr(self._batches, name)

    def __iter__(self) -> Any:
        return self._keeper.iterate(self._state)


def _gpu_generator() -> dict[str, Any]:
    """Return CUDA's global generator, which serves a sampler's or a seed's draw on that device."""
    if not (torch.cuda.is_initialized() and torch.cuda.default_generators):
        return {}
    return {"cuda": torch.cuda.default_generators[torch.cuda.current_device()]}


class LoaderSampler:
    """A loader's sampler, and everything that decides its order."""

    def __init__(self, loader: DataLoader[Any], *, as_arrays: bool = False) -> None:
        """With `as_arrays`, a batch of indices may be an array in place of a list."""
        self._as_arrays = as_arrays
        self.sampler = torch_internals.index_sampler(loader)
        self._generator = loader.generator
        self.is_batched = torch_internals.is_batched(loader)
        self._reads_singly = self.is_batched and not has_getitems(loader.dataset)
        # torch's batch sampler draws exactly one batch at a time, so the state inside it will do.
        inner = self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler
        self.stateful: Any = inner
        roots = {"generator": loader.generator, "sampler": self.sampler}
        self.owned = generators.find(roots, skip=[loader.dataset])
        self.globals = generators.GLOBALS | _gpu_generator()
        self.generators = self.globals | self.owned
        self._dataset = loader.dataset
        candidates = self.sampler, getattr(self.sampler, "sampler", None), loader.sampler
        self.tree = SamplerTree(self.sampler, loader.dataset)
        self.dated: Any = next(filter(has_epoch, (*candidates, *self.tree.samplers.values())), None)

    @property
    def epoch(self) -> int | None:
        return None if self.dated is None else int(self.dated.epoch)

    @functools.cached_property
    def shares_generator(self) -> bool:
        """Whether the sampler holds the loader's `generator` too, as under `shuffle=True`."""
        held = generators.find({"sampler": self.sampler}, skip=[self._dataset])
        return any(one is self._generator for one in held.values())

    def set_epoch(self, epoch: int | None) -> None:
        if self.dated is not None and epoch is not None and epoch != self.epoch:
            self.dated.set_epoch(epoch)

    def draw_seed(self) -> int:
        # stoker's own loaders pass a CPU generator, whatever the default device is.
        device = None if self._generator is None else self._generator.device
        seed = torch.empty((), dtype=torch.int64, device=device)
        return int(seed.random_(generator=self._generator))

    def open(
        self, epoch_start: EpochStart, start: Cursor, number: int = 0
    ) -> tuple[IndexQueue, int | None]:
        """The order from batch `number` on, and the seed if one was drawn, at torch's moments."""
        seed, keeper = None, cursors.StateKeeper(self.stateful)
        self.tree.note_opening()
        if epoch_start.iterates_twice:
            iter(self.sampler)
            seed = self.draw_seed() if epoch_start.draws_seed else None
        if shuffles.applies(self.sampler):
            iterator = shuffles.batches(self.sampler, as_arrays=self._as_arrays)
        elif self.stateful is self.sampler:
            iterator = keeper.iterate(start.state)
        else:
            inside: Any = _Inside(self.sampler, keeper, start.state)
            iterator = BatchSampler.__iter__(inside)
        if epoch_start.draws_seed and seed is None:
            seed = self.draw_seed()
        full = self.sampler.batch_size if type(self.sampler) is BatchSampler else None
        order = IndexQueue(iterator, keeper, number, full)
        order.makes_lists = self._reads_singly
        # A stock sampler has made its global draws by its first batch, unless that is its own.
        own = getattr(self.stateful, "generator", None)
        order.draws_at_random = (
            not is_builtin_sampler(self.stateful) or own is torch.default_generator
        )
        return order, seed
