"""The abstract values of the analysis. Any process.

A value is a tuple of everything that an expression may evaluate to. Each option is a real object
or one of the placeholders here. State is whatever outlives a sample: the dataset, globals, defaults
and captured variables.
"""

import collections
import dataclasses
import enum
import itertools
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.introspect import generators, walk
from stoker.introspect.libraries import is_library, package_of

Value = tuple[Any, ...]


class Some(enum.Enum):
    """An object of which only the kind is known."""

    SCALAR = "a number, a string, bytes or None"
    ARRAY = "a numeric array or tensor that shares memory with the state"
    STATE = "any part of the state"


SCALAR, ARRAY, STATE = ((x,) for x in Some)
SCALARS = {type(None), bool, int, float, str, bytes}
PATHS = {str, pathlib.PosixPath, pathlib.WindowsPath}
CONTAINERS = {*walk.CONTAINERS, collections.OrderedDict}
_MAX_DEPTH = 8


@dataclasses.dataclass(eq=False, slots=True)
class Local:
    """The objects that one expression creates while a sample is read."""

    kind: type | None = None
    """The user's class, or None for a library's."""
    parts: dict[str, Value] = dataclasses.field(default_factory=dict)
    """Everything that was ever stored in each attribute. The items are under the empty name."""
    is_display: bool = False
    """Whether it is a list, tuple, set or dict that the code spells out, so all items are known."""
    elements: tuple[Value, ...] | None = None
    """The items in order, for a tuple."""


@dataclasses.dataclass(eq=False, slots=True)
class Member:
    """A bound method, or an attribute that may be one, where the owner's class is not known."""

    owner: Any
    name: str
    function: Any = None


class CallArguments(NamedTuple):
    """The arguments of a call. Those passed by `**` have that name."""

    given: tuple[Value, ...] = ()
    named: Mapping[str, Value] = {}
    starred: Value = ()
    """The arguments whose position is not known."""

    def after(self, *first: Value) -> "CallArguments":
        return CallArguments((*first, *self.given), self.named, self.starred)

    def values(self) -> list[Value]:
        return [*self.given, *self.named.values(), self.starred]


def union(*values: Iterable[Any]) -> Value:
    if len(options := (*itertools.chain(*values),)) < 2:
        return options
    return tuple({id(x): x for x in options}.values())


def has(value: Value, option: Any) -> bool:
    return any(x is option for x in value)


def is_state(option: Any) -> bool:
    """Return whether a change to the object would outlive the sample."""
    if (kind := type(option)) is Member:
        return option.function is not None or is_state(option.owner)
    return not (kind is Local or option is Some.SCALAR or is_immutable(kind))


@walk.remembered
def is_immutable(kind: type) -> bool:
    is_value = issubclass(kind, (*walk.VALUES, slice, type(...))) and is_library(kind)
    return is_value and kind is not Some


def is_path(value: Any) -> bool:
    return type(value) in PATHS


def is_generator(value: Any) -> bool:
    """Return whether an object is a random generator that can be seeded."""
    return generators.is_owned(value) or has((*generators.GLOBALS.values(),), value)


def holds_objects(value: Any) -> bool:
    """Return whether an object is an array whose first items are mutable objects."""
    is_of_objects = type(value) is np.ndarray and value.dtype.hasobject
    return is_of_objects and not SCALARS.issuperset(map(type, value.flat[: walk.SHORT]))


def is_array(value: Any) -> bool:
    """Return whether an object is a library's array or tensor of numbers or text."""
    if not issubclass(kind := type(value), (np.ndarray, torch.Tensor)) or not is_library(kind):
        return False
    return issubclass(kind, torch.Tensor) or not value.dtype.hasobject


def contents(container: Any, limit: int | None) -> Iterator[Any]:
    """Yield a built-in container's first items, with a dict's keys, and run none of its methods."""
    base = walk.container_type(container)
    parts = [base.__iter__(container), *([dict.values(container)] if base is dict else [])]
    return itertools.chain.from_iterable(itertools.islice(x, limit) for x in reversed(parts))


def is_plain(value: Any, limit: int | None, depth: int = _MAX_DEPTH) -> bool:
    """Return whether an object is only data, judged by the first items of each container."""
    kind = type(value)
    if kind in CONTAINERS:
        return SCALARS.issuperset(map(type, contents(value, limit))) or (
            depth > 0 and all(is_plain(x, limit, depth - 1) for x in contents(value, limit))
        )
    if kind is torch.Tensor:
        return torch_internals.is_plain(value) and not value.requires_grad and not vars(value)
    return is_immutable(kind) or (package_of(kind) == "numpy" and is_array(value))


def has_behaviour(value: Any) -> bool:
    """Return whether an object is a function or a dataset, as opposed to data."""
    kind = type(value)
    if issubclass(kind, type) or walk.is_data(kind) or walk.container_type(value):
        return False
    is_dataset = hasattr(kind, "__getitem__") and not is_library(kind)
    return callable(value) or is_dataset or issubclass(kind, torch.utils.data.Dataset)


def behaviours_in(owner: Any, depth: int = 3) -> Iterator[Any]:
    """Yield the functions and datasets that a library's object holds, and so may run."""
    if walk.container_type(owner):
        parts = list(contents(owner, walk.SHORT))
        parts = list(contents(owner, None)) if any(map(has_behaviour, parts)) else parts
    else:
        parts = list(walk.attributes(owner).values())
    for part in parts:
        if type(part) in SCALARS or (type(part) in CONTAINERS and not part):
            continue
        if has_behaviour(part):
            yield part
        elif depth and walk.container_type(part):
            yield from behaviours_in(part, depth - 1)
