"""What a call or a look-up in a dataset's code may do, for `analysis.py`. Any process."""

import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from stoker.compiler.analysis import aliases, first_use, known
from stoker.compiler.analysis.aliases import (
    ANY_STATE,
    NEW,
    UNKNOWN,
    Instance,
    Value,
    either,
    holding,
)
from stoker.introspect import code, generators, walk

_NOT_FOR_SAMPLES = {"__init__", "__new__", "__init_subclass__", "__setattr__", "__setstate__"}
_CALLED_BY_NAME = {*_NOT_FOR_SAMPLES, "__call__", "__getstate__", "__post_init__", "__del__"}
_MOST_CALLS = 5000
_ABSENT: Any = object()

Keywords = dict[str | None, Value]
"""None stands for the arguments that are passed by `*` or `**`."""


class Writes(Exception):
    """The code may change state, or cannot be followed."""


class Calls:
    """`run` reads the body of one of the user's functions, and gives what it may return."""

    def __init__(self, run: Callable[..., Value], lazy: set[str], seeded: Collection[Any]) -> None:
        self._run, self._seeded = run, set(map(id, seeded))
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
            if kind is not property:
                self.lazy.add(found.attrname)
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
        self._refuse_streams(value)
        return aliases.item_of(either(value, self.special(value, "__iter__")))

    def _refuse_streams(self, value: Value) -> None:
        """Reading a file or an iterator that lasts moves it on. One may be opened on first use."""
        for one in value.may_be:
            is_stream = hasattr(type(one), "__next__") or hasattr(type(one), "readline")
            if is_stream or (one is UNKNOWN and self.lazy):
                raise Writes

    def operand(self, value: Value) -> None:
        """Follow the special methods that an operator or a library may call on a user's object."""
        for owner in value.may_be:
            kind = owner.kind if type(owner) is Instance else type(owner)
            for name, member in code.members(kind) if owner is not UNKNOWN else ():
                is_special = name.startswith("__") and name.endswith("__")
                if is_special and name not in _CALLED_BY_NAME and callable(member):
                    self.special(Value((owner,), value.may_hold), name, [NEW])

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
        if _is_function(function):
            name = getattr(function, "__name__", name)
        if type(function) is functools.partial:
            given = [*map(aliases.of, function.args), *given]
            keywords = {key: aliases.of(x) for key, x in function.keywords.items()} | keywords
            return self.call(aliases.of(function.func), name, given, keywords)
        is_object = receiver is None and not _is_function(function)
        owner = function if is_object else receiver
        is_changed = type(owner) is Instance or name in known.CHANGE_THEIR_OBJECT
        if owner is not None and not (is_changed or known.keeps_nothing(owner)):
            raise Writes
        self.operand(aliases.of(owner))
        is_called = receiver is not None and function is _call_of(type(receiver))
        if is_object or is_called:
            name = ""
        is_method = receiver is not None
        result = self.by_name(name, given, keywords, is_method, None if is_method else function)
        passed = aliases.view_of(*given[receiver is not None :], *keywords.values())
        if type(function) is types.FunctionType or not inspect.isroutine(function):
            owner = function if receiver is None else receiver
            wrapped = walk.own_attributes(function).get("__wrapped__")
            result = either(result, self.call(aliases.of(wrapped), name, given, keywords))
            for callback in (*aliases.callbacks(owner), *_overrides(owner)):
                result = either(result, self._call_back(callback, passed))
        return result

    def by_name(
        self,
        name: str,
        given: list[Value],
        keywords: Keywords,
        is_method: bool,
        function: Any = None,
    ) -> Value:
        """The effect of code that is not read. A method's object comes first in `given`.

        The name is empty for a callable that the caller has already judged.
        """
        arguments = [*given[is_method:], *keywords.values()]
        self._note_writes(name, given, keywords, is_method, function)
        for one in either(*given, *keywords.values()).may_be:
            if generators.is_owned(one) and id(one) not in self._seeded:
                raise Writes
        if name in known.DRAWS and self.setting_up is not None:
            raise Writes
        results = []
        for argument in arguments if name not in ("isinstance", "callable", "type") else ():
            if name == "len":
                self.special(argument, "__len__")
            elif name != "hasattr":
                if name and name not in known.TAKE_NO_STREAM:
                    self._refuse_streams(argument)
                self.operand(argument)
                others = aliases.view_of(*(x for x in arguments if x is not argument))
                results += [self._call_back(x, others) for x in argument.may_be if is_code(x)]
        if name in known.MAKE_NEW and "copy" not in keywords:
            return NEW
        if name in known.MAKE_CONTAINERS:
            return holding(*map(self.iterate, (*given, *keywords.values())))
        items = aliases.item_of(either(*given, *results))
        return either(aliases.view_of(*given, *keywords.values(), *results), holding(items))

    def _note_writes(
        self, name: str, given: list[Value], keywords: Keywords, is_method: bool, function: Any
    ) -> None:
        """Account for what a library's function changes. An unknown one may change anything."""
        arguments = [*given[is_method:], *keywords.values()]
        in_place = name.endswith("_") and not name.startswith("_")
        self.write(either(keywords.get("out", NEW), keywords.get("dst", NEW)))
        if is_method and (in_place or "inplace" in keywords or name in known.CHANGE_THEIR_OBJECT):
            self.write(given[0])
        elif name in known.CHANGE_AN_ARGUMENT:
            self.write(either(*arguments[:1]))
        elif (inputs := known.inputs_of(function, name)) is not None:
            if name == "get" and not arguments:  # a queue's, as opposed to a dict's
                self.write(either(*given))
            # Arguments that are passed by `*` may be at any later position.
            for output in (*given[inputs:], *[keywords.get(None, NEW)] * (inputs < known.ALL)):
                self.write(Value(tuple(x for x in output.may_be if not walk.container_type(x))))
        elif name:
            is_own = is_method and not any(x.is_state or x.may_hold for x in (*given, *arguments))
            opens = self.setting_up is not None and name in first_use.OPENERS
            if not (is_own or opens):
                raise Writes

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


def _call_of(kind: type) -> Any:
    return inspect.getattr_static(kind, "__call__", None)


def _is_users_callable(kind: type) -> bool:
    in_python = type(_call_of(kind)) is types.FunctionType
    return in_python and not aliases.is_library(kind)


def _is_function(value: Any) -> bool:
    """Whether a library's callable is a function or a class, as opposed to an object with state."""
    is_numpys = type(value).__module__ == "numpy"  # a ufunc or a dispatcher
    return inspect.isroutine(value) or isinstance(value, type) or is_numpys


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
