"""What a call or a look-up in a dataset's code may do, for `effects.py`. Any process."""

import functools
import inspect
import io
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stoker.compiler.effects import aliases
from stoker.compiler.effects.aliases import (
    ANY_STATE,
    NEW,
    UNKNOWN,
    Instance,
    Value,
    either,
    holding,
)
from stoker.introspect import walk

CHANGE_THEIR_OBJECT = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "rotate", "move_to_end"),
    *("sort", "reverse", "fill", "put", "subtract", "send", "get_nowait", "put_nowait"),
    *("fit", "partial_fit", "fit_transform", "train", "eval", "thumbnail", "paste"),
    *("__next__", "__setitem__", "__delitem__", "__setattr__", "__iadd__"),
}
_CHANGE_AN_ARGUMENT = {
    *("next", "setattr", "delattr", "setitem", "iadd", "__setattr__", "shuffle", "insort"),
    *("heappush", "heappop", "heapreplace", "copyto", "put", "place", "putmask", "at"),
}
_NOT_FOLLOWED = {"exec", "eval", "globals", "locals", "methodcaller"}
_MAKE_CONTAINERS = {
    *("list", "tuple", "dict", "set", "sorted", "reversed", "enumerate", "zip", "iter", "copy"),
    *("items", "values", "keys", "chain", "islice", "filter"),
}
_MAKE_NEW = {
    *("deepcopy", "clone", "astype", "tensor", "array", "stack", "cat", "concatenate", "tolist"),
    *("item", "len", "int", "float", "str", "range", "join", "format", "zeros", "ones", "full"),
    *("open", "load", "loads", "imread", "read", "read_image", "decode_image", "decode", "convert"),
}
_NOT_FOR_SAMPLES = {"__init__", "__new__", "__init_subclass__", "__setattr__", "__setstate__"}
_MOST_CALLS = 5000
_ABSENT: Any = object()

Keywords = dict[str | None, Value]
"""None stands for the arguments that are passed by `*` or `**`."""


class Writes(Exception):
    """The code may change state, or cannot be followed."""


