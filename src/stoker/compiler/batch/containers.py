"""Vectorised versions of Python's built-ins and of its containers' methods. Any process."""

import abc
import copy
import dataclasses
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.compiler.batch import columns as col
from stoker.compiler.batch import objects
from stoker.compiler.batch.columns import Column, name_of, unsupported
from stoker.compiler.batch.objects import DICTS, LocalIterator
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
    if not is_bare_named_tuple(kind):
        if type(kind) not in _PLAIN_METACLASSES or not _is_bare_dataclass(kind):
            raise unsupported(f"making a {name_of(kind)}")
        run.doubt()
    return run.new(kind(*arguments, **keywords))


def is_bare_named_tuple(kind: Any) -> bool:
    module = getattr(kind.__new__, "__globals__", {}).get("__name__", "")
    is_tuple = type(kind) in _PLAIN_METACLASSES and objects.is_named_tuple(kind)
    return is_tuple and kind.__init__ is object.__init__ and module.startswith("namedtuple_")


def _is_bare_dataclass(kind: Any) -> bool:
    code = getattr(kind.__init__, "__code__", None)
    return (
        hasattr(kind, "__dataclass_params__")
        and not (hasattr(kind, "__post_init__") or hasattr(kind, "__del__"))
        and getattr(code, "co_filename", "") == "<string>"
        and kind.__new__ is object.__new__
        and (kind.__setattr__ is object.__setattr__ or kind.__dataclass_params__.frozen)
        and all(x.default_factory is dataclasses.MISSING for x in dataclasses.fields(kind))
        and not any(hasattr(getattr(kind, x, None), "__set__") for x in kind.__dataclass_fields__)
    )


def _kinds(run: "Run", value: Any) -> set[type]:
    if type(value) is Column:
        run.rely_on_specs()
    is_proxy = isinstance(value, objects.BatchProxy)
    return {run.attribute(value, "__class__")} if is_proxy else col.kinds_of(value)


def isinstance_(run: "Run", _op: Op, value: Any, wanted: Any) -> Any:
    flat, kinds = _flat_classes(wanted), _kinds(run, value)
    if run.has_memory_map and np.memmap in flat:
        raise Unsupported("it asks whether a value is a memory map")
    if {type(run.lookup.member(x, "__class__")) for x in kinds} != {types.GetSetDescriptorType}:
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
        run.rely_on_specs()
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
        raise unsupported(f"making a dict of a {name_of(type(items))}")
    return run.new({run.key(key): x for key, x in run.iterate(items, (None, None))} | keywords)


def zip_(run: "Run", op: Op, *iterables: Any, **keywords: Any) -> LocalIterator:
    col.require_plain(keywords.values())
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
    if not col.kinds_of(owner) <= {*DICTS}:
        if Column in (type(owner), type(key)):
            raise Unsupported("a subclass of dict is asked for a sample's key", "use a plain dict")
        run.doubt()  # a snapshot has no copy of its items
    if Column not in (type(owner), type(key)):
        return dict.get(owner, run.key(key), default)
    if type(default) in col.ATOMS and id(owner) not in run.made:
        return objects.pick(run, dict.get, owner, key, default)
    return run.getitem(owner, key) if run.truth(run.operate("in", key, owner)) else default


def change(run: "Run", op: Op, owner: Any, *arguments: Any, **keywords: Any) -> Any:
    given, name = list(arguments), op.function.__name__
    if name == "extend":
        given[0] = list(run.iterate(given[0]))
    elif name == "update" and given:
        given[0] = dict_(run, op, given[0])
    elif name != "append" and given:
        given[0] = run.key(given[0])
    return op.function(objects.owned(run, owner), *given, **keywords)


def copy_(run: "Run", op: Op, value: Any) -> Any:
    if op.function is not copy.deepcopy and _kinds(run, value) == {dict}:
        return dict_(run, op, value)
    if op.function is not copy.deepcopy and type(value) is list:
        return run.new(value.copy())
    return step(run, op, value)


def call_through(run: "Run", op: Op, owner: Any, key: Any) -> Any:
    """Index a subclass of `list` or `dict` by the built-in method."""
    if type(owner) is Column or run.lookup.member(type(owner), "__missing__") is not MISSING:
        raise Unsupported(f"a {name_of(type(owner))} makes up missing items")
    run.doubt()  # a snapshot has no copy of its items
    if col.has_columns(key) and id(owner) not in run.made:
        return objects.pick(run, op.function, owner, key)
    return op.function(owner, run.key(key))


def super_(_run: "Run", _op: Op, after: type, owner: Any) -> objects.Super:
    return objects.Super(after, owner)


def iter_(run: "Run", _op: Op, items: Any) -> LocalIterator:
    return LocalIterator(run.iterate(items))


def slice_(_run: "Run", _op: Op, *parts: Any) -> slice:
    return slice(*parts)
