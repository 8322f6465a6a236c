"""What resuming has to know about Hugging Face's streaming datasets. Any process."""

import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

from stoker.introspect import walk

_MODULE = "datasets.iterable_dataset"
_START = "_starting_state_dict"  # where a stream keeps a loaded state
_MAX_OBJECTS = 100_000

_EXACT_STEPS = {
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
}
"""The steps that read files in a fixed order, and whose state counts every sample that they hold.

A shuffle's state leaves its buffer out, and a generator's is a count that any order would satisfy.
"""
_MAPPING_STEPS = {"MappedExamplesIterable", "FilteredExamplesIterable"}


def _streams_in(dataset: Any) -> list[Any]:
    if (kind := getattr(sys.modules.get(_MODULE), "IterableDataset", None)) is None:
        return []
    reached = itertools.islice(walk.walk({"dataset": dataset}), _MAX_OBJECTS)
    return [value for _, value in reached if issubclass(type(value), kind)]


def may_lose_samples(dataset: Any) -> bool:
    """Return whether the dataset holds a stream whose own state is not known to be exact."""
    return not all(_is_exact(getattr(x, "_ex_iterable", None)) for x in _streams_in(dataset))


def _is_exact(step: Any) -> bool:
    name = type(step).__name__
    if name in _MAPPING_STEPS:
        is_async = inspect.iscoroutinefunction(getattr(step, "function", None))
        if is_async or getattr(step, "batched", True):
            return False
    elif name not in _EXACT_STEPS:
        return False
    return name == "ArrowExamplesIterable" or _is_exact(getattr(step, "ex_iterable", None))


def state_remover(dataset: Any) -> Callable[[], None]:
    """Return a function that removes the states just loaded, from which every pass would start."""
    starts = [(vars(stream), vars(stream).get(_START)) for stream in _streams_in(dataset)]

    def remove() -> None:
        while starts:
            attributes, start = starts.pop()
            if attributes.get(_START) is start:
                attributes[_START] = None

    return remove