class Calls:
    """`run` reads the body of one of the user's functions, and gives what it may return."""

    def __init__(self, run: Callable[..., Value], lazy: set[str]) -> None:
        self._run = run
        self.lazy = lazy
        """The attributes and globals that are set on first use."""
        self.setting_up: set[str] | None = None
        """Inside such a block, those that it has set."""
        self._results: dict[object, tuple[Value, object]] = {}

    def write(self, target: Value, name: str = "", value: Value = NEW) -> None:
        if not target.is_state:
            return
        made_here = any(type(x) is Instance for part in value for x in part)
        if self.setting_up is None or made_here:
            raise Writes
        self.setting_up.add(name)

    def attribute(self, value: Value, name: str) -> Value:
        found = [self._attribute(owner, name, value) for owner in value.may_be]
        held = Value(value.may_hold, value.may_hold)
        return either(*found, held, ANY_STATE if name in self.lazy and value.is_state else NEW)

    def _attribute(self, owner: Any, name: str, whole: Value) -> Value:
        is_new = type(owner) is Instance
        kind = owner.kind if is_new else type(owner)
        if owner is UNKNOWN or name == "__dict__":
            return NEW if is_new else ANY_STATE
        if name == "__class__":
            return aliases.of(kind)
        found = inspect.getattr_static(kind if is_new else owner, name, _ABSENT)
        if found is _ABSENT:
            fallback = self.special(Value((owner,), whole.may_hold), "__getattr__")
            return either(fallback, NEW if is_new else ANY_STATE)
        if not is_new and (own := walk.own_attributes(owner)).get(name, _ABSENT) is not _ABSENT:
            return aliases.of(own[name])
        return self.bind(found, owner, whole)

    def bind(self, found: Any, owner: Any, whole: Value) -> Value:
        """What an entry of a class gives when it is looked up on `owner`."""
        kind, is_class = type(found), isinstance(owner, type)
        if kind is staticmethod:
            return aliases.of(found.__func__)
        if kind is classmethod:
            cls = owner if is_class else owner.kind if type(owner) is Instance else type(owner)
            return aliases.of(types.MethodType(found.__func__, cls))
        if is_class or not hasattr(kind, "__get__"):
            return aliases.of(found)
        if kind is property or kind is functools.cached_property:
            getter = aliases.of(found.fget if kind is property else found.func)
            result = self.call(getter, "", [Value((owner,), whole.may_hold)])
            return result if kind is property else either(result, ANY_STATE)
        if callable(found):
            return Value((types.MethodType(found, owner),), whole.may_hold)
        return either(ANY_STATE, self.special(aliases.of(found), "__get__", [whole]))

    def special(self, value: Value, name: str, arguments: Sequence[Value] = ()) -> Value:
        """Follow the method behind an operator, where the object has one."""
        results = []
        for owner in value.may_be:
            kind = owner.kind if type(owner) is Instance else type(owner)
            method = inspect.getattr_static(kind, name, None)
            if method is not None and walk.is_open(kind) and kind not in walk.CONTAINERS:
                results.append(self.call(self.bind(method, owner, value), name, arguments))
        return either(*results)

    def iterate(self, value: Value) -> Value:
        for one in value.may_be:
            if hasattr(type(one), "__next__") and not isinstance(one, io.IOBase):
                raise Writes
        return aliases.item_of(either(value, self.special(value, "__iter__")))

    def call(
        self,
        callee: Value,
        name: str,
        arguments: Sequence[Value],
        keywords: Keywords | None = None,
    ) -> Value:
        keywords, results = keywords or {}, []
        for function in callee.may_be:
            given, receiver = list(arguments), None
            if type(function) is types.MethodType:
                receiver, function = function.__self__, function.__func__
                given.insert(0, Value((receiver,), callee.may_hold))
            kind = type(function)
            key = id(function), self.setting_up is None, *map(_identity, given)
            key += tuple((word, _identity(value)) for word, value in keywords.items())
            if key not in self._results:
                if len(self._results) > _MOST_CALLS or function is UNKNOWN:
                    raise Writes
                self._results[key] = ANY_STATE, (function, given, keywords)  # for recursion
                if kind is types.FunctionType and not aliases.is_library(function):
                    result = self._run(self, function, given, keywords)
                elif issubclass(kind, type) and not aliases.is_library(function):
                    result = Value(
                        (Instance(function),), holding(*given, *keywords.values()).may_hold
                    )
                    self.call(self.attribute(result, "__init__"), "__init__", given, keywords)
                elif kind is Instance or _is_users_callable(kind):
                    owner = Value((function,), callee.may_hold)
                    result = self.call(self.attribute(owner, "__call__"), "", given, keywords)
                else:
                    result = self._library(function, receiver, name, given, keywords)
                self._results[key] = result, (function, given, keywords)
            results.append(self._results[key][0])
        return either(*results)

    def _library(
        self,
        function: Any,
        receiver: Any,
        name: str,
        given: list[Value],
        keywords: Keywords,
    ) -> Value:
        bound = getattr(function, "__self__", None) if inspect.isbuiltin(function) else None
        if bound is not None and not inspect.ismodule(bound):
            receiver, given = bound, [aliases.of(bound), *given]
        if inspect.isroutine(function):
            name = getattr(function, "__name__", name)
        if type(function) is functools.partial:
            given = [*map(aliases.of, function.args), *given]
            keywords = {key: aliases.of(x) for key, x in function.keywords.items()} | keywords
            return self.call(aliases.of(function.func), name, given, keywords)
        result = self.by_name(name, given, keywords, is_method=receiver is not None)
        passed = aliases.view_of(*given[receiver is not None :], *keywords.values())
        if type(function) is types.FunctionType or not inspect.isroutine(function):
            owner = function if receiver is None else receiver
            wrapped = walk.own_attributes(function).get("__wrapped__")
            result = either(result, self.call(aliases.of(wrapped), name, given, keywords))
            for callback in (*aliases.callbacks(owner), *_overrides(owner)):
                result = either(result, self._call_back(callback, passed))
        return result

    def by_name(
        self, name: str, given: list[Value], keywords: Keywords, *, is_method: bool
    ) -> Value:
        """The effect of code that is not read. A method's object comes first in `given`."""
        arguments = [*given[is_method:], *keywords.values()]
        in_place = name.endswith("_") and not name.startswith("_")
        if name in _NOT_FOLLOWED and not is_method:
            raise Writes
        if in_place or "inplace" in keywords or (is_method and name in CHANGE_THEIR_OBJECT):
            self.write(either(*given[:1]))
        elif name in _CHANGE_AN_ARGUMENT:
            self.write(either(*arguments[:1], *given[: name == "__setattr__"]))
        self.write(either(keywords.get("out", NEW), keywords.get("dst", NEW)))
        results = []
        for argument in arguments:
            if name not in ("isinstance", "callable", "hasattr", "type", "len"):
                self.iterate(Value(tuple(x for x in argument.may_be if isinstance(x, Iterator))))
                others = aliases.view_of(*(x for x in arguments if x is not argument))
                results += [self._call_back(x, others) for x in argument.may_be if is_code(x)]
        if name in _MAKE_NEW:
            return NEW
        if name in _MAKE_CONTAINERS:
            return holding(*map(self.iterate, (*given, *keywords.values())))
        items = aliases.item_of(either(*given, *results))
        return either(aliases.view_of(*given, *keywords.values(), *results), holding(items))

    def _call_back(self, callback: Any, argument: Value) -> Value:
        if callable(callback):
            return self.call(aliases.of(callback), "", (), {None: argument})
        return self.read(callback)

    def read(self, dataset: Any) -> Value:
        return self.special(aliases.of(dataset), "__getitem__", [NEW])


def _identity(value: Value) -> object:
    return tuple(frozenset(map(_identify, part)) for part in value)


def _identify(one: Any) -> object:
    if type(one) is types.MethodType:
        return id(one.__func__), _identify(one.__self__)
    return one if type(one) is Instance else id(one)


def _is_users_callable(kind: type) -> bool:
    in_python = type(inspect.getattr_static(kind, "__call__", None)) is types.FunctionType
    return in_python and not aliases.is_library(kind)


def is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _overrides(owner: Any) -> Iterator[Any]:
    """The methods of the user's subclass that the library's own may call, such as `forward`."""
    bases = (owner.kind if type(owner) is Instance else type(owner)).__mro__
    theirs = [base for base in bases if aliases.is_library(base) and base is not object]
    for base in (base for base in bases if not aliases.is_library(base)):
        for name, method in vars(base).items():
            known = name not in _NOT_FOR_SAMPLES and any(name in vars(x) for x in theirs)
            if known and type(method) is types.FunctionType:
                yield types.MethodType(method, owner)
