"""The strategy that stands in for a library's collate function, on any samples. Any process."""

from types import ModuleType
from typing import Any

import numpy as np
from torch.utils.data import Subset

from stoker.compiler.collate import geometric, transformers
from stoker.fetch.interface import Samples, Task
from stoker.fetch.map_style import Filled
from stoker.fetch.runner import BatchStrategy, Declined
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import Allocator
from stoker.torch_internals import is_unpatched

_COMPARED_SAMPLES = 4
_MAX_VARIANTS = 16
_INTEGERS = {int, np.int32, np.int64}
_DESCRIPTIONS = {
    transformers: "each of Transformers' tensors is filled in one step",
    geometric: "each field of the graphs is joined in one step",
}


def _library_of(spec: FetchSpec) -> ModuleType | None:
    return next((x for x in _DESCRIPTIONS if x.knows(spec.collate_fn)), None)


def applies(spec: FetchSpec) -> bool:
    return spec.compiles and spec.batched and _library_of(spec) is not None


def describe(spec: FetchSpec) -> str:
    return _DESCRIPTIONS[_library_of(spec)]  # type: ignore[index]


def through_subsets(dataset: Any, indices: list[Any]) -> tuple[Any, list[int]]:
    """Return the dataset inside any `Subset`s and its indices, or decline if those are unusual."""
    dataset, subsets = look_through(dataset)
    if subsets and not is_unpatched(Subset):
        raise Declined
    for subset in subsets:
        inner = subset.indices
        if type(inner) not in (list, tuple, range, np.ndarray) or "__getitems__" in vars(subset):
            raise Declined
        try:
            indices = [inner[index] for index in indices]
        except (IndexError, TypeError):
            raise Declined from None
    if not _INTEGERS.issuperset(map(type, indices)):
        raise Declined
    return dataset, list(map(int, indices))


class SubstituteStrategy(BatchStrategy):
    """A strategy that stands in for library code, and is verified once for each of its variants."""

    def __init__(self, spec: FetchSpec) -> None:
        self._spec, trial = spec, spec.decision.trials[self.name]
        self._verified: list[Any] = trial.reusable or []
        trial.reusable = self._verified
        self._variant: Any = None

    def _takes(self, variant: Any) -> None:
        """Note the settings and columns that decide the steps for the batch in hand."""
        self._variant, self.has_learnt = variant, variant not in self._verified

    def _compare(self, head: Any) -> None:
        """Load the first few indices both ways, and raise `Differs` if the batches differ."""
        raise NotImplementedError

    def verify(self, task: Task) -> float:
        self.load(task, None)
        variant = self._variant
        self._compare(task.indices[:_COMPARED_SAMPLES])
        self._verified[:] = variant, *self._verified[:_MAX_VARIANTS]
        return 0.0


class CollateStrategy(SubstituteStrategy):
    """The strategy of a `CollateRunner`, whose tasks hold samples."""

    name = "collate"
    is_timed = True

    def __init__(self, spec: FetchSpec) -> None:
        super().__init__(spec)
        self._library: Any = _library_of(spec)

    def accepts(self, indices: Any) -> bool:
        return type(indices) is list and bool(indices)

    def load(self, task: Task, allocator: Allocator | None) -> Samples:
        library, collate_fn = self._library, self._spec.collate_fn
        view = library.view_of(task.indices)
        finish = library.prepare(collate_fn, view)
        self._takes(library.variant(collate_fn, view))
        return Samples(Filled(finish), ())

    def _compare(self, head: Any) -> None:
        self._library.compare(self._spec.collate_fn, self._library.view_of(head), head)
