"""Rules for Python's own containers, builtins and operators. Any process."""

import abc
import collections
import copy
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.arguments import (
    ATOMS,
    columns_in,
    name_of,
    per_sample,
    require_plain,
)
from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.lookup import MISSING
from stoker.compiler.batch.objects import (
    CONTAINERS,
    TYPE_HANDLERS,
    BatchProxy,
    LocalIterator,
    Super,
    is_data,
)
from stoker.compiler.batch.run import OPERATORS, Run
from stoker.compiler.batch.specs import ARRAY_TYPES
from stoker.compiler.batch.steps import describe, step
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op

_MAX_ITEMS = 256  # a sample's own sequence is taken apart into a column for each item
_VIEWS = {type({}.keys()), type({}.values()), type({}.items())}
_DICTS = dict, collections.OrderedDict
_PLAIN_METACLASSES = type, abc.ABCMeta
_PLAIN_CHECKS: list[Any] = [kind.__instancecheck__ for kind in _PLAIN_METACLASSES]


def _owned(run: Run, container: Any) -> Any:
    if id(container) not in run.made and not run.is_scalar:
        raise Unsupported(
            "it changes a container that may be the dataset's own", "copy the container first"
        )
    run.writes += 1
    return container


def _iterate(run: Run, value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is Column:
        run.rely_on_spec(value)
        return iter(_split(run, value))
    if kind is LocalIterator:
        run.writes += 1  # it is used up
        return value.items  # type: ignore[no-any-return]
    if is_data(kind) or kind in _VIEWS or _is_named_tuple(kind):
        require_plain([value] if kind in ARRAY_TYPES else ())
        return map(run.new, value) if kind is type({}.items()) else iter(value)
    if kind in TYPE_HANDLERS:
        return iter(TYPE_HANDLERS[kind].attribute(run, value, "__iter__"))  # type: ignore[no-any-return]
    return _iterate(run, run.special(value, "__iter__"))


def _split(run: Run, column: Any) -> list[Any]:
    """A column for each item of the samples."""
    kinds = column.kinds() if type(column) is Column else ()
    if kinds == {dict}:
        return list(_mapping(run, column))
    dry_run, is_closed = run.dry_run, run.dry_run and run.dry_run.is_closed
    count = run.agreed(run.call(len, column))
    if dry_run is not None:
        dry_run.is_closed = bool(is_closed)  # the caller knows whether the length matters
    if count > _MAX_ITEMS or not all(
        kind in ARRAY_TYPES or kind in (list, torch.Size) or _is_named_tuple(kind) for kind in kinds
    ):
        raise Unsupported("it loops over the items of a sample", "use an operation on whole arrays")
    return [run.getitem(column, at) for at in range(count)]


def _mapping(run: Run, value: Any) -> Any:
    if type(value) in _DICTS:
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


def _truth(run: Run, column: Column) -> Any:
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


def _is_named_tuple(kind: type) -> bool:
    slots = ("__iter__", "__getitem__", "__len__")
    return issubclass(kind, tuple) and all(getattr(kind, x) is getattr(tuple, x) for x in slots)


def _from_container(run: Run, container: Any, key: Any) -> Any:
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
    if id(container) in run.made and not set(map(type, _items(container))) <= ATOMS:
        return container[run.agreed(key)]
    if key.spec is None:
        require_plain(key.samples())
    run.note(_PICK)
    keys = key.samples()
    picked = Column.of(
        list(operator.itemgetter(*keys)(container)) if keys[1:] else [container[keys[0]]]
    )
    picked.is_varied = not run.lookup.is_uniform(container)
    _rely_on_items(run, container)
    return picked


def _rely_on_items(run: Run, container: Any) -> None:
    if run.dry_run is not None and not run.lookup.is_frozen(container):
        run.doubt()


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _each_part(run: Run, container: Any, key: Any) -> Any:
    """For a key such as a slice, whose parts differ between samples."""
    if id(container) in run.made:
        return step(run, _ITEM, container, key)
    keys = per_sample(key, run.size, Column.samples)
    require_plain([(x.start, x.stop, x.step) for x in keys] if type(key) is slice else keys)
    run.note(_PICK)
    picked = Column.of([container[one] for one in keys])
    _rely_on_items(run, container)
    picked.is_varied = True
    return picked


def getitem_of_objects(run: Run, column: Column, key: Any) -> Any:
    kinds = column.kinds()
    if all(kind in (list, tuple, dict) or _is_named_tuple(kind) for kind in kinds):
        keys = per_sample(key, run.size, Column.samples)
        require_plain([(x.start, x.stop, x.step) for x in keys] if type(key) is slice else keys)
        run.note(_PICK)
        return run.picked(list(map(operator.getitem, column.samples(), keys)), column)
    if all(map(is_data, kinds)):
        return step(run, _ITEM, column, key)
    return run.getitem(run.agreed(column), key)


def getitem_of_object(run: Run, owner: Any, key: Any) -> Any:
    kind = type(owner)
    if kind in CONTAINERS or kind is range or _is_named_tuple(kind):
        return _from_container(run, owner, key)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].getitem(run, owner, key)
    if is_data(kind):
        return step(run, _ITEM, owner, key)
    if isinstance(owner, (type, BatchProxy)):
        raise Unsupported("a class or an iterator is indexed")
    return run.special(owner, "__getitem__", key)


