"""What rewritten functions call: it applies a rule, follows a call, or makes its arguments real.

Any process.
"""

import functools
import io
import sys
import types
from operator import getitem
from typing import Any

from stoker.compiler.errors import Unsupported, is_from_binding
from stoker.compiler.frontend.calls import DIRECT, resolve
from stoker.compiler.lazy import scope
from stoker.compiler.lazy.log import LOG
from stoker.compiler.lazy.rewrite import rewritten
from stoker.compiler.lazy.values import (
    INVOLVED,
    LAZY,
    Held,
    Prepared,
    given,
    hold,
    is_pending,
    real,
    spread,
)
from stoker.compiler.registry import OPS

__all__ = [
    "call",
    "field",
    "hold",
    "is_instance",
    "item",
    "load",
    "manager",
    "method",
    "real",
    "spread",
    "store",
]

_FRUITLESS_CALLS = 16
_MOST_FUNCTIONS = 4096
_PLAIN = {list, tuple, dict, str}
_HEAP_TYPE = 1 << 9
_NEEDS_NAME = sys.version_info < (3, 11)  # later, the code has its qualified name
_Function, _Method, _partial = types.FunctionType, types.MethodType, functools.partial


class _Twin:
    """What is known about a function's code."""

    def __init__(self, function: types.FunctionType) -> None:
        self.original, self._globals = function.__code__, function.__globals__
        self.takes_images = scope.may_take_images(function)
        self.tries = _FRUITLESS_CALLS if scope.may_open_images(function) else 0
        """How many more calls without an image are followed. It is negative once one has paid."""

    @functools.cached_property
    def code(self) -> types.CodeType | None:
        LOG.one_offs += 1
        try:
            closed = scope.closed_names(self.original, self._globals)
            return rewritten(self.original, sys.modules[__name__], closed)
        except (Unsupported, RecursionError):
            return None


_twins: dict[int, _Twin] = {}
_on_trial: dict[int, _Twin] = {}
"""By the id of their new code, those that have been entered since a rule last applied."""


def _credit_callers() -> None:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if (twin := _on_trial.get(id(frame.f_code))) is not None:
            twin.tries = -1
        frame = frame.f_back
    _on_trial.clear()


def _followed(function: Any, arguments: Any, keywords: Any, is_involved: bool) -> Prepared | None:
    twin = _twins.get(id(function.__code__))
    if twin is None:
        if len(_twins) >= _MOST_FUNCTIONS:
            _twins.clear()
        twin = _twins[id(function.__code__)] = _Twin(function)
    if not (twin.takes_images if is_involved else twin.tries) or (code := twin.code) is None:
        return None
    copy = _Function(code, function.__globals__, None, function.__defaults__, function.__closure__)
    if code.co_kwonlyargcount or _NEEDS_NAME:
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    if not is_involved and twin.tries > 0:
        twin.tries, _on_trial[id(code)] = twin.tries - 1, twin
    return _partial(copy, *arguments, **keywords)


def forget_trials() -> None:
    """Another dataset may get images from a function that gave none so far."""
    for twin in list(_twins.values()):
        if twin.tries == 0 and twin.__dict__.get("code") is not None:
            twin.tries = _FRUITLESS_CALLS


def _special(kind: type, name: str) -> Any:
    """A method of Python's own making, found as an operator finds it."""
    if kind.__flags__ & _HEAP_TYPE:
        for base in kind.__mro__:
            if name in (space := base.__dict__):
                return space[name] if type(space[name]) is _Function else None
    return None


def call(function: Any, /, *arguments: Any, **keywords: Any) -> Prepared:
    if type(function) not in DIRECT:
        function, arguments, keywords = resolve(function, arguments, keywords)
    is_involved = not INVOLVED.isdisjoint(map(type, arguments))
    if keywords and not is_involved:
        is_involved = not INVOLVED.isdisjoint(map(type, keywords.values()))
    op = OPS.get(id(function))
    if op and op.lower and (is_involved or (op.effect and op.effect.reads_file is not None)):
        try:
            if (prepared := op.lower(function, *arguments, **keywords)) is not None:
                if _on_trial:
                    _credit_callers()
                return prepared  # type: ignore[no-any-return]
        except TypeError as error:
            if not is_from_binding(error):
                raise
    if type(function) is _Function:
        if (prepared := _followed(function, arguments, keywords, is_involved)) is not None:
            return prepared
    elif not callable(function):
        return function  # type: ignore[no-any-return]
    if is_involved:
        arguments, keywords = (*map(real, arguments),), {k: real(v) for k, v in keywords.items()}
    return _partial(function, *arguments, **keywords)


def is_instance(function: Any, value: Any, kinds: Any) -> Any:
    """The commonest call, by a shorter way."""
    if function is isinstance and type(value) not in LAZY:
        return isinstance(value, kinds)
    return real(call(function, value, kinds)())


def method(owner: Any, name: str) -> Any:
    """It goes straight to `call`."""
    op = OPS.get(id(getattr(owner.kind, name, None))) if is_pending(owner) else None
    if op is not None and op.lower is not None:
        return _Method(op.function, owner)
    if type(owner) is io.BufferedReader and name == "read" and name not in vars(owner):
        return _Method(io.BufferedReader.read, owner)
    return getattr(real(owner), name)


def load(owner: Any) -> Prepared:
    """For `owner.load()` as a statement. Its result would give access to the pixels."""
    is_done = is_pending(owner) and owner.counts_as_loaded()
    return given(None) if is_done else call(real(owner).load)


def field(owner: Any, name: str) -> Any:
    if type(owner) in LAZY and not (name in owner.fields and owner.is_pending):
        owner = real(owner)
    return getattr(owner, name)


def manager(value: Any) -> Any:
    return value if is_pending(value) and hasattr(value, "__enter__") else real(value)


def _items_of(owner: Any, key: Any) -> Any:
    is_open = type(owner) is Held and owner.value is None
    return owner.items if is_open and (owner.kind is dict or type(key) is int) else None


def item(owner: Any, key: Any) -> Prepared:
    if type(owner) not in _PLAIN:
        items = _items_of(owner, key)
        owner = real(owner) if items is None else items
        special = _special(type(owner), "__getitem__")
        if special and (prepared := _followed(special, (owner, key), {}, False)) is not None:
            return prepared
    return _partial(getitem, owner, key)


def store(value: Any, owner: Any, key: Any) -> None:
    if (items := _items_of(owner, key)) is not None:
        items[key] = value
    else:
        real(owner)[key] = real(value)
