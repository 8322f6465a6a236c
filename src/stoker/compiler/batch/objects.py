"""Python's data model in a vectorised run: attributes, items, iteration and truth. Any process."""

import collections
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.batch import columns as col
from stoker.compiler.batch import kernels, ragged
from stoker.compiler.batch.columns import ARRAY_TYPES, ATOMS, Column, kinds_of, name_of, unsupported
from stoker.compiler.batch.kernels import INDEXED, integers
from stoker.compiler.batch.steps import OPERATORS, describe, require_unpatched, step, write_to
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.calls import MISSING
from stoker.compiler.registry import OPS, Guard, Op, writes_to
from stoker.introspect.libraries import is_unpatched

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


class BatchProxy:
    """A proxy for one of Python's objects. It never reaches code that has no entry."""


@dataclass(eq=False)
class LocalFunction(BatchProxy):
    """A function that takes columns: one that the rewritten code has defined, or a method."""

    function: Callable[..., Any]


@dataclass(eq=False)
class LocalIterator(BatchProxy):
    """An iterator that this run has made."""

    items: Iterator[Any]


@dataclass(eq=False)
class MappingProxy(BatchProxy):
    """A library's mapping that this run has made, as a dict of columns."""

    data: dict[str, Column]


@dataclass(eq=False)
class Super(BatchProxy):
    after: type
    owner: Any


@dataclass(eq=False)
class ItemTarget(BatchProxy):
    """The proxy that an assignment to an item writes to."""

    run: "Run"
    owner: Any

    def __setitem__(self, key: Any, value: Any) -> None:
        if kinds_of(self.owner) <= INDEXED:
            write_to(self.run, _ASSIGN, self.owner, key, value)
        else:
            is_item = type(self.owner) in (list, dict) and type(key) is not slice
            owned(self.run, self.owner if is_item else None)[self.run.key(key)] = value


class TypeHandlers(NamedTuple):
    """The functions that read attributes and items of a library's type, or of a proxy for one."""

    attribute: Callable[..., Any]
    getitem: Callable[..., Any]


TYPE_HANDLERS: dict[type, TypeHandlers] = {}
PROPERTIES: dict[str, Callable[["Run", Any], Any]] = {}
"""The getters for properties of arrays and images, by name."""
CONTAINERS = {list, tuple, dict, set, frozenset, collections.OrderedDict}
VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
DICTS = dict, collections.OrderedDict
_METHODS = {types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType}
_SLOTS = {types.MemberDescriptorType, type(collections.namedtuple("Pair", "a b").a)}  # type: ignore[attr-defined]
_GETTERS = set[Any](x.__getattribute__ for x in (object, tuple, list, dict, types.SimpleNamespace))
_MAX_ITEMS = 256  # a sample's own sequence is taken apart into a column for each item


def _property(name: str, handler: Callable[..., Any], **details: Any) -> None:
    op = Op(f".{name}", operator.attrgetter(name), **details)
    PROPERTIES[name] = lambda run, owner: handler(run, op, owner)


for _name in "shape", "ndim", "dtype", "size", "device":
    _property(_name, describe)
_property("T", step, kernel=kernels.strided)


def is_named_tuple(kind: type) -> bool:
    slots = ("__iter__", "__getitem__", "__len__")
    return issubclass(kind, tuple) and all(getattr(kind, x) is getattr(tuple, x) for x in slots)


def is_data(kind: type) -> bool:
    return kind in ATOMS or kind in ARRAY_TYPES or kind in CONTAINERS


def _is_builtin(kind: type) -> bool:
    """Return whether measuring or iterating over such a value runs none of the user's code."""
    return is_data(kind) or kind in VIEWS or is_named_tuple(kind)


