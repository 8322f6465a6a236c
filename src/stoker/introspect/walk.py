"""Walks an object's parts without running any of its code. Any process."""

import contextlib
import enum
import functools
import itertools
import pathlib
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class Step(NamedTuple):
    key: Any
    is_attribute: bool = True


Path = tuple[Step, ...]
"""The steps from a root to an object. The first step names the root, such as the dataset."""

SHORT = 64
"""Containers up to this length are walked item by item."""

VALUES = (type(None), int, float, complex, str, bytes, range, enum.Enum, pathlib.PurePath)
VALUES += (np.number, np.bool_, np.datetime64, np.dtype, torch.dtype, torch.device)  # type: ignore[assignment]
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
CALLS = (types.MethodType, functools.partial)

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_MACHINERY = {"asyncio", "concurrent", "h5py", "logging", "multiprocessing", "queue", "threading"}


def remembered(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(4096)(function)


def is_data(kind: type) -> bool:
    """Return whether this is a value, array or tensor type, whose attributes no search visits."""
    return issubclass(kind, (*VALUES, np.ndarray, torch.Tensor))


@remembered
def is_open(kind: type) -> bool:
    """Return whether searches may look at the attributes of objects of this type."""
    return not (
        is_data(kind)
        or issubclass(kind, (*_CODE, torch.utils.data.DataLoader))
        or str(kind.__module__).partition(".")[0] in _MACHINERY
    )


@remembered
def slots(kind: type) -> list[Any]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def instance_dict(value: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def own_attributes(value: Any) -> dict[str, Any]:
    found = dict(instance_dict(value) or {})
    for slot in slots(type(value)):
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def rebind(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, bypassing the owner's `__setattr__` and properties."""
    for slot in slots(type(owner)):
        if slot.__name__ == name:
            slot.__set__(owner, value)
            return
    if (attributes := instance_dict(owner)) is not None:
        attributes[name] = value


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that are part of a dataset's content."""
    kind = type(value)
    if not is_open(kind):
        return {}
    if kind is types.MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    found = own_attributes(value)
    if (parts := getattr(kind, "_stoker_parts", None)) is not None:
        return {name: found[name] for name in parts(value) if name in found}
    return found


def container_type(value: Any) -> Any:
    """Return the value's built-in container type, whose methods bypass a subclass's, or None."""
    kind = type(value)
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def parts(value: Any, longest: int | None = SHORT) -> Iterator[tuple[Step, Any]]:
    """Yield the value's attributes, and its items if it is a container of at most `longest`."""
    for name, part in attributes(value).items():
        yield Step(name), part
    base = container_type(value)
    if base is not None and (longest is None or base.__len__(value) <= longest):
        for key, part in _items(value, base):
            yield Step(key, False), part


def _items(value: Any, base: Any) -> Iterable[tuple[Any, Any]]:
    """Return items from a copy made in one call, so another thread cannot resize it meanwhile."""
    if base is not dict:
        return enumerate(list(itertools.chain.from_iterable(map(base.__iter__, [value]))))
    both = list(itertools.chain(dict.keys(value), dict.values(value)))
    return zip(both, both[len(both) // 2 :], strict=False)


def captured(function: types.FunctionType) -> Iterator[tuple[Step, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield Step(name), cell.cell_contents


def walk(
    roots: Mapping[str, Any], parts_of: Callable[[Any], Iterable[tuple[Step, Any]]] = parts
) -> Iterator[tuple[Path, Any]]:
    """Yield each object that the roots reach, once, with its shortest path."""
    queue: deque[tuple[Path, Any]] = deque(((Step(name),), root) for name, root in roots.items())
    seen: dict[int, Any] = {}
    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            queue.extend(
                ((*path, step), part)
                for step, part in parts_of(value)
                if not issubclass(type(part), VALUES)
            )


def follow(roots: Mapping[str, Any], path: Path) -> Any:
    value = roots[path[0].key]
    for key, is_attribute in path[1:]:
        if is_attribute:
            value = attributes(value)[key]
        elif (base := container_type(value)) is dict:
            value = dict.__getitem__(value, key)
        else:
            value = next(itertools.islice(base.__iter__(value), key, None))
    return value


def spell(path: Path) -> str:
    return "".join(f".{key}" if attribute else f"[{key!r}]" for key, attribute in path)[1:]
