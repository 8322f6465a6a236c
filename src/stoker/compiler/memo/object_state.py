"""Describing all the state of a library's object, and noticing cheaply that it has changed.

Any process. The description is made once. After that, it is enough that each attribute and each
item is still the same object, which a few loops in C can tell.
"""

import collections
import contextlib
import functools
import itertools
import operator
import re
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.memo.arguments import Unkeyable, constant_text
from stoker.compiler.memo.execution import digest_of
from stoker.compiler.memo.settings import key_of
from stoker.introspect.libraries import is_followed, is_library, module_of, package_of

_DICTS = dict, collections.OrderedDict
_BIG = 256
"""A bigger dict of numbers and text, such as a vocabulary, is compared with a copy."""
_MAX_PARTS, _MAX_LAYERS = 100_000, 32
_HELPERS = {"albucore"}
"""The packages whose decorators the libraries use."""
_ACCESSORS = {
    staticmethod: ["__func__"],
    classmethod: ["__func__"],
    property: ["fget", "fset"],
    functools.cached_property: ["func"],
}


class Rules(NamedTuple):
    """What is known of one library's objects."""

    admits: Callable[[Any], bool]
    """Whether a class, or a function that an object holds, is known to be pure."""
    unread: Collection[str] = ()
    """The attributes on which no result depends."""
    probes: Mapping[type, Callable[[Any], Any]] = {}
    """The functions that return a plain value for the hidden state of some classes."""


def _function_text(function: Any) -> str:
    """Name a library's function, or raise `Unkeyable` if any of its layers is the user's."""
    layers = [function]
    while hasattr(layers[-1], "__wrapped__") and len(layers) < _MAX_LAYERS:
        layers.append(layers[-1].__wrapped__)
    is_own = all(is_library(x) or package_of(x) in _HELPERS for x in layers)
    if not is_own or type(layers[-1]) is not types.FunctionType:
        raise Unkeyable
    return f"{module_of(layers[-1])}.{layers[-1].__qualname__}"


def _array_state(array: Any) -> Any:
    strides = array.strides if type(array) is np.ndarray else array.stride()
    return array.dtype, array.shape, strides, digest_of(array)


