"""Attributes, as Python's data model gives them, with the user's methods followed. Any process."""

import collections
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stoker.compiler.batch.arguments import ATOMS, name_of
from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.lookup import MISSING
from stoker.compiler.batch.specs import ARRAY_TYPES
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import OPS
from stoker.introspect.libraries import is_unpatched

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


class BatchProxy:
    """A stand-in for one of Python's objects. It never reaches code that has no rule."""

    __slots__ = ()


class BoundMethod(BatchProxy):
    """A method of data or of a column."""

    __slots__ = ("function", "owner")

    def __init__(self, function: Any, owner: Any) -> None:
        self.function, self.owner = function, owner


class LocalFunction(BatchProxy):
    """A function that the rewritten code has defined, and that is rewritten already."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class LocalIterator(BatchProxy):
    """An iterator that this run has made."""

    __slots__ = ("items",)

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items


class Super(BatchProxy):
    __slots__ = ("after", "owner")

    def __init__(self, after: type, owner: Any) -> None:
        self.after, self.owner = after, owner


class TypeHandlers(NamedTuple):
    """How a library's type, or a stand-in for one, answers."""

    attribute: Callable[..., Any]
    getitem: Callable[..., Any]


TYPE_HANDLERS: dict[type, TypeHandlers] = {}
CONTAINERS = {list, tuple, dict, set, frozenset, collections.OrderedDict}
_METHODS = {types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType}
_SLOTS = {types.MemberDescriptorType, type(collections.namedtuple("Pair", "a b").a)}  # type: ignore[attr-defined]
_GETTERS: set[Any] = {
    kind.__getattribute__ for kind in (object, tuple, list, dict, types.SimpleNamespace)
}
_MODULE_STORES = "_parameters", "_buffers", "_modules"


def is_data(kind: type) -> bool:
    return kind in ATOMS or kind in ARRAY_TYPES or kind in CONTAINERS


def attribute(run: "Run", owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Column:
        return _of_column(run, owner, name)
    if kind is types.ModuleType:
        if (value := run.lookup.field(owner, name)) is MISSING:
            raise Unsupported(f"{owner.__name__}.{name} is not loaded yet, or does not exist")
        return value
    if is_data(kind):
        return _of_data(run, owner, kind, name)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].attribute(run, owner, name)
    if kind is Super:
        bases = type(owner.owner).__mro__
        later = bases[bases.index(owner.after) + 1 :] if owner.after in bases else ()
        if (base := next((one for one in later if name in vars(one)), None)) is None:
            raise Unsupported(f"super() has no {name} here")
        return _bound(run, run.lookup.member(base, name), owner.owner, name)
    if issubclass(kind, type):
        return _of_class(run, owner, name)
    if issubclass(kind, BatchProxy):
        raise Unsupported(f"there is no rule for .{name} of a function or an iterator")
    return _of_instance(run, owner, kind, name)


def _of_instance(run: "Run", owner: Any, kind: type, name: str) -> Any:
    lookup = run.lookup
    if kind.__getattribute__ not in _GETTERS:
        raise Unsupported(f"{name_of(kind)} has a __getattribute__ of its own")
    member = lookup.member(kind, name)
    if member is not MISSING and hasattr(type(member), "__set__"):
        try:
            return _bound(run, member, owner, name)
        except AttributeError:
            if lookup.member(kind, "__getattr__") is MISSING:
                raise
            raise Unsupported(f"the property {name} falls back on __getattr__") from None
    if (value := lookup.field(owner, name)) is not MISSING:
        return value
    if member is not MISSING:
        return _bound(run, member, owner, name)
    if (fallback := lookup.member(kind, "__getattr__")) is MISSING:
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    if fallback is not vars(torch.nn.Module)["__getattr__"] or not is_unpatched(fallback):
        return run.call(fallback, owner, name)
    for store in _MODULE_STORES:
        if name in (stored := lookup.field(owner, store)):
            return stored[name]
    raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")


def _bound(run: "Run", member: Any, owner: Any, name: str) -> Any:
    kind = type(member)
    if kind is types.FunctionType:
        return types.MethodType(member, owner)
    if not hasattr(kind, "__get__"):
        return member
    if kind is staticmethod:
        return member.__func__
    if kind is classmethod:
        return types.MethodType(member.__func__, type(owner))
    if kind is property:
        return run.call(member.fget, owner)
    if kind in _SLOTS or name == "__class__":
        return run.lookup.builtin(owner, name)
    if isinstance(owner, enum.Enum) and name in ("name", "value"):
        return getattr(owner, name)
    if kind is functools.cached_property:
        raise Unsupported(f"{name} is cached at its first use", "compute it in __init__")
    if is_unpatched(member) and callable(member):
        return BoundMethod(member, owner)
    raise Unsupported(f"there is no rule for {name_of(type(owner))}.{name}")


def _of_class(run: "Run", kind: type, name: str) -> Any:
    if name == "__name__" or issubclass(kind, enum.Enum):
        return getattr(kind, name)
    member = run.lookup.member(kind, name)
    if type(member) is staticmethod:
        return member.__func__
    if type(member) is classmethod:
        return types.MethodType(member.__func__, kind)
    if member is MISSING or (hasattr(type(member), "__get__") and type(member) not in _METHODS):
        raise Unsupported(f"there is no rule for {name_of(kind)}.{name}")
    return member


PROPERTIES: dict[str, Callable[["Run", Any], Any]] = {}
"""For those of arrays and images, by name."""


def _of_data(run: "Run", owner: Any, kind: type, name: str) -> Any:
    member = run.lookup.member(kind, name)
    if id(member) in OPS or type(member) in _METHODS:
        return BoundMethod(member, owner)
    is_field = member is MISSING and kind in ARRAY_TYPES
    if name in PROPERTIES and (
        is_field or (member is not MISSING and is_unpatched(getattr(member, "fget", member)))
    ):
        return PROPERTIES[name](run, owner)
    if run.is_scalar:
        return getattr(owner, name)
    if member is MISSING and kind not in ARRAY_TYPES:
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    raise Unsupported(f"there is no rule for {name_of(kind)}.{name}")


def _of_column(run: "Run", column: Column, name: str) -> Any:
    kinds = column.kinds()
    if len(kinds) > 1:
        run.agreed(Column.of(list(map(id, map(type, column.samples())))))
    if is_data(kind := kinds.pop()):
        return _of_data(run, column, kind, name)
    # Records, such as dataclasses and named tuples. A method is followed with the column as `self`.
    run.doubt()
    member = run.lookup.member(kind, name)
    if type(member) is property:
        return run.call(member.fget, column)
    if type(member) is types.FunctionType and not any(
        run.lookup.field(one, name) is not MISSING for one in column.samples()
    ):
        return BoundMethod(member, column)
    if hasattr(type(member), "__get__") and type(member) not in _SLOTS:
        return attribute(run, run.agreed(column), name)
    if kind in TYPE_HANDLERS or run.lookup.member(kind, "__getattr__") is not MISSING:
        return attribute(run, run.agreed(column), name)
    if kind.__getattribute__ not in _GETTERS:
        raise Unsupported(f"{name_of(kind)} has a __getattribute__ of its own")
    return run.picked([getattr(one, name) for one in column.samples()], column)
