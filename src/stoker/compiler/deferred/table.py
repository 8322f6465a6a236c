"""The rules of the deferred mode, each for one function object. Any process."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.compiler.table import Watch, is_stock

Prepared = Callable[[], Any]
"""A call that is ready. The rewritten function makes it, so that it is the caller."""

_waiting = {
    "builtins": "python",
    "numpy": "readers",
    "cv2": "opencv",
    "torchvision.io": "vision_io",
    "PIL.Image": "pillow",
    "torchvision.transforms.functional": "vision",
    "torchvision.transforms.v2": "vision_v2",
}


class Rule(NamedTuple):
    function: Any
    handler: Callable[..., Prepared | None]
    """Called in the function's place. It gives None, and has done nothing, if it cannot be sure."""
    needs_image: bool = True
    """Whether it is only for calls that are given a stand-in or an image."""


RULES: dict[int, Rule] = {}
"""By the id of the function."""
WATCHES: list[Watch] = []
"""The functions that those with rules would call in turn."""
REFRESHERS: list[Callable[[], None]] = []
UNKNOWN_LIBRARIES: dict[str, str] = {}
"""The libraries whose rules could not be loaded, each with the error."""


def given(value: Any) -> Prepared:
    return [value].pop


def define(
    owner: Any, names: str, handler: Callable[..., Any], *, needs_image: bool = True
) -> None:
    """A rule for each of those functions that the installed library has."""
    for name in names.split():
        if (function := getattr(owner, name, None)) is not None and is_stock(function):
            RULES[id(function)] = Rule(function, handler, needs_image)


def load_rules() -> None:
    """Load the rules of the imported libraries. A library whose internals differ gets none."""
    for library in [name for name in _waiting if name in sys.modules]:
        if (module := _waiting.get(library)) is None:
            continue
        known, watches, refreshers = set(RULES), len(WATCHES), len(REFRESHERS)
        try:
            importlib.import_module(f"stoker.compiler.deferred.rules.{module}")
        except Exception as error:
            for key in RULES.keys() - known:
                del RULES[key]
            del WATCHES[watches:], REFRESHERS[refreshers:]
            UNKNOWN_LIBRARIES[library] = f"{type(error).__name__}: {error}"
        _waiting.pop(library, None)


def rules_hold() -> bool:
    """Asked before each batch, or piece of one."""
    load_rules()
    for refresh in REFRESHERS:
        refresh()
    return all(watch.holds() for watch in WATCHES)