def convert(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    if arguments and (custom := TYPE_HANDLERS.get(type(arguments[0]))) is not None:
        return custom.attribute(run, arguments[0], "__array__")(op, *arguments[1:], **keywords)
    return step(run, op, *arguments, **keywords)


def call_module(run: "Run", _op: Op, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    look, torchs = run.lookup, torch_internals
    if (
        look.has_any(module, torchs.OWN_HOOKS)
        or look.has_any(torch.nn.modules.module, torchs.GLOBAL_HOOKS)
        or look.member(type(module), "_call_impl") is not torchs.module_call
    ):
        raise Unsupported(f"{type(module).__name__} has hooks, or is compiled by torch")
    return run.call(run.attribute(module, "forward"), *arguments, **keywords)


def attribute(run: "Run", owner: Any, name: str) -> Any:
    kind, lookup = type(owner), run.lookup
    if kind is Column:
        return _of_column(run, owner, name)
    if kind is types.ModuleType:
        if (value := lookup.field(owner, name)) is MISSING:
            raise Unsupported(f"{owner.__name__}.{name} is not loaded yet, or does not exist")
        return value
    if kind in ATOMS or kind in ARRAY_TYPES or kind in CONTAINERS:
        return _of_data(run, owner, kind, name)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].attribute(run, owner, name)
    if issubclass(kind, (type, BatchProxy)):
        return _of_super(run, owner, name) if kind is Super else _of_class(run, owner, name)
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
    if (fallback := lookup.member(kind, "__getattr__")) is not MISSING:
        if fallback is not vars(torch.nn.Module)["__getattr__"] or not is_unpatched(fallback):
            return run.call(fallback, owner, name)
        for store in "_parameters", "_buffers", "_modules":
            if name in (stored := lookup.field(owner, store)):
                return stored[name]
    raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")


def _method(run: "Run", function: Any, owner: Any) -> LocalFunction:
    return LocalFunction(functools.partial(run.call, function, owner))


def _bound(run: "Run", member: Any, owner: Any, name: str) -> Any:
    kind = type(member)
    if kind is types.FunctionType:
        return types.MethodType(member, owner)
    if kind in (staticmethod, classmethod) or not hasattr(kind, "__get__"):
        return _unbound(member, type(owner))
    if kind is property:
        return run.call(member.fget, owner)
    if kind in _SLOTS or name == "__class__":
        return run.lookup.builtin(owner, name)
    if isinstance(owner, enum.Enum) and name in ("name", "value"):
        return getattr(owner, name)
    if is_unpatched(member) and callable(member):
        return _method(run, member, owner)
    cure = "compute it in __init__" if kind is functools.cached_property else ""
    raise unsupported(f"{name_of(type(owner))}.{name}", cure)


def _unbound(member: Any, kind: type) -> Any:
    return member.__get__(None, kind) if type(member) in (staticmethod, classmethod) else member


def _of_super(run: "Run", proxy: Super, name: str) -> Any:
    bases = type(proxy.owner).__mro__
    for base in bases[bases.index(proxy.after) + 1 :] if proxy.after in bases else ():
        if name in vars(base):
            return _bound(run, run.lookup.member(base, name), proxy.owner, name)
    raise Unsupported(f"super() has no {name} here")


def _of_class(run: "Run", kind: Any, name: str) -> Any:
    if isinstance(kind, BatchProxy):
        raise unsupported(f".{name} of a function or an iterator")
    if name == "__name__" or issubclass(kind, enum.Enum):
        return getattr(kind, name)
    member = run.lookup.member(kind, name)
    is_known = type(member) in (*_METHODS, staticmethod, classmethod)
    if member is MISSING or (hasattr(type(member), "__get__") and not is_known):
        raise unsupported(f"{name_of(kind)}.{name}")
    return _unbound(member, kind)


def _of_data(run: "Run", owner: Any, kind: type, name: str) -> Any:
    member = run.lookup.member(kind, name)
    if type(member) in _METHODS or id(member) in OPS:
        return _method(run, member, owner)
    if member is MISSING and kind not in ARRAY_TYPES:
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    if name in PROPERTIES and (member is MISSING or is_unpatched(getattr(member, "fget", member))):
        return PROPERTIES[name](run, owner)
    if run.is_scalar:
        return getattr(owner, name)
    raise unsupported(f"{name_of(kind)}.{name}")


def _of_column(run: "Run", column: Column, name: str) -> Any:
    if len(kinds := column.kinds()) > 1:
        run.agreed(Column.of(list(map(id, map(type, column.samples())))))
    if is_data(kind := kinds.pop()):
        return _of_data(run, column, kind, name)
    # Records, such as dataclasses and named tuples. A method is followed with the column as `self`.
    run.doubt()
    lookup, member = run.lookup, run.lookup.member(kind, name)
    if kind.__getattribute__ in _GETTERS and lookup.member(kind, "__getattr__") is MISSING:
        if type(member) is property:
            return run.call(member.fget, column)
        if type(member) in _SLOTS or not hasattr(type(member), "__get__"):
            return run.picked([getattr(one, name) for one in column.samples()], column)
        fields = (lookup.field(one, name) for one in column.samples())
        if type(member) is types.FunctionType and all(x is MISSING for x in fields):
            return _method(run, member, column)
    return attribute(run, run.agreed(column), name)


def _window(base: Any, start: int, length: int, before: Any, after: Any) -> Any:
    return base[(*before, slice(start, start + length), *after)]


_GUARD = Guard([(torch.Tensor, "__getitem__"), (torch.Tensor, "__setitem__")])
_GATHER = Op("indexing an array", operator.getitem, kernel=kernels.gather, guard=_GUARD)
_WINDOW = Op("a window of an array", _window, kernel=kernels.windows, guard=_GUARD)
_SLICES = Op("slices of an array", operator.getitem, guard=_GUARD)
_ASSIGN = Op("assigning into an array", operator.setitem, writes_to(0), guard=_GUARD)
_ASSIGN.kernel = kernels.assign
_PICK = Op("indexing a list or a dict", None)
_ITEM = Op("indexing", operator.getitem)
_IN = Op("in", operator.contains)


def getitem(run: "Run", owner: Any, key: Any) -> Any:
    kind = type(owner)
    if (kind is dict and type(key) is str) or (kind is tuple and type(key) is int):
        return owner[key]
    is_list = kind is np.ndarray and owner.dtype == object and owner.ndim == 1
    if is_list and type(key) is Column and key.pack() is col.INTEGER:  # such as a frame's texts
        run.doubt()  # a snapshot has no copy of its items
        return pick(run, operator.getitem, owner, key)
    if kind in INDEXED:
        run.has_memory_map |= kind is np.memmap
        parts = () if type(key) is Column else key if type(key) is tuple else (key,)
        for at, part in enumerate(parts):
            if (window := as_window(part)) and all(map(kernels.is_basic, parts[at + 1 :])):
                return step(run, _WINDOW, owner, *window, parts[:at], parts[at + 1 :])
            if part is ... or not kernels.is_basic(part):
                break
        return _indexed(run, owner, key)
    if kind is Column:
        if (kinds := owner.kinds()) <= INDEXED:
            return _indexed(run, owner, key)
        if all(kind in (list, tuple, dict) or is_named_tuple(kind) for kind in kinds):
            return pick(run, operator.getitem, owner, key)
        if all(map(is_data, kinds)):
            return step(run, _ITEM, owner, key)
        return getitem(run, run.agreed(owner), key)
    if kind in CONTAINERS or kind is range or (issubclass(kind, tuple) and is_named_tuple(kind)):
        return _from_container(run, owner, key)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].getitem(run, owner, key)
    if kind in ATOMS or kind in ARRAY_TYPES:
        return step(run, _ITEM, owner, key)
    if isinstance(owner, (type, BatchProxy)):
        raise Unsupported("a class or an iterator is indexed")
    return run.special(owner, "__getitem__", key)


