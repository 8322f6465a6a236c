"""Wraps a framework's function without importing the framework. Runs in the trainer."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Wrapper = Callable[..., Any]
"""A replacement for a function. It receives the original function, and then the arguments."""


def wrap_on_import(module: str, name: str, wrapper: Wrapper) -> None:
    """Wrap a module's function or method now, or as soon as the module is imported."""
    _wrappers.setdefault(module, {})[name] = wrapper
    if module in sys.modules:
        _wrap_all(sys.modules[module])
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _wrap_all(module: ModuleType) -> None:
    for path, wrapper in _wrappers.get(getattr(module, "__name__", ""), {}).items():
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        function = getattr(owner, name, None)
        if isinstance(function, FunctionType) and function not in _wrapped:
            _wrap(owner, name, function, wrapper)
            _wrapped.add(getattr(owner, name))


def _redirect(*arguments: Any, _target: Wrapper, **keywords: Any) -> Any:
    return _target(*arguments, **keywords)


def _wrap(owner: object, name: str, function: FunctionType, wrapper: Wrapper) -> None:
    """Wrap in place, since `from framework import function` may have run before stoker's import."""
    if function.__closure__:  # the code of a function with a closure cannot be swapped
        outer = functools.wraps(function)(
            lambda *given, **named: wrapper(function, *given, **named)
        )
        setattr(owner, name, outer)
        return
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    function.__kwdefaults__ = {"_target": functools.partial(wrapper, original)}
    function.__code__, function.__defaults__ = _redirect.__code__, None
    vars(function)["__wrapped__"] = original


class _FrameworkLoader:
    """A proxy for a module's import loader, which wraps its functions once the module has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _wrap_all(module)


class _Finder:
    """An import hook that lets other finders find a module, and then replaces its loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name not in _wrappers:
            return None
        later = [
            x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")
        ]
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _FrameworkLoader(spec.loader)
        return spec  # type: ignore[no-any-return]


_wrappers: dict[str, dict[str, Wrapper]] = {}
_wrapped: set[object] = set()
_finder = _Finder()
