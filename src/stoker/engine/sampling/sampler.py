"""Calling `iter()` on the sampler, for a new epoch or for a saved one. Runs in the trainer."""

import functools
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from stoker import torch_internals
from stoker.engine.sampling import shuffles
from stoker.engine.sampling.builtin import is_builtin_sampler
from stoker.engine.sampling.index_queue import IndexQueue
from stoker.engine.sampling.sampler_tree import SamplerTree, has_epoch
from stoker.fetch import cursors
from stoker.fetch.spec import has_getitems
from stoker.introspect import generators
from stoker.plan.state import Cursor, EpochStart


class _BatchSamplerProxy:
    """A `BatchSampler` whose inner sampler is iterated through a `StateKeeper`."""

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
        """`as_arrays` allows a batch of indices to be an array instead of a list."""
        self._as_arrays = as_arrays
        self.sampler = torch_internals.index_sampler(loader)
        self._generator = loader.generator
        self.is_batched = torch_internals.is_batched(loader)
        self._reads_singly = self.is_batched and not has_getitems(loader.dataset)
        # torch's batch sampler draws exactly one batch at a time, so the state inside it will do.
        inner = self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler
        self.stateful: Any = inner
        self._dataset = loader.dataset
        self.tree = SamplerTree(self.sampler, loader.dataset)
        self.owned = self._owned_generators()
        self.globals = generators.GLOBALS | _gpu_generator()
        self.generators = self.globals | self.owned
        candidates = self.sampler, getattr(self.sampler, "sampler", None), loader.sampler
        self.dated: Any = next(filter(has_epoch, (*candidates, *self.tree.samplers.values())), None)
        """The outermost sampler that has an epoch number, if any."""

    def _owned_generators(self) -> dict[str, Any]:
        """Return the generators of the loader and its sampler, by path."""
        if not self.tree.is_flat:
            roots = {"generator": self._generator, "sampler": self.sampler}
            return generators.find(roots, skip=[self._dataset])
        found = {"generator": self._generator} if generators.is_owned(self._generator) else {}
        for path, sampler in self.tree.samplers.items():
            for name, value in vars(sampler).items():
                is_new = type(value) is torch.Generator and value not in found.values()
                if is_new and generators.is_owned(value):
                    found[f"{path}.{name}"] = value
        return found

    def random_states(self) -> dict[str, Any]:
        """Return the state of each generator that the order or the base seed may come from."""
        used = self.generators
        if self.tree.is_flat:
            used = {name: x for name, x in used.items() if name not in ("random", "numpy")}
        return generators.states_of(used)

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
        """Return the order from batch `number` on, and the seed if torch would draw one here."""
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
            proxy: Any = _BatchSamplerProxy(self.sampler, keeper, start.state)
            iterator = BatchSampler.__iter__(proxy)
        if epoch_start.draws_seed and seed is None:
            seed = self.draw_seed()
        full = self.sampler.batch_size if type(self.sampler) is BatchSampler else None
        order = IndexQueue(iterator, keeper, number, full)
        order.makes_lists = self._reads_singly
        # A built-in sampler draws globally only for its first batch, unless given that generator.
        own = getattr(self.stateful, "generator", None)
        order.draws_at_random = (
            not is_builtin_sampler(self.stateful) or own is torch.default_generator
        )
        return order, seed
