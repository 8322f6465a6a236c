"""Following calls into rewritten functions, and knowing which line is running. Any process."""

import functools
import inspect
import math
import sys
import types
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from stoker.compiler.errors import Unsupported
from stoker.compiler.lazy import iteration, scope
from stoker.compiler.lazy.rewrite import Site, rewritten
from stoker.compiler.lazy.rewrite_flow import OUTLET_PARAMETER, RUN_PARAMETER
from stoker.compiler.lazy.values import (
    INVOLVED,
    Prepared,
)
from stoker.compiler.memo.tracked import Tracked
from stoker.introspect.libraries import is_installed

_MAX_FRUITLESS_CALLS = 16
_MAX_FUNCTIONS = 4096
_NEEDS_NAME = sys.version_info < (3, 11)  # later, the code has its qualified name
ROOT: Site = 0, 0, 0
"""The site outside all of the dataset's code."""
_RELAY = (lambda call: call()).__code__
_Function, _partial = types.FunctionType, functools.partial

_rewritten: dict[int, tuple[types.CodeType, types.CodeType | None]] = {}
"""A memo of `rewritten`, by the id of the original code, which it keeps alive."""


class MaterialisedAt(NamedTuple):
    """A line that needed an image's pixels, and the transform that the line is part of."""

    file: str
    line: int
    owner: str


class _Callee:
    """What one run has learnt about a function's code."""

    def __init__(self, function: types.FunctionType) -> None:
        self.original, self.globals = function.__code__, function.__globals__
        self.is_generator = bool(self.original.co_flags & inspect.CO_GENERATOR)
        self.takes_images = scope.may_take_images(function)
        self.may_open = scope.may_open_images(function)
        self.tries = _MAX_FRUITLESS_CALLS * self.may_open
        """How many more calls without an image are followed, unless one of them pays."""
        self.pays = False
        """Whether a call has been lowered in this function, or in one that it calls."""
        is_own = not is_installed(self.original.co_filename)
        self.tracked_tries = math.inf if is_own else _MAX_FRUITLESS_CALLS
        """The same for calls whose only proxies are the results of traced calls.

        The user's helpers have no limit: one that just slices or passes on a proxy lowers no call.
        """
        self.caller: _Callee | None = None
        self.called_at = ROOT
        *outer, name = function.__qualname__.split(".")
        self.transform = outer[-1] if outer and name in ("forward", "__call__", "transform") else ""
        self.owner = self.transform

    def credit(self) -> None:
        if not self.pays:
            self.pays, self.tries = True, self.may_open
            if self.caller is not None:
                self.caller.credit()


class Follower:
    """The part of a lazy run that decides which functions to follow."""

    stream_thread: int | None = None
    """The thread that reads a stream now, or 0 if none does. None if the dataset is no stream.

    A stream's generators are rewritten too. They defer nothing when advanced at any other time.
    """

    def __init__(self) -> None:
        self.places: set[MaterialisedAt] | None = None
        """Collects the lines that materialise an image, while it is a set."""
        self.site = ROOT
        """Where the dataset's code last called this object."""
        self._one_offs = 0
        self._thread = get_ident()
        self._callees = {ROOT[0]: _Callee(Follower.credit)}  # type: ignore[arg-type]

    def count_one_off(self) -> None:
        self._one_offs += 1

    def note_place(self) -> None:
        """Record that the current line materialises an image."""
        if self.places is not None and self.site is not ROOT:
            callee = self._callees[self.site[0]]
            self.places.add(MaterialisedAt(callee.original.co_filename, self.site[1], callee.owner))

    def line_of(self, site: Site) -> tuple[str, int]:
        return self._callees[site[0]].original.co_filename, site[1]

    def users_line(self) -> tuple[str, int]:
        """Return the current line, or the line of the user's own code that has led to it."""
        if self.site is ROOT:
            return "", 0
        site, seen = self.site, set()
        while site is not ROOT and site not in seen:
            if not is_installed((line := self.line_of(site))[0]):
                return line
            seen.add(site)
            site = self._callees[site[0]].called_at
        return self.line_of(self.site)

    def credit(self) -> None:
        """Go on following the current function."""
        self._callees[self.site[0]].credit()

    def relay(self) -> Callable[[Prepared], Any]:
        """Return a function that makes a call so that its warnings name the current line."""
        callee = self._callees[self.site[0]]
        file, name = callee.original.co_filename, callee.original.co_name
        code = _RELAY.replace(co_filename=file, co_name=name, co_firstlineno=self.site[1])
        return _Function(code, callee.globals)

    def from_site(self, prepared: Prepared) -> Prepared:
        return _partial(self.relay(), prepared)

    def _follow(
        self, function: Any, arguments: Any, keywords: Any, is_involved: bool
    ) -> Prepared | None:
        """Prepare a call of the rewritten function, or return None if that would not pay."""
        # A generator expression may be advanced on any thread, but the stack serves only one.
        if get_ident() != (self._thread if self.stream_thread is None else self.stream_thread):
            return None
        key = id(function.__code__)
        if (callee := self._callees.get(key)) is None:
            if len(self._callees) >= _MAX_FUNCTIONS:
                return None
            callee = self._callees[key] = _Callee(function)
        if not (callee.takes_images if is_involved else callee.tries):
            return None
        if callee.is_generator and self.stream_thread is None:
            return None
        if is_involved and not callee.pays and _only_tracked(arguments, keywords):
            callee.tracked_tries -= 1
            if callee.tracked_tries < 0:
                return None
        if (code := (_rewritten.get(key) or self._rewrite(callee))[1]) is None:
            return None
        caller = callee.caller = self._callees[self.site[0]]
        callee.owner, callee.called_at = callee.transform or caller.owner, self.site
        if callee.pays:
            caller.credit()
        elif not is_involved:
            callee.tries -= 1
        copy = _Function(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = {**(function.__kwdefaults__ or {}), RUN_PARAMETER: self}
        if _NEEDS_NAME:
            copy.__qualname__ = function.__qualname__
        prepared = _partial(copy, *arguments, **keywords)
        if callee.is_generator:
            outlet = copy.__kwdefaults__[OUTLET_PARAMETER] = iteration.Outlet()
            return _partial(iteration.start, prepared, outlet)
        return prepared

    def _rewrite(self, callee: _Callee) -> tuple[types.CodeType, types.CodeType | None]:
        self.count_one_off()
        if len(_rewritten) >= _MAX_FUNCTIONS:
            _rewritten.clear()
        original = callee.original
        try:
            code = rewritten(original, callee.globals)
        except (Unsupported, RecursionError):
            code = None
        return _rewritten.setdefault(id(original), (original, code))


def _only_tracked(arguments: Any, keywords: Any) -> bool:
    return INVOLVED.intersection(map(type, (*arguments, *keywords.values()))) == {Tracked}
