"""What a value in a dataset's code may be, for `analysis.py`. Any process.

State is whatever outlives a call of `__getitem__`: the dataset, globals and captured variables.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.introspect import walk
from stoker.introspect.libraries import is_library as is_library


class _Unknown:
    """Some part of the state."""


UNKNOWN = _Unknown()


class Instance(NamedTuple):
    """An object of one of the user's classes that the code has just made."""

    kind: type


class Value(NamedTuple):
    """Empty for something that the code has made itself, from nothing that lasts."""

    may_be: tuple[Any, ...] = ()
    may_hold: tuple[Any, ...] = ()
    """What is inside it at any depth, where the value itself is new."""

    @property
    def is_state(self) -> bool:
        return any(type(x) is not Instance and not _is_constant(x) for x in self.may_be)


NEW, ANY_STATE = Value(), Value((UNKNOWN,))


def _is_constant(value: Any) -> bool:
    return issubclass(type(value), walk.VALUES)


def _distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple({id(value): value for value in values if not _is_constant(value)}.values())


def of(*values: Any) -> Value:
    return Value(_distinct(values))


def either(*values: Value) -> Value:
    parts = zip(*values, NEW, strict=True)
    return Value(*(_distinct(itertools.chain.from_iterable(part)) for part in parts))


def holding(*values: Value) -> Value:
    """A new container of these."""
    return Value((), _distinct(x for value in values for part in value for x in part))


def view_of(*values: Value) -> Value:
    """The result of code that is not read, which may share memory with these."""
    shares = any(value.is_state or value.may_hold for value in values)
    return Value((UNKNOWN,) * shares, either(*values).may_hold)


def _items(container: Any) -> list[Any]:
    if (base := walk.container_type(container)) is None:
        return [] if type(container) is Instance else [UNKNOWN]
    items = dict.values(container) if base is dict else base.__iter__(container)
    rest = iter(items)
    first = list(itertools.islice(rest, walk.SHORT))
    if base.__len__(container) <= walk.SHORT or _has_behaviour(first[0]):
        return [*first, *rest]
    return [*{type(item): item for item in first}.values(), UNKNOWN]


def item_of(value: Value) -> Value:
    items = (item for container in value.may_be for item in _items(container))
    return Value(_distinct([*items, *value.may_hold]), value.may_hold)


def _has_behaviour(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (type, np.ndarray, torch.Tensor)) or walk.container_type(value):
        return False
    is_dataset = hasattr(kind, "__getitem__") and not is_library(kind)
    return callable(value) or is_dataset or issubclass(kind, torch.utils.data.Dataset)


def callbacks(owner: Any, depth: int = 3) -> Iterator[Any]:
    """The functions and datasets that a library's object holds, and so may run."""
    if walk.container_type(owner):
        parts = _items(owner)
    elif walk.is_open(type(owner)):
        parts = [*walk.own_attributes(owner).values(), *walk.attributes(owner).values()]
    else:
        return
    for part in parts:
        if _has_behaviour(part):
            yield part
        elif depth and walk.container_type(part):
            yield from callbacks(part, depth - 1)
