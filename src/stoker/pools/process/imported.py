"""What the user's modules hold, found without running any of their code. Any process.

A generator counts as seeded only if two imports, in two processes, gave it the same state.
"""

import contextlib
import copy
import functools
import gc
import importlib.machinery
import itertools
import os
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from stoker.introspect import generators, walk

Path = tuple[str | int, ...]
"""A module's name, and then the name or place of each part on the way."""

_INSTALLED = tuple(
    os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())
)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# No dataset draws from their own generators, but for the global ones, which each worker seeds.
_TRUSTED = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "stoker"}
_ATOMS = {type(None), bool, int, float, complex, str, bytes, types.CodeType}
_MOST_HELD = 256
_SCRIPT = ("__main__", "__mp_main__")


class GeneratorState(NamedTuple):
    """A generator as an import left it."""

    path: Path
    digest: str

    @property
    def name(self) -> str:
        steps = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in self.path)
        return "".join(steps)[1:]


def file_of(name: str) -> str | None:
    path = (walk.instance_dict(sys.modules.get(name)) or {}).get("__file__")
    return path if isinstance(path, str) else None


def is_users(name: object) -> bool:
    """Whether it names the script, or a module that is not installed."""
    if not isinstance(name, str) or name.partition(".")[0] == "stoker":
        return False
    return name in _SCRIPT or _is_outside_packages(file_of(name))


@functools.cache
def _is_outside_packages(path: str | None) -> bool:
    return (
        path is not None
        and path.endswith(tuple(importlib.machinery.all_suffixes()))
        and os.path.dirname(path) != ""  # torch.ops claims to come from "_ops.py"
        and not path.startswith(_INSTALLED)
        and _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))
    )


def user_modules() -> set[str]:
    return set(filter(is_users, list(sys.modules)))


def is_trusted(name: object) -> bool:
    return str(name).partition(".")[0] in _TRUSTED and not is_users(name)


def _is_generator(value: Any) -> bool:
    sources = (np.random.BitGenerator, np.random.SeedSequence)
    if issubclass(type(value), sources):
        return value is not np.random.get_bit_generator()  # type: ignore[attr-defined]
    return generators.is_owned(value)


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    kind = type(value)
    if kind in (list, tuple):
        return enumerate(value[:])
    if kind is types.FunctionType:
        names = ["__defaults__", "__kwdefaults__", "__closure__"]
        if is_users(value.__globals__.get("__name__")):
            names.append("__globals__")  # a script that is imported again has only a copy of them
        return [*vars(value).items(), *((name, getattr(value, name)) for name in names)]
    if issubclass(kind, type):
        if is_trusted(vars(value).get("__module__", "builtins")):
            return ()
        return (dict(vars(value)) | {"__bases__": value.__bases__}).items()
    if issubclass(kind, np.random.Generator):
        return [("seed_seq", value.bit_generator.seed_seq)]
    if issubclass(kind, np.ndarray) and value.dtype.hasobject:
        return enumerate(np.asarray(value).ravel().tolist())
    if issubclass(kind, types.ModuleType) or _is_generator(value) or kind.__module__ == "logging":
        return ()
    if kind is dict:
        named = [(key, part) for key, part in list(value.items()) if type(key) in (str, int)]
        if len(named) == len(value):
            return named
    attributes = walk.own_attributes(value)
    own = walk.instance_dict(value)
    # The collector also sees into partials, bound methods, cells, caches and extension types.
    return [*attributes.items(), *enumerate(x for x in gc.get_referents(value) if x is not own)]


def reach(
    modules: Iterable[str], enters: Callable[[Any], bool] = lambda _value: True
) -> Iterator[tuple[Path, Any]]:
    """The globals of each module, and every object that they lead to short of another module."""
    spaces = {name: walk.instance_dict(module) for name, module in list(sys.modules.items())}
    seen = {id(one): one for one in (*spaces.values(), *generators.GLOBALS.values())}
    names = sorted(set(modules) - {"__mp_main__"})
    queue = deque[tuple[Path, Any]](((x,), spaces[x]) for x in names if spaces.get(x))
    while queue:
        path, value = queue.popleft()
        yield path, value
        for step, part in _parts(value):
            kind = type(part)
            if kind in _ATOMS or id(part) in seen or step in ("__spec__", "__loader__"):
                continue
            if not (kind is tuple and _ATOMS.issuperset(map(type, part))) and enters(part):
                seen[id(part)] = part
                queue.append(((*path, step), part))


def values_in(root: Any) -> Iterator[Any]:
    """The first numbers and texts that it holds as arguments, in closures or as attributes."""
    queue, seen = deque([root]), {id(root)}
    while queue and len(seen) < _MOST_HELD:
        for step, part in itertools.islice(_parts(queue.popleft()), _MOST_HELD):
            if type(part) in _ATOMS:
                yield from [part] * (type(part) is not types.CodeType)
            elif step != "__globals__" and id(part) not in seen and not isinstance(part, type):
                seen.add(id(part))
                queue.append(part)


def find_generators(named: Iterable[str]) -> dict[GeneratorState, Any]:
    """In the user's modules, and in the installed ones that a spec names."""
    modules = user_modules() | {name for name in named if not is_trusted(name)}
    found = ((path, _drawable(value)) for path, value in reach(modules) if _is_generator(value))
    return {GeneratorState(path, _digest(generator)): generator for path, generator in found}


def _drawable(value: Any) -> Any:
    return np.random.Generator(value) if isinstance(value, np.random.BitGenerator) else value


def _digest(generator: Any) -> str:
    if isinstance(generator, np.random.SeedSequence):
        state = generator.entropy, generator.spawn_key
    else:
        state = generators.state_of(generator)
    return xxh3_128_hexdigest(repr(_plain(state)).encode())


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, (np.ndarray, torch.Tensor)) else state


def _rewound(generator: Any) -> Any:
    """A copy as it was before any draw, for the kinds that remember their seed."""
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        return np.random.Generator(type(bits)(copy.copy(bits.seed_seq)))
    if isinstance(generator, torch.Generator) and generator.device.type == "cpu":
        return torch.Generator().manual_seed(generator.initial_seed())
    return generator


def are_seeded(states: Iterable[GeneratorState]) -> dict[GeneratorState, bool]:
    """For each that another process saw, whether this one's import came to the same state."""
    opened: dict[Path, dict[str | int, Any]] = {}
    verdicts = dict.fromkeys(states, False)
    for state in verdicts:
        path = state.path
        with contextlib.suppress(Exception):  # the program has put something else there
            value = vars(sys.modules[str(path[0])])
            for end in range(1, len(path)):
                if path[:end] not in opened:
                    opened[path[:end]] = dict(_parts(value))
                value = opened[path[:end]][path[end]]
            if _is_generator(value):
                value = _drawable(value)
                verdicts[state] = state.digest in (_digest(value), _digest(_rewound(value)))
    return verdicts
