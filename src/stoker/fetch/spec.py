"""What it takes to load a batch. Made in the trainer, used wherever work runs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Subset

from stoker import torch_internals
from stoker.fetch import seeds
from stoker.fetch.decision import Decision
from stoker.introspect import generators


@dataclass(frozen=True)
class FetchSpec:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    """Whether the sampler gives lists of indices. If not, each index is a batch."""
    stream: bool
    """Whether the dataset is an `IterableDataset`."""
    drop_last: bool
    exclude: tuple[str, ...] = ()
    dynamic: bool = False
    threads: int = 1
    picks_threads: bool = False
    """Whether it is left to stoker how many reads are in flight."""
    skips: bool = False
    compiles: bool = True
    has_integer_indices: bool = False
    """Whether the sampler is of a class that gives only Python's integers."""
    decision: Decision = field(default_factory=Decision)
    """The loader's verdicts on its strategies."""
    cache: Any = None
    """The loader's `FileCache`."""
    salts: Mapping[str, int] = field(default_factory=dict)
    """What the user's seed of each owned generator adds to its keys, by path."""

    def roots(self) -> dict[str, Any]:
        """Return the objects where a walk starts, by the names that messages use."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def owned(self) -> dict[str, Any]:
        """Return the generators that loading may draw from, by path. An epoch searches once."""
        roots, walked = self.roots(), self.decision.walked
        if walked is None or any(walked[0][name] is not roots[name] for name in roots):
            walked = self.decision.walked = roots, generators.find_used(roots)
        return walked[1]

    def salted(self) -> "FetchSpec":
        """Return the spec with its generators' present seeds, before any `worker_init_fn`."""
        owned = self.owned() if self.dynamic else {}
        return replace(self, salts={path: seeds.salt(one) for path, one in owned.items()})

    @functools.cached_property
    def leaders(self) -> dict[str, str]:
        """Which generators are alike when loading begins. They get one key, and so stay alike."""
        return seeds.leaders(self.owned())

    @functools.cached_property
    def reads_whole(self) -> bool:
        """Whether the dataset takes a batch's indices in one call."""
        return self.batched and not self.stream and has_getitems(self.dataset)

    @functools.cached_property
    def is_async(self) -> bool:
        return not self.stream and _is_async(self.dataset)

    @functools.cached_property
    def reads_in_turn(self) -> bool:
        """Whether a batch's samples are read one after another, so that reading can pause."""
        concurrent = not self.stream and (self.threads > 1 or self.is_async)
        return self.batched and not self.reads_whole and not concurrent

    @functools.cached_property
    def splits(self) -> bool:
        """Whether a batch is cut into pieces, each with seeds of its own."""
        return self.dynamic and self.reads_in_turn


def look_through(dataset: Any) -> tuple[Any, list[Any]]:
    """Return the dataset inside any exact `Subset`s, and those subsets, outermost first."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets


def has_getitems(dataset: Any) -> bool:
    """Whether the dataset has `__getitems__`. Every `Subset` does, so only its inside counts."""
    return bool(getattr(look_through(dataset)[0], "__getitems__", None))


def _is_async(dataset: Any) -> bool:
    dataset = look_through(dataset)[0]
    if type(dataset) is ConcatDataset:
        return any(map(_is_async, dataset.datasets))
    return inspect.iscoroutinefunction(getattr(type(dataset), "__getitem__", None))


class WorkerPayload(NamedTuple):
    """A spec, with the settings of torch that a forked worker would have inherited."""

    spec: FetchSpec
    default_dtype: torch.dtype
    collate_registry: dict[Any, Any]

    @classmethod
    def of(cls, spec: FetchSpec) -> "WorkerPayload":
        return cls(spec, torch.get_default_dtype(), dict(torch_internals.collate_registry))

    def adopt(self) -> FetchSpec:
        torch.set_default_dtype(self.default_dtype)
        torch_internals.collate_registry.clear()
        torch_internals.collate_registry.update(self.collate_registry)
        return self.spec
