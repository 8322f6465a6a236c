"""Reading the user's objects, classes and functions, without running their code. Any process."""

import types
from typing import Any

from stoker.compiler.batch.rewrite import rewritten
from stoker.compiler.frontend.calls import MISSING as MISSING
from stoker.compiler.frontend.calls import class_member


class Lookup:
    """It reads afresh each time, so that a change is seen when torch would see it."""

    def __init__(self) -> None:
        self._twins: dict[types.FunctionType, tuple[types.CodeType, types.FunctionType]] = {}

    def member(self, kind: type, name: str) -> Any:
        return class_member(kind, name)

    def field(self, owner: Any, name: str) -> Any:
        """From the dictionary of an instance or a module."""
        return _dictionary(owner).get(name, MISSING)

    def has_any(self, owner: Any, names: tuple[str, ...]) -> bool:
        """Whether one of those fields, each a container of Python's or None, holds anything."""
        return any(map(_dictionary(owner).get, names))

    def builtin(self, owner: Any, name: str) -> Any:
        """An attribute that one of Python's own types keeps outside a dictionary."""
        return getattr(owner, name)

    def checked(self) -> set[Any]:
        """Where a run notes the watches that hold."""
        return set()

    def root(self, dataset: Any) -> Any:
        return dataset

    def is_frozen(self, container: Any) -> bool:
        """False if a snapshot has had to leave some of its items as they are."""
        return True

    def is_uniform(self, container: Any) -> bool:
        """Whether its items are known to be of one immutable type."""
        return False

    def function(self, function: types.FunctionType) -> types.FunctionType:
        """Its rewritten twin."""
        original, twin = self._twins.get(function, (None, function))
        if original is not function.__code__:
            original, cells = function.__code__, function.__closure__
            code = rewritten(original)
            if cells is not None:
                cells = tuple([cells[original.co_freevars.index(x)] for x in code.co_freevars])
            twin = types.FunctionType(code, function.__globals__, None, None, cells)
            self._twins[function] = original, twin
        twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return twin


def _dictionary(owner: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