def setitem_of_object(run: Run, owner: Any, key: Any, value: Any) -> None:
    if type(owner) not in (list, dict) or type(key) is slice:
        _owned(run, None)
    _owned(run, owner)[run.key(key)] = value


_PICK = Op("indexing a list or a dict", None)
_ITEM = Op("indexing", operator.getitem)


def _identical(run: Run, left: Any, right: Any, *, negate: bool = False) -> Any:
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


def _contains(run: Run, item: Any, container: Any, *, negate: bool = False) -> Any:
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
OPERATORS["in"], OPERATORS["not in"] = _contains, functools.partial(_contains, negate=True)


def _construct(run: Run, kind: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Named tuples and dataclasses, whose generated code only keeps its arguments. And errors."""
    if issubclass(kind, Exception) and kind.__module__ == "builtins":
        error = kind(*arguments) if run.is_scalar else kind()
        vars(error).update({} if run.is_scalar else {"is_the_codes_own": True})
        return run.new(error)
    is_plain = type(kind) in _PLAIN_METACLASSES
    if is_plain and _is_named_tuple(kind) and kind.__init__ is object.__init__:  # type: ignore[misc]
        if getattr(kind.__new__, "__globals__", {}).get("__name__", "").startswith("namedtuple_"):
            return run.new(kind(*arguments, **keywords))
    elif is_plain and _is_bare_dataclass(kind):
        run.doubt()
        return run.new(kind(*arguments, **keywords))
    raise Unsupported(f"there is no rule for making a {name_of(kind)}")


def _is_bare_dataclass(kind: Any) -> bool:
    if (
        not dataclasses.is_dataclass(kind)
        or hasattr(kind, "__post_init__")
        or hasattr(kind, "__del__")
    ):
        return False
    code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
    fields = dataclasses.fields(kind)
    return (
        getattr(code, "co_filename", "") == "<string>"
        and kind.__new__ is object.__new__
        and (kind.__setattr__ is object.__setattr__ or kind.__dataclass_params__.frozen)  # type: ignore[union-attr]
        and all(field.default_factory is dataclasses.MISSING for field in fields)
        and not any(hasattr(type(getattr(kind, field.name, None)), "__set__") for field in fields)
    )


def length(run: Run, op: Op, value: Any) -> Any:
    kind = type(value)
    if kind is Column and value.spec is None and all(map(is_data, value.kinds())):
        return Column.of(list(map(len, value.samples())))
    if kind is Column and value.spec is None:
        return (
            length(run, op, run.agreed(value))
            if not all(map(_is_named_tuple, value.kinds()))
            else Column.of(list(map(len, value.samples())))
        )
    if kind is Column:
        return describe(run, op, value)
    if kind in TYPE_HANDLERS:
        return TYPE_HANDLERS[kind].attribute(run, value, "__len__")
    if is_data(kind) or kind in _VIEWS or _is_named_tuple(kind):
        return len(value)
    return run.special(value, "__len__")


def _kinds(run: Run, value: Any) -> set[type]:
    if isinstance(value, BatchProxy):
        return (
            {TYPE_HANDLERS[type(value)].attribute(run, value, "__class__")}
            if type(value) in TYPE_HANDLERS
            else run.refuse("it asks for the type of a function or an iterator")
        )
    if type(value) is not Column:
        return {type(value)}
    run.rely_on_spec(value)
    return value.kinds()


def isinstance_(run: Run, _op: Op, value: Any, wanted: Any) -> Any:
    flat = _flat_classes(wanted)
    kinds = _kinds(run, value)
    if run.has_memory_map and np.memmap in flat:
        raise Unsupported("it asks whether a value is a memory map")
    if any(
        type(run.lookup.member(kind, "__class__")) is not types.GetSetDescriptorType
        for kind in kinds
    ):
        raise Unsupported("it asks for the type of a proxy")
    answers = {kind: issubclass(kind, flat) for kind in kinds}
    if len(set(answers.values())) == 1:
        return answers.popitem()[1]
    return Column.of([answers[type(one)] for one in value.samples()])


def _flat_classes(wanted: Any) -> tuple[type, ...]:
    if type(wanted) in (tuple, types.UnionType):
        parts = wanted if type(wanted) is tuple else wanted.__args__
        return tuple(kind for part in parts for kind in _flat_classes(part))
    if type(wanted).__instancecheck__ not in _PLAIN_CHECKS:
        raise Unsupported("isinstance is given a class that answers for itself")
    return (wanted,)


def type_(run: Run, _op: Op, value: Any) -> type:
    if len(kinds := _kinds(run, value)) > 1 or (run.has_memory_map and np.ndarray in kinds):
        raise Unsupported("it asks for a type that differs between samples")
    return kinds.pop()


def getattr_(run: Run, _op: Op, owner: Any, name: Any, *default: Any) -> Any:
    if default and type(owner) is Column:
        run.rely_on_spec(owner)
        if owner.spec is None:
            raise Unsupported("it asks whether samples have an attribute")
    try:
        return run.attribute(owner, run.key(name))
    except AttributeError:
        if not default:
            raise
        return default[0]


def hasattr_(run: Run, op: Op, owner: Any, name: Any) -> bool:
    return getattr_(run, op, owner, name, MISSING) is not MISSING


def collect(run: Run, op: Op, items: Any = ()) -> Any:
    if type(items) is Column and items.kinds() <= {list, tuple}:
        return step(run, op, items)
    return run.new(op.function(run.iterate(items)))


def dict_(run: Run, _op: Op, items: Any = (), /, **keywords: Any) -> Any:
    if type(items) in _DICTS or type(items) is Column:
        return run.new({**run.mapping(items), **keywords})
    if not isinstance(items, (list, tuple, LocalIterator)):
        raise Unsupported(f"there is no rule for making a dict of a {name_of(type(items))}")
    return run.new({run.key(key): x for key, x in run.iterate(items, (None, None))} | keywords)


def zip_(run: Run, op: Op, *iterables: Any, **keywords: Any) -> LocalIterator:
    require_plain(keywords.values())
    return LocalIterator(map(run.new, zip(*map(run.iterate, iterables), **keywords)))  # noqa: B905


def enumerate_(run: Run, _op: Op, items: Any, start: Any = 0) -> LocalIterator:
    return LocalIterator(map(run.new, enumerate(run.iterate(items), run.key(start))))


def map_(run: Run, op: Op, function: Any, *iterables: Any) -> LocalIterator:
    return LocalIterator(run.call(function, *row) for row in zip_(run, op, *iterables).items)


def reversed_(run: Run, _op: Op, items: Any) -> LocalIterator:
    if not _kinds(run, items) <= {list, tuple, range, str}:
        raise Unsupported("reversed has a rule only for Python's sequences")
    return LocalIterator(run.iterate(run.getitem(items, slice(None, None, -1))))


def any_or_all(run: Run, op: Op, items: Any) -> Any:
    if type(items) is Column:
        return step(run, op, items)
    return op.function(map(run.truth, run.iterate(items)))


def reduce(run: Run, op: Op, *arguments: Any, **keywords: Any) -> Any:
    listed = [list(run.iterate(x)) if type(x) is LocalIterator else x for x in arguments]
    return step(run, op, *listed, **keywords)


def of_dict(run: Run, op: Op, owner: Any) -> Any:
    result = op.function(run.mapping(owner))
    return run.new(result) if type(result) is dict else result


def get(run: Run, op: Op, owner: Any, key: Any, default: Any = None) -> Any:
    if type(owner) is not Column and type(key) is not Column:
        if type(owner) not in _DICTS:
            run.doubt()  # a snapshot has no copy of its items
        return dict.get(owner, run.key(key), default)
    if not (owner.kinds() if type(owner) is Column else {type(owner)}) <= {*_DICTS}:
        raise Unsupported("a subclass of dict is asked for a sample's key", "use a plain dict")
    if type(owner) is not Column:
        _rely_on_items(run, owner)
    if type(default) not in ATOMS or id(owner) in run.made:
        return run.getitem(owner, key) if run.truth(_contains(run, key, owner)) else default
    keys = per_sample(key, run.size, Column.samples)
    require_plain(keys)
    owners = owner.samples() if type(owner) is Column else [owner] * run.size
    picked = Column.of([one.get(at, default) for one, at in zip(owners, keys, strict=True)])
    picked.is_varied = True
    return picked


def change(run: Run, op: Op, owner: Any, *arguments: Any, **keywords: Any) -> Any:
    given, name = list(arguments), op.function.__name__
    if name == "extend":
        given[0] = list(run.iterate(given[0]))
    elif name == "update" and given:
        given[0] = dict_(run, op, given[0])
    elif name != "append" and given:
        given[0] = run.key(given[0])
    return op.function(_owned(run, owner), *given, **keywords)


def copy_(run: Run, op: Op, value: Any) -> Any:
    kinds = _kinds(run, value)
    is_deep = op.function is copy.deepcopy
    if kinds == {dict} and not is_deep:
        return dict_(run, op, value)
    if type(value) is list and not is_deep:
        return run.new(value.copy())
    if kinds == {dict}:
        items = run.mapping(value).items()
        if len({id(item) for _, item in items}) == len(items) and type(value) is not Column:
            return run.new({key: copy_(run, op, item) for key, item in items})
        raise Unsupported("it makes a deep copy of a sample's dict", "copy only what is changed")
    return step(run, op, value)


def call_through(run: Run, op: Op, owner: Any, key: Any) -> Any:
    kind = op.function.__objclass__
    if run.lookup.member(type(owner), "__missing__") is not MISSING or not isinstance(owner, kind):
        raise Unsupported(f"a {name_of(type(owner))} makes up missing items")
    if type(owner) is not kind:
        run.doubt()  # a snapshot has no copy of its items
    keys = per_sample(key, run.size, Column.samples)
    require_plain(keys)
    items = [op.function(owner, one) for one in keys]
    picked = Column.of(items)
    picked.is_varied = True
    return picked if next(columns_in(key), None) is not None else items[0]


def super_(_run: Run, _op: Op, after: type, owner: Any) -> Super:
    return Super(after, owner)


def iter_(run: Run, _op: Op, items: Any) -> LocalIterator:
    return LocalIterator(run.iterate(items))


def slice_(_run: Run, _op: Op, *parts: Any) -> slice:
    return slice(*parts)


OPERATORS.update(
    iterate=_iterate, split=_split, mapping=_mapping, truth=_truth, construct=_construct
)
