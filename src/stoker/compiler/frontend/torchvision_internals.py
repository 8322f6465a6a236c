"""What the entries of both modes rely on inside torchvision. Any process."""

import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from stoker.compiler.registry import Guard
from stoker.introspect.libraries import package_of


def v2_methods(transform: type) -> tuple[str, str, str]:
    """Return the methods that check a transform's inputs, draw its parameters and apply them."""
    if hasattr(transform, "make_params"):
        return "check_inputs", "make_params", "transform"
    return "_check_inputs", "_get_params", "_transform"


def _reached(function: Any, seen: set[Any]) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each function that a function may call."""
    if type(function) is not types.FunctionType or function in seen:
        return
    seen.add(function)
    if package_of(function) == "torchvision":
        names, space = function.__code__.co_names, function.__globals__
        modules = [x for x in map(space.get, names) if type(x) is types.ModuleType]
        for owner in (sys.modules[space["__name__"]], *modules, Image.Image, torch.Tensor):
            for name in names:
                if callable(
                    found := getattr(owner, name, None)
                    if isinstance(owner, type)
                    else vars(owner).get(name)
                ):
                    yield owner, name
                    yield from _reached(found, seen)


class Callees(Guard):
    """Guards the functions that torchvision calls. They are found at first use, to save time."""

    def __init__(self, *functions: Any) -> None:
        self._functions = functions

    def holds(self) -> bool:
        if self._functions:
            seen: set[Any] = set()
            super().__init__(
                dict.fromkeys(x for one in self._functions for x in _reached(one, seen))
            )
            self._functions = ()
        return super().holds()
