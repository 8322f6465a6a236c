"""The random generators that a dataset or a sampler owns. Any process."""

import functools
import gc
import itertools
import random
import threading
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker.introspect import code, global_states, walk
from stoker.introspect.libraries import is_library

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_HIDING = type(functools.cache(int)), threading.local, types.GeneratorType
"""Types whose contents only the garbage collector can list."""
_MAX_OBJECTS = 100_000
_MAX_LISTED = 1024  # each generator is seeded for every piece of a batch


def is_owned(value: Any) -> bool:
    kind = type(value)
    return (
        issubclass(kind, _KINDS)
        and not issubclass(kind, random.SystemRandom)
        and not any(value is one for one in _GLOBAL)
    )


def _held(value: Any, shared: "_Shared") -> Iterator[tuple[walk.Step, Any]]:
    """Yield a value's instance and class attributes, its closure, or its items if they are few."""
    kind = type(value)
    if kind is types.BuiltinMethodType and is_owned(value.__self__):
        yield walk.Step("__self__"), value.__self__
    elif kind is types.FunctionType:
        yield from walk.captured(value)
    elif kind is list and len(value) > walk.SHORT and isinstance(value[0], Dataset):
        yield from walk.parts(value, None)
    if issubclass(kind, (set, frozenset)) or not walk.is_open(kind):
        return
    own = dict(walk.parts(value))
    yield from own.items()
    yield from ((step, part) for step, part in shared[kind] if step not in own)


class _Shared(dict[type, list[tuple[walk.Step, Any]]]):
    """The data attributes of each class, which one walk lists only once."""

    def __missing__(self, kind: type) -> list[tuple[walk.Step, Any]]:
        self[kind] = [
            (walk.Step(name), part)
            for base in kind.__mro__
            if base.__module__ != "builtins"
            for name, part in list(vars(base).items())
            if not (hasattr(type(part), "__get__") or name[:2] == name[-2:] == "__")
        ]
        return self[kind]


def _search(objects: Iterable[tuple[walk.Path, Any]]) -> Iterator[tuple[str, Any]]:
    first = itertools.islice(objects, _MAX_OBJECTS)
    return ((walk.spell(path), value) for path, value in first if is_owned(value))


def find(roots: Mapping[str, Any], skip: Collection[Any] = ()) -> dict[str, Any]:
    """Return the generators that the roots hold, by path."""
    skipped, shared = {id(value) for value in skip}, _Shared()
    return dict(_search(walk.walk(roots, lambda x: () if id(x) in skipped else _held(x, shared))))


def reached(roots: Mapping[str, Any]) -> Iterator[tuple[walk.Path, Any]]:
    """Yield the objects that the roots hold, including the user's code and what it names."""
    classes: set[type] = set()
    shared = _Shared()

    def parts(value: Any) -> Iterator[tuple[walk.Step, Any]]:
        yield from _held(value, shared)
        kind = type(value)
        named: Iterable[tuple[str, Any]] = ()
        if kind is types.FunctionType:
            named = code.referents(value)
        elif issubclass(kind, type):
            named = code.members(value)
        elif issubclass(kind, types.ModuleType) and not is_library(value):
            named = [
                (x, y) for x, y in vars(value).items() if x[:2] != "__" and type(y) is not kind
            ]
        elif issubclass(kind, _HIDING):
            inner = gc.get_referents(value)[: walk.SHORT]
            named = [(f"<{at}>", x) for at, x in enumerate(inner) if x is not kind]
        elif issubclass(kind, np.random.BitGenerator) and value is not bit_generator_of(_GLOBAL[1]):
            named = [("<generator>", np.random.Generator(value))]
        elif kind not in classes:
            classes.add(kind)
            named = ((x, y) for x, y in code.members(kind) if x != "__init__")
        yield from ((walk.Step(name), part) for name, part in named)
        if _lists_behaviour(value):
            yield from walk.parts(value, None)

    return walk.walk(roots, parts)


def find_used(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generators that the roots hold or that their code refers to, by path.

    A path decides a generator's seeds, so it names no module: a script has another name in a
    spawned worker. Saved states rely on the paths of `find`, which therefore come first.
    """
    found = find(roots)
    known = set(map(id, found.values()))
    for path, generator in _search(reached(roots)):
        # Seeding a CUDA generator would fail in a fork, and the samples may never use it.
        is_on_cpu = not isinstance(generator, torch.Generator) or generator.device.type == "cpu"
        if is_on_cpu and id(generator) not in known:
            found[f"{path} {len(found)}" if path in found else path] = generator
    return found


def _lists_behaviour(value: Any) -> bool:
    """Return whether this is a long container of generators or transforms, rather than samples."""
    base = walk.container_type(value)
    if base not in (list, tuple, dict) or not walk.SHORT < base.__len__(value) <= _MAX_LISTED:
        return False
    first = next(iter(dict.values(value)) if base is dict else base.__iter__(value))
    return is_owned(first) or callable(first)


def bit_generator_of(generator: Any) -> Any:
    """Return the bit generator of a NumPy `Generator` or `RandomState`, or None."""
    if isinstance(generator, np.random.RandomState):
        return generator._bit_generator
    return generator.bit_generator if isinstance(generator, np.random.Generator) else None


def reseed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        # Setting its state would leave `spawn()` depending on what was spawned before.
        generator.bit_generator.__init__(key)  # type: ignore[misc]
    elif isinstance(generator, np.random.RandomState):
        generator.seed(key & 0xFFFFFFFF)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key)


def state_of(generator: Any) -> Any:
    """Return a generator's state as plain data. This works on the global generators too."""
    if generator is _GLOBAL[0]:
        return global_states.python_state(generator)
    if generator is _GLOBAL[1]:
        return global_states.numpy_state(generator)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        if state["bit_generator"] == "MT19937":  # from a list, this is three times as fast
            state = state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}
        generator.set_state(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        generator.setstate(state)


def states_of(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in found.items()}


def restore_all(found: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in found.keys() & states.keys():
        restore(found[name], states[name])


def with_globals(owned: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(("random", "numpy", "torch"), _GLOBAL, strict=True)) | dict(owned)


GLOBALS = with_globals({})


class Preserved:
    """A context manager that restores the generators' states on exit."""

    def __init__(self, generators: Collection[Any]) -> None:
        self._generators = generators

    def __enter__(self) -> None:
        self._states = [state_of(generator) for generator in self._generators]
        owned = map(bit_generator_of, filter(is_owned, self._generators))
        self._sequences = [(bits, bits.seed_seq) for bits in owned if bits is not None]

    def __exit__(self, *_exception: object) -> None:
        # NumPy keeps what a generator was seeded from beside its state, and spawns from that.
        for bits, sequence in self._sequences:
            if sequence is not None and bits.seed_seq is not sequence:
                bits.__init__(sequence)
        for generator, state in zip(self._generators, self._states, strict=True):
            restore(generator, state)