def _indexed(run: "Run", owner: Any, key: Any) -> Any:
    if type(key) is not slice or (slices := ragged.sliced(run, owner, key)) is None:
        return step(run, _GATHER, owner, key)
    require_unpatched(run, _SLICES)
    run.note(_SLICES)
    return slices


def as_window(cut: Any) -> tuple[Column, int] | None:
    """Return the start and the length of a slice that has one length at varying places."""
    if type(cut) is not slice or cut.step is not None:
        return None
    start, stop = cut.start, cut.stop
    if type(stop) is Column and stop.origin is not None and type(start) is Column:
        source, offset = start.origin or (start, 0)
        if source is stop.origin[0] and offset < stop.origin[1]:
            return start, stop.origin[1] - offset
    if (starts := integers(start)) is None or (stops := integers(stop)) is None:
        return None
    length, *others = set((stops - starts).tolist())
    return None if others or length <= 0 else (Column(len(starts), col.INTEGER, starts), length)


def getitem_method(run: "Run", _op: Op, owner: Any, key: Any) -> Any:
    if not kinds_of(owner) <= INDEXED:
        raise unsupported("indexing a subclass of an array or a tensor")
    return getitem(run, owner, key)


def _from_container(run: "Run", container: Any, key: Any) -> Any:
    is_made = id(container) in run.made
    if not col.has_columns(key):
        col.signature(key, [])  # which refuses a key that is not plain
        item = container[key]
        return run.new(item) if type(key) is slice and (is_made or type(item) is list) else item
    items = container.values() if isinstance(container, dict) else container
    if not is_made or ATOMS.issuperset(map(type, items)):
        return pick(run, operator.getitem, container, key)
    return container[run.agreed(key)] if type(key) is Column else step(run, _ITEM, container, key)


def plain_keys(run: "Run", key: Any) -> list[Any]:
    """Return each sample's own key, after checking that using it runs none of the user's code."""
    columns: list[Column] = []
    col.signature(key, columns)
    for column in columns:
        col.require_plain(() if column.spec else column.samples())
    return col.per_sample(key, run.size)


def pick(run: "Run", function: Callable[..., Any], owner: Any, key: Any, *more: Any) -> Column:
    """Look up each sample's key in a built-in container, or in that sample's own."""
    owners = owner.samples() if type(owner) is Column else repeat(owner)
    values = list(map(function, owners, plain_keys(run, key), *map(repeat, more)))
    run.note(_PICK)
    if type(owner) is Column:
        return run.picked(values, owner)
    if not run.lookup.is_frozen(owner):
        run.doubt()
    run.is_varied |= type(key) is not Column or bool(more) or not run.lookup.is_uniform(owner)
    return Column.of(values)


