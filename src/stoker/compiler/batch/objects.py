"""Python's data model in a vectorised run: attributes, items, iteration and truth. Any process."""

import collections
import enum
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.batch.columns import (
    ARRAY_TYPES,
    ATOMS,
    Column,
    columns_in,
    name_of,
    per_sample,
    require_plain,
)
from stoker.compiler.batch.kernels import INDEXED, permute
from stoker.compiler.batch.steps import (
    ASSIGN,
    GATHER,
    OPERATORS,
    WINDOW,
    as_window,
    describe,
    step,
    write_to,
)
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.calls import MISSING
from stoker.compiler.registry import OPS, Op
from stoker.introspect.libraries import is_unpatched

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


def convert(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    if arguments and (custom := TYPE_HANDLERS.get(type(arguments[0]))) is not None:
        return custom.attribute(run, arguments[0], "__array__")(op, *arguments[1:], **keywords)
    return step(run, op, *arguments, **keywords)


PROPERTIES: dict[str, Callable[["Run", Any], Any]] = {}
"""The getters for properties of arrays and images, by name."""


def _property(name: str, handler: Callable[..., Any], **details: Any) -> None:
    op = Op(f".{name}", operator.attrgetter(name), **details)
    PROPERTIES[name] = lambda run, owner: handler(run, op, owner)


for _name in "shape", "ndim", "dtype", "size", "device":
    _property(_name, describe)
_property("T", step, kernel=permute)


def call_module(run: "Run", _op: Op, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    look = run.lookup
    has_hooks = look.has_any(module, _OWN_HOOKS) or look.has_any(_MODULE, _GLOBAL_HOOKS)
    if has_hooks or look.member(type(module), "_call_impl") is not _CALL:
        raise Unsupported(f"{type(module).__name__} has hooks, or is compiled by torch")
    return run.call(run.attribute(module, "forward"), *arguments, **keywords)


_CALL, _MODULE = torch_internals.module_call, torch.nn.modules.module
_OWN_HOOKS, _GLOBAL_HOOKS = torch_internals.OWN_HOOKS, torch_internals.GLOBAL_HOOKS


def getitem(run: "Run", owner: Any, key: Any) -> Any:
    kind = type(owner)
    if kind in INDEXED:
        if kind is np.memmap:
            run.has_memory_map = True
        if type(key) is not Column and (window := as_window(key)) is not None:
            return step(run, WINDOW, owner, *window)
        return step(run, GATHER, owner, key)
    if kind is Column:
        if not owner.kinds() <= INDEXED:
            return _item_of_each(run, owner, key)
        return step(run, GATHER, owner, key)
    if kind in CONTAINERS or kind is range or (issubclass(kind, tuple) and is_named_tuple(kind)):
        return _from_container(run, owner, key)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].getitem(run, owner, key)
    if kind in ATOMS or kind in ARRAY_TYPES:
        return step(run, _ITEM, owner, key)
    if isinstance(owner, (type, BatchProxy)):
        raise Unsupported("a class or an iterator is indexed")
    return run.special(owner, "__getitem__", key)


def setitem(run: "Run", owner: Any, key: Any, value: Any) -> None:
    kinds = owner.kinds() if type(owner) is Column else {type(owner)}
    if kinds <= INDEXED:
        write_to(run, ASSIGN, owner, key, value)
    else:
        if type(owner) not in (list, dict) or type(key) is slice:
            owned(run, None)
        owned(run, owner)[run.key(key)] = value


def getitem_method(run: "Run", _op: Op, owner: Any, key: Any) -> Any:
    if not (owner.kinds() if type(owner) is Column else {type(owner)}) <= INDEXED:
        run.refuse("the compiler does not support indexing a subclass of an array or a tensor")
    return getitem(run, owner, key)


class BatchProxy:
    """A proxy for one of Python's objects. It never reaches code that has no entry."""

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
    """The functions that read attributes and items of a library's type, or of a proxy for one."""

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
    if kind in ATOMS or kind in ARRAY_TYPES or kind in CONTAINERS:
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
        raise Unsupported(f"the compiler does not support .{name} of a function or an iterator")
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
    raise Unsupported(f"the compiler does not support {name_of(type(owner))}.{name}")


def _of_class(run: "Run", kind: type, name: str) -> Any:
    if name == "__name__" or issubclass(kind, enum.Enum):
        return getattr(kind, name)
    member = run.lookup.member(kind, name)
    if type(member) is staticmethod:
        return member.__func__
    if type(member) is classmethod:
        return types.MethodType(member.__func__, kind)
    if member is MISSING or (hasattr(type(member), "__get__") and type(member) not in _METHODS):
        raise Unsupported(f"the compiler does not support {name_of(kind)}.{name}")
    return member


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
    raise Unsupported(f"the compiler does not support {name_of(kind)}.{name}")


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


_MAX_ITEMS = 256  # a sample's own sequence is taken apart into a column for each item
VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
DICTS = dict, collections.OrderedDict


def owned(run: "Run", container: Any) -> Any:
    if id(container) not in run.made and not run.is_scalar:
        raise Unsupported(
            "it changes a container that may be the dataset's own", "copy the container first"
        )
    run.writes += 1
    return container


def iterate(run: "Run", value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is Column:
        run.rely_on_spec(value)
        return iter(split(run, value))
    if kind is LocalIterator:
        run.writes += 1  # it is used up
        return value.items  # type: ignore[no-any-return]
    if is_data(kind) or kind in VIEWS or is_named_tuple(kind):
        require_plain([value] if kind in ARRAY_TYPES else ())
        return map(run.new, value) if kind is type({}.items()) else iter(value)
    if kind in TYPE_HANDLERS:
        return iter(TYPE_HANDLERS[kind].attribute(run, value, "__iter__"))  # type: ignore[no-any-return]
    return iterate(run, run.special(value, "__iter__"))


def split(run: "Run", column: Any) -> list[Any]:
    """Return a column for each item of the samples."""
    kinds = column.kinds() if type(column) is Column else ()
    if kinds == {dict}:
        return list(mapping(run, column))
    dry_run, is_closed = run.dry_run, run.dry_run and run.dry_run.is_closed
    count = run.agreed(run.call(len, column))
    if dry_run is not None:
        dry_run.is_closed = bool(is_closed)  # the caller knows whether the length matters
    if count > _MAX_ITEMS or not all(
        kind in ARRAY_TYPES or kind in (list, torch.Size) or is_named_tuple(kind) for kind in kinds
    ):
        raise Unsupported("it loops over the items of a sample", "use an operation on whole arrays")
    return [run.getitem(column, at) for at in range(count)]


def mapping(run: "Run", value: Any) -> Any:
    if type(value) in DICTS:
        return value
    if type(value) is not Column or value.kinds() != {dict}:
        raise Unsupported(f"a {name_of(type(value))} is used as a dict")
    run.doubt()
    keys = list(map(tuple, value.samples()))
    if not set(map(type, itertools.chain.from_iterable(keys))) <= {str}:
        require_plain(keys)
        run.agreed(Column.of(list(map(repr, keys))))  # 1, 1.0 and True are equal
    run.agreed(Column.of([one == keys[0] for one in keys]))
    return run.new({key: run.getitem(value, key) for key in keys[0]})


def truth_mask(run: "Run", column: Column) -> Any:
    if (
        (spec := column.spec) is not None
        and spec.nbytes == spec.dtype.itemsize
        and spec.kind not in (list, tuple)
        and (spec.is_scalar or hasattr(spec.kind, "__bool__"))
    ):
        return column.array().reshape(-1) != 0
    if not column.kinds() <= CONTAINERS:
        require_plain(column.samples())
    return np.array(list(map(bool, column.samples())))


def is_named_tuple(kind: type) -> bool:
    slots = ("__iter__", "__getitem__", "__len__")
    return issubclass(kind, tuple) and all(getattr(kind, x) is getattr(tuple, x) for x in slots)


def _from_container(run: "Run", container: Any, key: Any) -> Any:
    if type(key) is not Column:
        if next(columns_in(key), None) is not None:
            return _each_part(run, container, key)
        require_plain([key.start, key.stop, key.step] if type(key) is slice else [key])
        item = container[key]
        return (
            run.new(item)
            if type(key) is slice and (id(container) in run.made or type(item) is list)
            else item
        )
    if id(container) in run.made and not ATOMS.issuperset(
        map(type, container.values() if isinstance(container, dict) else container)
    ):
        return container[run.agreed(key)]
    if key.spec is None:
        require_plain(key.samples())
    keys = key.samples()
    items = operator.itemgetter(*keys)(container) if len(keys) > 1 else [container[keys[0]]]
    picked = Column.of(list(items))
    picked.is_varied = not run.lookup.is_uniform(container)
    if run.dry_run is not None:
        run.note(_PICK)
        rely_on_items(run, container)
    return picked


def plain_keys(run: "Run", key: Any) -> list[Any]:
    """Return each sample's own key, after checking that using it runs none of the user's code."""
    keys = per_sample(key, run.size, Column.samples)
    require_plain([(x.start, x.stop, x.step) for x in keys] if type(key) is slice else keys)
    return keys


def rely_on_items(run: "Run", container: Any) -> None:
    if run.dry_run is not None and not run.lookup.is_frozen(container):
        run.doubt()


def _each_part(run: "Run", container: Any, key: Any) -> Any:
    """Index a container by a key such as a slice, whose parts differ between samples."""
    if id(container) in run.made:
        return step(run, _ITEM, container, key)
    run.note(_PICK)
    picked = Column.of([container[one] for one in plain_keys(run, key)])
    rely_on_items(run, container)
    picked.is_varied = True
    return picked


def _item_of_each(run: "Run", column: Column, key: Any) -> Any:
    kinds = column.kinds()
    if all(kind in (list, tuple, dict) or is_named_tuple(kind) for kind in kinds):
        keys = plain_keys(run, key)
        run.note(_PICK)
        return run.picked(list(map(operator.getitem, column.samples(), keys)), column)
    if all(map(is_data, kinds)):
        return step(run, _ITEM, column, key)
    return run.getitem(run.agreed(column), key)


_PICK = Op("indexing a list or a dict", None)
_ITEM = Op("indexing", operator.getitem)


def _identical(run: "Run", left: Any, right: Any, *, negate: bool = False) -> Any:
    if type(right) is Column:
        left, right = right, left
    if type(left) is not Column:
        if not run.is_scalar and {type(left), type(right)} <= {int, float, str, tuple}:
            raise Unsupported("it compares values with `is`", "use ==")
        return (left is right) != negate
    if right is not None and right is not True and right is not False:
        raise Unsupported("it compares a sample's value with `is`")
    if left.spec is not None and left.spec.kind is not bool and not left.is_varied:
        return negate
    return Column.of([(one is right) != negate for one in left.samples()])


def contains(run: "Run", item: Any, container: Any, *, negate: bool = False) -> Any:
    if type(container) in (dict, set, frozenset, type({}.keys())):
        if type(item) is not Column:
            return (run.key(item) in container) != negate
        require_plain(item.samples())
        return Column.of([(one in container) != negate for one in item.samples()])
    if type(container) is Column and container.kinds() == {dict}:
        key = run.key(item)
        return Column.of([(key in one) != negate for one in container.samples()])
    return step(run, _NOT_IN if negate else _IN, item, container)


_IN = Op("in", lambda item, container: item in container)
_NOT_IN = Op("not in", lambda item, container: item not in container)
OPERATORS["is_"], OPERATORS["is_not"] = _identical, functools.partial(_identical, negate=True)
OPERATORS["in"], OPERATORS["not in"] = contains, functools.partial(contains, negate=True)


def length(run: "Run", op: Op, value: Any) -> Any:
    kind = type(value)
    if kind is Column and value.spec is None and all(map(is_data, value.kinds())):
        return Column.of(list(map(len, value.samples())))
    if kind is Column and value.spec is None:
        return (
            length(run, op, run.agreed(value))
            if not all(map(is_named_tuple, value.kinds()))
            else Column.of(list(map(len, value.samples())))
        )
    if kind is Column:
        return describe(run, op, value)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].attribute(run, value, "__len__")
    if is_data(kind) or kind in VIEWS or is_named_tuple(kind):
        return len(value)
    return run.special(value, "__len__")
