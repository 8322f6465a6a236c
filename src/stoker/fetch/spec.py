"""What it takes to load a batch. Made in the trainer, used wherever work runs."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from stoker.fetch import seeds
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
    skips: bool = False
    salts: Mapping[str, int] = field(default_factory=dict)
    """By path, what the user's seed of each owned generator adds to its keys."""

    def roots(self) -> dict[str, Any]:
        """Where a walk starts, by the names that messages use."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def salted(self) -> "FetchSpec":
        """With the seeds that its generators have now, before any `worker_init_fn`."""
        owned = generators.find(self.roots()) if self.dynamic else {}
        return replace(self, salts={path: seeds.salt(one) for path, one in owned.items()})

    @functools.cached_property
    def leaders(self) -> dict[str, str]:
        """Which generators are alike when loading begins. They get one key, and so stay alike."""
        return seeds.leaders(generators.find(self.roots()))

    def listed(self, indices: Any) -> Any:
        """The indices of one batch, from what the sampler gave for it."""
        return indices if self.batched else [indices]

    @functools.cached_property
    def reads_whole(self) -> bool:
        """Whether the dataset takes a batch's indices in one call."""
        return self.batched and has_getitems(self.dataset)

    @functools.cached_property
    def is_async(self) -> bool:
        return not self.stream and _is_async(self.dataset)

    @functools.cached_property
    def splits(self) -> bool:
        """Whether a batch is cut into pieces, each with seeds of its own."""
        concurrent = self.threads > 1 or self.is_async
        return self.dynamic and self.batched and not self.reads_whole and not concurrent


def look_through(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset inside any exact `Subset`s, and those subsets from the outside in."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets


def has_getitems(dataset: Any) -> bool:
    """Every `Subset` has the method, so only what is inside counts."""
    return bool(getattr(look_through(dataset)[0], "__getitems__", None))


def _is_async(dataset: Any) -> bool:
    dataset = look_through(dataset)[0]
    if type(dataset) is ConcatDataset:
        return any(map(_is_async, dataset.datasets))
    return inspect.iscoroutinefunction(getattr(type(dataset), "__getitem__", None))


class Request(NamedTuple):
    """One batch to load."""

    number: int
    indices: Any
    avoid: tuple[int, ...] = ()
    """Positions whose samples kill their worker, and are skipped unread."""
    singly: bool = False
    """Read one index at a time, so that a crash shows which one caused it."""


def plain_index(index: Any) -> Any:
    """An index as it appears in reports: itself if it is a number or text."""
    try:
        return index if isinstance(index, str) else operator.index(index)
    except TypeError:
        return repr(index)[:200]


def name_samples(indices: Any, batched: bool, position: int) -> str:
    """The sample at `position`, or all of the batch where that is not one."""
    listed = list(indices) if batched else [indices]
    if 0 <= position < len(listed) or len(listed) == 1:
        return f"the sample at index {plain_index(listed[max(0, position)])!r}"
    shown = ", ".join(repr(plain_index(index)) for index in listed[:32])
    return f"the samples at indices [{shown}{', ...' if len(listed) > 32 else ''}]"
