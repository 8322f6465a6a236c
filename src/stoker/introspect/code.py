"""The objects that the user's code refers to by name, found without running it. Any process."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from stoker.introspect import walk
from stoker.introspect.libraries import is_library, is_users


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[tuple[str, str], ...]:
    """Return each name in the code and its inner functions, with the operation that uses it."""
    found = [(x.argval, x.opname) for x in dis.get_instructions(code) if x.opcode in dis.hasname]
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            found += _names(constant)
        elif type(constant) is str and constant.isidentifier():
            found.append((constant, "LOAD_CONST"))  # perhaps for `getattr`
    return tuple(dict.fromkeys(found))


def names_in(code: types.CodeType) -> set[str]:
    """Return the names that the code and its inner functions spell out, without their strings."""
    inner = (names_in(x) for x in code.co_consts if type(x) is types.CodeType)
    return set(code.co_names).union(*inner)


def names(function: types.FunctionType) -> list[str]:
    """Return the globals and attributes that a function may use."""
    return list(dict.fromkeys(name for name, _ in _names(function.__code__)))


def referents(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield a function's captured values, defaults and globals, and what it takes from modules."""
    space, used = function.__globals__, names(function)
    found = [(step.key, value) for step, value in walk.captured(function)]
    found += walk.own_attributes(function).items()
    if is_library(function):
        yield from found
        return
    found += ("__defaults__", function.__defaults__), ("__kwdefaults__", function.__kwdefaults__)
    for name, operation in _names(function.__code__):
        if operation == "IMPORT_NAME":
            found += ((name, module) for module in _imported(name, space.get("__package__")))
        elif name in space and (operation in ("LOAD_GLOBAL", "LOAD_NAME") or "globals" in used):
            found.append((name, space[name]))
    modules: set[int] = set()
    for name, value in found:  # which grows meanwhile
        if not issubclass(type(value), types.ModuleType):
            yield name, value
        elif id(value) not in modules and not is_library(value):
            modules.add(id(value))
            inner = vars(value)
            wanted = [*used, *_gettable(value)] if "getattr" in used else used
            found += ((f"{name}.{x}", inner[x]) for x in wanted if x in inner and x[:2] != "__")


def _gettable(module: types.ModuleType) -> list[str]:
    """Return the names that `getattr` may take from a module, without its installed modules.

    Those would lead through whole packages, such as sympy, and are followed only by name.
    """
    return [
        name
        for name, value in list(vars(module).items())
        if not issubclass(type(value), types.ModuleType) or is_users(vars(value).get("__name__"))
    ]


def _imported(name: str, package: str | None) -> list[Any]:
    """Return the loaded modules that an import statement in that package may mean."""
    parts = package.split(".") if package else []
    relative = (".".join(filter(None, [*parts[:end], name])) for end in range(len(parts), -1, -1))
    return [sys.modules[x] for x in (*relative, name.partition(".")[0]) if x in sys.modules]


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and class attributes that a class has from the user's code."""
    for base in kind.__mro__:
        for name, member in list(vars(base).items()) if not is_library(base) else ():
            if (wrapper := type(member)) is staticmethod or wrapper is classmethod:
                yield name, member.__func__
            elif wrapper is property:
                yield name, member.fget
            elif wrapper is functools.cached_property or wrapper is functools.partialmethod:
                yield name, member.func
            elif wrapper is types.FunctionType or name[:2] != "__":
                yield name, member