def owned(run: "Run", container: Any) -> Any:
    if id(container) not in run.made and not run.is_scalar:
        reason = "it changes a container that may be the dataset's own"
        raise Unsupported(reason, "copy the container first")
    run.writes += 1
    return container


def iterate(run: "Run", value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is Column:
        run.rely_on_specs()
        return iter(split(run, value))
    if kind is LocalIterator:
        run.writes += 1  # it is used up
        return value.items  # type: ignore[no-any-return]
    if _is_builtin(kind):
        col.require_plain([value] if kind in ARRAY_TYPES else ())
        return map(run.new, value) if kind is type({}.items()) else iter(value)
    if kind in TYPE_HANDLERS:
        return iter(TYPE_HANDLERS[kind].attribute(run, value, "__iter__"))  # type: ignore[no-any-return]
    return iterate(run, run.special(value, "__iter__"))


def split(run: "Run", column: Column) -> list[Any]:
    """Return a column for each item of the samples. The caller says if their count matters."""
    if (kinds := column.kinds()) == {dict}:
        return list(mapping(run, column))
    if all(x in ARRAY_TYPES or x in (list, torch.Size) or is_named_tuple(x) for x in kinds):
        counts = list(map(len, column.first(1) if column.spec else column.samples()))
        count = counts[0] if len(set(counts)) == 1 else run.agreed(Column.of(counts))
        if count <= _MAX_ITEMS:
            return [getitem(run, column, at) for at in range(count)]
    raise Unsupported("it loops over the items of a sample", "use an operation on whole arrays")


def mapping(run: "Run", value: Any) -> Any:
    if isinstance(value, MappingProxy):
        return value.data
    if type(value) in DICTS:
        return value
    if kinds_of(value) != {dict}:
        raise Unsupported(f"a {name_of(type(value))} is used as a dict")
    keys = list(map(tuple, value.samples()))
    if not set(map(type, chain.from_iterable(keys))) <= {str}:
        col.require_plain(keys)
        run.agreed(Column.of(list(map(repr, keys))))  # 1, 1.0 and True are equal
    run.agreed(Column.of([one == keys[0] for one in keys]))
    return run.new({key: getitem(run, value, key) for key in keys[0]})


def truth_mask(column: Column) -> col.Array:
    spec = column.spec
    if spec and spec.nbytes == spec.dtype.itemsize and (spec.is_scalar or spec.kind in INDEXED):
        return column.array().reshape(-1) != 0  # type: ignore[no-any-return]
    if not column.kinds() <= CONTAINERS:
        col.require_plain(column.samples())
    return np.array(list(map(bool, column.samples())))


def length(run: "Run", op: Op, value: Any) -> Any:
    kind = type(value)
    if kind is Column and value.spec is not None:
        return describe(run, op, value)
    if (slices := col.ragged_of(value)) is not None:
        return Column.of(slices.lengths.copy())
    if all(map(_is_builtin, kinds_of(value))):
        return Column.of(list(map(len, value.samples()))) if kind is Column else len(value)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].attribute(run, value, "__len__")
    return length(run, op, run.agreed(value)) if kind is Column else run.special(value, "__len__")


def _identical(run: "Run", left: Any, right: Any) -> Any:
    if type(right) is Column:
        left, right = right, left
    if type(left) is not Column:
        if not run.is_scalar and {type(left), type(right)} <= {int, float, str, tuple}:
            raise Unsupported("it compares values with `is`", "use ==")
        is_proxy = isinstance(left, BatchProxy) or isinstance(right, BatchProxy)
        if is_proxy and {type(left), type(right)}.isdisjoint((bool, types.NoneType)):
            raise Unsupported("it compares a sample's value with `is`")
        return left is right
    if right is not None and type(right) is not bool:
        raise Unsupported("it compares a sample's value with `is`")
    if left.spec is not None and left.spec.kind is not bool and not run.is_varied:
        return False
    return Column.of([one is right for one in left.samples()])


def contains(run: "Run", item: Any, container: Any) -> Any:
    if isinstance(container, MappingProxy):
        container = container.data
    if not kinds_of(container) <= {dict, set, frozenset, type({}.keys())}:
        return step(run, _IN, container, item)
    if Column in (type(item), type(container)):
        return pick(run, operator.contains, container, item)
    return run.key(item) in container


OPERATORS["is_"], OPERATORS["in"] = _identical, contains
OPERATORS["is_not"] = lambda run, left, right: not run.truth(_identical(run, left, right))
OPERATORS["not in"] = lambda run, left, right: not run.truth(contains(run, left, right))
