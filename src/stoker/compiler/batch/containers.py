"""Vectorised versions of Python's built-ins and of its containers' methods. Any process."""

import abc
import copy
import dataclasses
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.compiler.batch.columns import (
    ATOMS,
    Column,
    columns_in,
    name_of,
    require_plain,
)
from stoker.compiler.batch.objects import (
    DICTS,
    TYPE_HANDLERS,
    BatchProxy,
    LocalIterator,
    Super,
    contains,
    is_named_tuple,
    owned,
    plain_keys,
    rely_on_items,
)
from stoker.compiler.batch.steps import step
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.calls import MISSING
from stoker.compiler.registry import Op

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run

_PLAIN_METACLASSES = type, abc.ABCMeta
_PLAIN_CHECKS: list[Any] = [kind.__instancecheck__ for kind in _PLAIN_METACLASSES]


def construct(run: "Run", kind: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Create a built-in error, or a named tuple or dataclass that only stores its arguments."""
    if issubclass(kind, Exception) and kind.__module__ == "builtins":
        error = kind(*arguments) if run.is_scalar else kind()
        vars(error).update({} if run.is_scalar else {"is_the_codes_own": True})
        return run.new(error)
    is_plain = type(kind) in _PLAIN_METACLASSES
    if is_plain and is_named_tuple(kind) and kind.__init__ is object.__init__:  # type: ignore[misc]
        if getattr(kind.__new__, "__globals__", {}).get("__name__", "").startswith("namedtuple_"):
            return run.new(kind(*arguments, **keywords))
    elif is_plain and _is_bare_dataclass(kind):
        run.doubt()
        return run.new(kind(*arguments, **keywords))
    raise Unsupported(f"the compiler does not support making a {name_of(kind)}")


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


def _kinds(run: "Run", value: Any) -> set[type]:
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


def isinstance_(run: "Run", _op: Op, value: Any, wanted: Any) -> Any:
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


def type_(run: "Run", _op: Op, value: Any) -> type:
    if len(kinds := _kinds(run, value)) > 1 or (run.has_memory_map and np.ndarray in kinds):
        raise Unsupported("it asks for a type that differs between samples")
    return kinds.pop()


def getattr_(run: "Run", _op: Op, owner: Any, name: Any, *default: Any) -> Any:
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


def hasattr_(run: "Run", op: Op, owner: Any, name: Any) -> bool:
    return getattr_(run, op, owner, name, MISSING) is not MISSING


def collect(run: "Run", op: Op, items: Any = ()) -> Any:
    if type(items) is Column and items.kinds() <= {list, tuple}:
        return step(run, op, items)
    return run.new(op.function(run.iterate(items)))


def dict_(run: "Run", _op: Op, items: Any = (), /, **keywords: Any) -> Any:
    if type(items) in DICTS or type(items) is Column:
        return run.new({**run.mapping(items), **keywords})
    if not isinstance(items, (list, tuple, LocalIterator)):
        raise Unsupported(
            f"the compiler does not support making a dict of a {name_of(type(items))}"
        )
    return run.new({run.key(key): x for key, x in run.iterate(items, (None, None))} | keywords)


def zip_(run: "Run", op: Op, *iterables: Any, **keywords: Any) -> LocalIterator:
    require_plain(keywords.values())
    return LocalIterator(map(run.new, zip(*map(run.iterate, iterables), **keywords)))  # noqa: B905


def enumerate_(run: "Run", _op: Op, items: Any, start: Any = 0) -> LocalIterator:
    return LocalIterator(map(run.new, enumerate(run.iterate(items), run.key(start))))


def map_(run: "Run", op: Op, function: Any, *iterables: Any) -> LocalIterator:
    return LocalIterator(run.call(function, *row) for row in zip_(run, op, *iterables).items)


def reversed_(run: "Run", _op: Op, items: Any) -> LocalIterator:
    if not _kinds(run, items) <= {list, tuple, range, str}:
        raise Unsupported("reversed is supported only for Python's sequences")
    return LocalIterator(run.iterate(run.getitem(items, slice(None, None, -1))))


def any_or_all(run: "Run", op: Op, items: Any) -> Any:
    if type(items) is Column:
        return step(run, op, items)
    return op.function(map(run.truth, run.iterate(items)))


def reduce(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    listed = [list(run.iterate(x)) if type(x) is LocalIterator else x for x in arguments]
    return step(run, op, *listed, **keywords)


def of_dict(run: "Run", op: Op, owner: Any) -> Any:
    result = op.function(run.mapping(owner))
    return run.new(result) if type(result) is dict else result


def get(run: "Run", op: Op, owner: Any, key: Any, default: Any = None) -> Any:
    if type(owner) is not Column and type(key) is not Column:
        if type(owner) not in DICTS:
            run.doubt()  # a snapshot has no copy of its items
        return dict.get(owner, run.key(key), default)
    if not (owner.kinds() if type(owner) is Column else {type(owner)}) <= {*DICTS}:
        raise Unsupported("a subclass of dict is asked for a sample's key", "use a plain dict")
    if type(owner) is not Column:
        rely_on_items(run, owner)
    if type(default) not in ATOMS or id(owner) in run.made:
        return run.getitem(owner, key) if run.truth(contains(run, key, owner)) else default
    keys = plain_keys(run, key)
    owners = owner.samples() if type(owner) is Column else [owner] * run.size
    picked = Column.of([one.get(at, default) for one, at in zip(owners, keys, strict=True)])
    picked.is_varied = True
    return picked


def change(run: "Run", op: Op, owner: Any, *arguments: Any, **keywords: Any) -> Any:
    given, name = list(arguments), op.function.__name__
    if name == "extend":
        given[0] = list(run.iterate(given[0]))
    elif name == "update" and given:
        given[0] = dict_(run, op, given[0])
    elif name != "append" and given:
        given[0] = run.key(given[0])
    return op.function(owned(run, owner), *given, **keywords)


def copy_(run: "Run", op: Op, value: Any) -> Any:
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


def call_through(run: "Run", op: Op, owner: Any, key: Any) -> Any:
    kind = op.function.__objclass__
    if run.lookup.member(type(owner), "__missing__") is not MISSING or not isinstance(owner, kind):
        raise Unsupported(f"a {name_of(type(owner))} makes up missing items")
    if type(owner) is not kind:
        run.doubt()  # a snapshot has no copy of its items
    keys = plain_keys(run, key)
    items = [op.function(owner, one) for one in keys]
    picked = Column.of(items)
    picked.is_varied = True
    return picked if next(columns_in(key), None) is not None else items[0]


def super_(_run: "Run", _op: Op, after: type, owner: Any) -> Super:
    return Super(after, owner)


def iter_(run: "Run", _op: Op, items: Any) -> LocalIterator:
    return LocalIterator(run.iterate(items))


def slice_(_run: "Run", _op: Op, *parts: Any) -> slice:
    return slice(*parts)
