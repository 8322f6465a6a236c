"""A check that the library code which a substitute stands for is still in place. Any process."""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from stoker.introspect.libraries import is_unpatched


class Originals:
    """Functions, methods and properties, given for each module as paths with spaces between."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = paths
        self._seen: list[Any] | None = None

    @functools.cached_property
    def _places(self) -> tuple[list[Any], list[str]]:
        owners, names = [], []
        for module, paths in self._paths.items():
            for path in paths.split():
                *outer, name = path.split(".")
                owners.append(functools.reduce(getattr, outer, sys.modules[module]))
                names.append(name)
        return owners, names

    def hold(self) -> bool:
        """Return whether each one exists and is the library's own."""
        try:
            owners, names = self._places
            found = list(map(getattr, owners, names))
        except (AttributeError, KeyError):
            return False
        if found != self._seen:
            if not all(map(_is_original, found, owners)):
                return False
            self._seen = found
        return True


def _is_original(member: Any, owner: Any) -> bool:
    function = member.fget if type(member) is property else member
    if inspect.isclass(function) or inspect.isroutine(function):
        return is_unpatched(function, owner)
    return False


def has_own_methods(instance: Any) -> bool:
    """Return whether an attribute of the instance hides a method of its class."""
    kind: Any = type(instance)
    return not _methods_of(kind).isdisjoint(vars(instance))


@functools.lru_cache(32)
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def inherits(instance: Any, base: type, name: str) -> bool:
    """Return whether the instance's method of that name is the base class's."""
    return getattr(type(instance), name, None) is getattr(base, name) and name not in vars(instance)


def is_release(package: str, *majors: str) -> bool:
    """Return whether the imported package has one of those major versions."""
    return str(getattr(sys.modules.get(package), "__version__", "")).partition(".")[0] in majors
