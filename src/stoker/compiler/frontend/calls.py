"""Resolving a call to the function that runs, as Python would. Any process."""

import functools
import types
from collections.abc import Callable
from typing import Any

MISSING: Any = object()
Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

DIRECT = {types.FunctionType, types.MethodDescriptorType, type}
"""The kinds of callable that `resolve` returns as they are. A hot path may skip it for these."""
NATIVE_CLASSES: set[type] = set()
"""The extension classes whose bound methods `resolve` unwraps, since some of them have entries."""


def class_member(kind: type, name: str) -> Any:
    """Return what a class or its bases hold under that name, without running a descriptor."""
    for base in kind.__mro__:
        if name in (space := base.__dict__):
            return space[name]
    return MISSING


def resolve(
    function: Any,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    member: Callable[[type, str], Any] = class_member,
    field: Callable[[Any, str], Any] = getattr,
) -> Call:
    """Unwrap bound methods, partials and callable objects, and add the arguments that they bind.

    `member` and `field` read a class and a partial, for a caller that sees them as they once were.
    """
    while (kind := type(function)) not in DIRECT:
        if kind is types.MethodType:
            function, arguments = function.__func__, (function.__self__, *arguments)
        elif kind is functools.partial:
            arguments = (*field(function, "args"), *arguments)
            function, keywords = function.func, field(function, "keywords") | keywords
        elif kind is types.BuiltinMethodType:
            if type(owner := function.__self__) not in NATIVE_CLASSES:
                break
            function, arguments = getattr(type(owner), function.__name__), (owner, *arguments)
        elif type(method := member(kind, "__call__")) is types.FunctionType:
            function, arguments = method, (function, *arguments)
        else:
            break
    return function, arguments, keywords
