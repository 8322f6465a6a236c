"""The one table of rules. Any process.

A rule is for one function object, so a subclass's method or a replaced function has none.
"""

import importlib
import logging
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

Mode = Literal["batch", "loop", "draw"]

_LIBRARIES = {"numpy", "torch", "torchvision", "pandas", "PIL", "h5py"} | sys.stdlib_module_names
_waiting = {
    "builtins": "python",
    "numpy": "arrays",
    "torch": "indexing",
    "random": "draws",
    "pandas": "frames",
    "stoker.data.frames": "shared_frames",
    "h5py": "hdf5",
    "PIL.Image": "pillow",
    "torchvision.transforms.functional": "vision",
    "torchvision.transforms.v2": "vision_v2",
}
"""The module of rules for each library, until the user's program has imported that library."""


def package_of(function: Any) -> str:
    """A wrapper can copy `__module__`, but not the globals that its code runs in."""
    if type(function) is types.FunctionType:
        name = function.__globals__.get("__name__")
    elif type(function).__name__ == "cython_function_or_method":
        name = function.__module__
    else:
        name = (function if isinstance(function, type) else type(function)).__module__
    return str(name).partition(".")[0]


def is_stock(function: Any) -> bool:
    function = function.__func__ if type(function) is types.MethodType else function
    return package_of(function) in _LIBRARIES and type(function).__module__ != "functools"


class Watch:
    """Tells whether attributes of modules and classes still are the library's own functions."""

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        pairs = list(places)
        self._owners, self._names = [x for x, _ in pairs], [x for _, x in pairs]
        self._nothing = [None] * len(pairs)
        self._seen: list[Any] | None = None

    def holds(self) -> bool:
        now = list(map(getattr, self._owners, self._names, self._nothing))
        if now != self._seen:
            if not all(map(is_stock, now)):
                return False
            self._seen = now
        return True


@dataclass(slots=True, eq=False)
class Rule:
    name: str
    function: Any
    handler: Callable[..., Any]
    """Called in the function's place, with the run and this rule before its arguments."""
    mode: Mode = "batch"
    kernel: Callable[..., Any] | None = None
    """From the result's form and the arguments, its values for the whole batch, or None."""
    is_fresh: bool = False
    """Whether its result is always in new memory."""
    takes_lists: bool = False
    most_arguments: int = 99
    """By position. The next one would be written to."""
    watch: Watch | None = None
    """The functions that it calls in turn."""


RULES: dict[int, Rule] = {}
"""By the id of the function."""


def define(owner: Any, names: str, handler: Callable[..., Any], **details: Any) -> list[Rule]:
    """A rule for each of those functions that the installed library has."""
    prefix = getattr(owner, "__name__", "").lstrip("_")
    if isinstance(owner, type) and owner.__module__ != "builtins":
        prefix = f"{package_of(owner)}.{prefix}"
    rules = []
    for name in names.split():
        if (function := getattr(owner, name, None)) is not None and is_stock(function):
            full_name = f"{prefix}.{name}".removeprefix("builtins.")
            rules.append(Rule(full_name, function, handler, **details))
            RULES[id(function)] = rules[-1]
    return rules


def load_rules() -> None:
    """Import the rules of each library in use. Those that do not fit its version are left out."""
    for library, rules in [x for x in _waiting.copy().items() if x[0] in sys.modules]:
        try:
            importlib.import_module(f"stoker.compiler.rules.{rules}")
        except Exception:
            logging.getLogger("stoker").debug("The rules for %s are off.", library, exc_info=True)
        _waiting.pop(library, None)