class ObjectState:
    """The state of objects, of all that they hold, and of their classes. Raises `Unkeyable`."""

    def __init__(self, rules: Rules, *roots: Any) -> None:
        self._rules = rules
        self.objects: list[Any] = []
        """The library's objects, in an order that is the same in any process."""
        self.arrays: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._attributes: dict[int, list[str]] = {}
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._sized: list[Any] = []
        self._views: list[Any] = []
        self._tables: list[Any] = []
        self._members: list[Any] = []
        self._probes: list[Callable[[], Any]] = []
        try:
            self.text = key_of(" ".join(map(self._describe, roots)))
        except RecursionError:
            raise Unkeyable from None
        self._parts, self._sizes = [*self._look()], [*map(len, self._sized)]
        self._copies = [x.copy() for x in self._tables]
        self._first_members = [*map(tuple, self._members)]
        self._probed = [probe() for probe in self._probes]

    def _look(self) -> Any:
        return itertools.chain(
            map(type, self.objects),
            map(vars, self.objects),
            map(dict.get, self._spaces, self._names),
            *self._views,
        )

    def is_current(self) -> bool:
        """Return whether `text` still describes the objects. False may be a false alarm."""
        try:
            return (
                ([*map(len, self._sized)] == self._sizes or self._has_gained_only_unread())
                and all(map(operator.is_, self._look(), self._parts))
                and [*map(tuple, self._members)] == self._first_members
                and self._tables == self._copies
                and [probe() for probe in self._probes] == self._probed
            )
        except Exception:  # from comparing something new, such as an array
            return False

    def _has_gained_only_unread(self) -> bool:
        """Return whether all that is new is attributes that do not matter, and accept those."""
        for at, items in enumerate(self._sized):
            names = self._attributes.get(id(items))
            if len(items) != self._sizes[at] and (names is None or self._read(items) != names):
                return False
        self._sizes = [*map(len, self._sized)]
        return True

    def _read(self, space: dict[str, Any]) -> list[str]:
        return sorted(space.keys() - self._rules.unread)

    def _describe(self, value: Any) -> str:
        kind = type(value)
        with contextlib.suppress(Unkeyable):
            return constant_text(value)
        if kind is tuple:
            return f"({' '.join(map(self._describe, value))})"
        if kind is types.FunctionType and self._rules.admits(value):
            return _function_text(value)
        if kind is types.MethodType and id(value.__self__) in self._numbers:
            return f"{self._describe(value.__self__)}.{_function_text(value.__func__)}"
        if kind is re.Pattern:
            return f"pattern({value.pattern!r} {value.flags})"
        if id(value) in self._numbers:
            return f"#{self._numbers[id(value)]}"
        if len(self._numbers) > _MAX_PARTS:
            raise Unkeyable
        self._numbers[id(value)] = len(self._numbers)
        if issubclass(kind, type):
            return self._class(value)
        if kind in (list, set, frozenset, *_DICTS):
            return self._container(value)
        if kind in (np.ndarray, torch.Tensor) and digest_of(value) is not None:
            self.arrays.append(value)
            return self._probe(_array_state, value)
        if kind in self._rules.probes:
            return self._probe(self._rules.probes[kind], value)
        return self._object(value)

    def _probe(self, probe: Callable[[Any], Any], value: Any) -> str:
        self._probes.append(functools.partial(probe, value))
        return repr(probe(value))

    def _container(self, items: Any) -> str:
        if type(items) in _DICTS:
            if len(items) > _BIG and {int, str}.issuperset(map(type, items.values())):
                if not {int, str, tuple}.issuperset(map(type, items)):
                    raise Unkeyable
                self._tables.append(items)
                return key_of(repr(items))
            self._views += items, items.values()
            texts = [f"{self._describe(x)}:{self._describe(y)}" for x, y in items.items()]
            if {*map(type, items.values())} == {types.MethodType}:
                texts.sort()  # a table of methods may have the order of a set, which varies by run
        else:
            self._views.append(items)
            is_ordered = type(items) is list
            texts = (
                [*map(self._describe, items)] if is_ordered else sorted(map(constant_text, items))
            )
        self._sized.append(items)
        return f"{type(items).__name__}({' '.join(texts)})"

    def _object(self, value: Any) -> str:
        if not (is_library(kind := type(value)) and self._rules.admits(kind)):
            raise Unkeyable
        self.objects.append(value)
        self._sized.append(space := vars(value))
        texts = [self._describe(kind)]
        for name in self._attributes.setdefault(id(space), self._read(space)):
            self._spaces.append(space)
            self._names.append(name)
            texts.append(f"{name}={self._describe(space[name])}")
        return f"object({' '.join(texts)})"

    def _class(self, kind: type) -> str:
        texts = [kind.__module__, kind.__qualname__]
        if is_followed(package_of(kind)):  # which leaves out Python's, NumPy's and torch's
            if not is_library(kind):
                raise Unkeyable
            self._members.append(vars(kind).values())
            texts += map(self._describe, kind.__bases__)
            texts += filter(None, itertools.starmap(self._member, vars(kind).items()))
        return f"class({' '.join(texts)})"

    def _member(self, name: str, member: Any) -> str:
        """Describe a method or a default. Python itself adds some special names to a class."""
        if accessors := _ACCESSORS.get(type(member)):
            functions = filter(None, (getattr(member, x) for x in accessors))
            return f"{name}={[*map(_function_text, functions)]}"
        if callable(member) and not isinstance(member, type):
            return f"{name}={_function_text(member)}"
        if name.startswith(("__", "_abc_")) or name in self._rules.unread:
            return ""
        # A nested class is a schema for the arguments.
        return "" if isinstance(member, type) else f"{name}={self._describe(member)}"
