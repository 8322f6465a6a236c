"""Calling `iter()` on the sampler, for a new epoch or for a saved one. Runs in the trainer."""

import functools
import operator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from stoker import torch_internals
from stoker.engine.sampling import shuffles
from stoker.engine.sampling.builtin import is_builtin_sampler
from stoker.engine.sampling.index_queue import IndexQueue
from stoker.engine.sampling.redivision import Remainder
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

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.as_arrays = False
        """Whether a batch of indices may be an array instead of a list."""
        self.sampler: Any = torch_internals.index_sampler(loader)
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
        # A built-in sampler draws globally only for its first batch, unless given that generator.
        own = getattr(inner, "generator", None)
        self._draws_at_random = not is_builtin_sampler(inner) or own is torch.default_generator
        self._inputs: list[Any] = []
        self._is_reused = False

    @classmethod
    def of(cls, loader: DataLoader[Any], earlier: "LoaderSampler | None") -> "LoaderSampler":
        """Return `earlier` if nothing that it was built from has changed, or else a new one."""
        if earlier is not None and earlier._inputs:
            inputs = earlier._inputs_in(loader)
            if len(inputs) == len(earlier._inputs) and all(
                map(operator.is_, inputs, earlier._inputs)
            ):
                earlier._is_reused = True
                return earlier
        sampling = cls(loader)
        # A tensor of weights can change in place, which a comparison by identity would miss.
        if sampling.tree.is_flat and torch.Tensor not in map(
            type, inputs := sampling._inputs_in(loader)
        ):
            sampling._inputs = inputs
        return sampling

    def _inputs_in(self, loader: DataLoader[Any]) -> list[Any]:
        """Return every object that this description of a flat sampler depends on."""
        inputs = [loader.dataset, loader.generator, loader.sampler, loader.batch_sampler]
        inputs += has_getitems(loader.dataset), *_gpu_generator().values()
        for sampler in self.tree.samplers.values():
            inputs += type(sampler).__iter__, *vars(sampler), *vars(sampler).values()
        return inputs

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
        self, epoch_start: EpochStart, start: Cursor, number: int = 0, rest: Remainder | None = None
    ) -> tuple[IndexQueue, int | None]:
        """Return the order from batch `number` on, and the seed if torch would draw one here.

        A given `rest` takes the place of the sampler's own batches.
        """
        seed, keeper = None, cursors.StateKeeper(self.stateful)
        if not self._is_reused:
            self.tree.note_opening()
        if epoch_start.iterates_twice:
            iter(self.sampler)
            seed = self.draw_seed() if epoch_start.draws_seed else None
        if rest is not None:
            iterator, keeper = iter(rest), cursors.StateKeeper(rest)
        elif shuffles.applies(self.sampler):
            iterator = shuffles.batches(self.sampler, as_arrays=self.as_arrays)
        elif self.stateful is self.sampler:
            iterator = keeper.iterate(start.state)
        else:
            proxy: Any = _BatchSamplerProxy(self.sampler, keeper, start.state)
            iterator = BatchSampler.__iter__(proxy)
        if epoch_start.draws_seed and seed is None:
            seed = self.draw_seed()
        full = self.sampler.batch_size if type(self.sampler) is BatchSampler else None
        order = IndexQueue(iterator, keeper, number, full)
        order.makes_lists, order.draws_at_random = self._reads_singly, self._draws_at_random
        if rest is not None:
            order.shortfall = len(self.sampler) - len(rest)
        return order, seed
