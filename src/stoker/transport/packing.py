"""Pickles a spec for workers that were not forked from the trainer.

`pack` runs in the trainer, and `unpack` in each worker. Objects are pickled as multiprocessing does
for a spawn, so shared objects stay shared. Code that cannot be imported is pickled by value,
with the globals that it uses. Arrays and tensors are copied into one block that all workers map,
and a memmap goes as its path.
"""

import collections
import functools
import io
import operator
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from stoker import torch_internals
from stoker.introspect import exclusion, walk
from stoker.introspect.columns import memmap_under
from stoker.introspect.exclusion import Target
from stoker.system.memory import File
from stoker.transport import codec, tokens
from stoker.transport.codec import Serializer
from stoker.transport.shared_blob import SharedBlob

_CACHED_FUNCTION = type(functools.cache(int))
_REMEDY = (
    "Open it in each worker on first use (stoker.per_worker does that), {}or use "
    "multiprocessing_context='fork', which sends nothing."
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_files: list[File] = []


class Unsendable(pickle.PicklingError, TypeError):
    pass


class Package(NamedTuple):
    blob: SharedBlob
    files: list[File]
    modules: list[str]
    """The modules that loading the package imports, in order."""
    kept: list[object]
    """Objects that must stay alive while a worker may still load the package."""


class _Descriptor(NamedTuple):
    place: int

    def detach(self) -> int:
        return File.duplicate(_files[self.place].descriptor).detach()


class _Handle(NamedTuple):
    """Loads as the descriptor itself, which is what the reducers expect on Windows."""

    ticket: _Descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _Descriptor.detach, (self.ticket,)


class _Spawning:
    """Imitates the `Popen` that multiprocessing's reducers expect during a spawn."""

    DupFd = operator.attrgetter("ticket")

    def __init__(self) -> None:
        self.files: list[File] = []

    def duplicate_for_child(self, descriptor: int) -> _Handle:
        self.files.append(File.duplicate(descriptor))
        return _Handle(_Descriptor(len(self.files) - 1))


def _ticket(descriptor: int) -> _Descriptor:
    spawning: Any = context.get_spawning_popen()
    return spawning.duplicate_for_child(descriptor).ticket  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Exported:
    """Pickles as the extension type that a module holds under this name."""

    module: str
    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(sys.modules[self.module], self.name)(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.module}:{self.name}",)


def exported(value: object) -> Exported | None:
    """Find where an extension type with a wrong `__module__` is exported, or return None.

    For example, `lmdb.open` claims to be in builtins. pickle refuses such a type, and cloudpickle
    would send an empty shell of it.
    """
    if (
        not isinstance(value, type)
        or value.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    ):
        return None
    return _find_export(value)


@functools.cache
def _find_export(kind: type) -> Exported | None:
    if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind:
        return None
    holders = [
        (module, name)
        for module, space in list(sys.modules.items())
        for name, part in list((walk.instance_dict(space) or {}).items())
        if part is kind and module not in ("__main__", "__mp_main__")
    ]
    # Prefer the standard library or the extension itself to a module that imported the type.
    holders.sort(key=lambda holder: (_is_source(holder[0]), holder[1] != kind.__name__))
    return Exported(*holders[0]) if holders else None


def _is_source(module: str) -> bool:
    path = (walk.instance_dict(sys.modules[module]) or {}).get("__file__")
    return module not in sys.stdlib_module_names and str(path).endswith(".py")


class CodeSerializer(Serializer, cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the classes and functions that a worker could not import."""

    def __init__(self, main_names: Collection[str]) -> None:
        super().__init__()
        self._main_names = main_names
        self._modules: dict[str | None, None] = {}
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tokens:
            return _first, (value.content, _Adoption())
        if kind is _Adoption:
            return tokens.adopt, (tokens.issue(self.by_value),)
        if not issubclass(kind, (type, types.FunctionType, _CACHED_FUNCTION)):
            if issubclass(kind, types.ModuleType):
                self._modules[value.__name__] = None
            return Serializer.reducer_override(self, value)
        if (export := exported(value)) is not None:
            self._modules[export.module] = None
            return export.__reduce__()
        in_main = value.__module__ == "__main__"
        if in_main and self._worker_has(value):
            return NotImplemented
        if kind is _CACHED_FUNCTION and (in_main or "<" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = cloudpickle.Pickler.reducer_override(self, value)
        if reduced is NotImplemented:
            self._modules[value.__module__] = None
        else:
            self.by_value.append(value)
        return reduced

    @property
    def modules(self) -> list[str]:
        """The modules that loading the pickle imports, in order, except the script."""
        return [name for name in self._modules if name and name not in ("__main__", "__mp_main__")]

    def _worker_has(self, value: Any) -> bool:
        names = value.__qualname__.split(".")
        found: Any = sys.modules["__main__"]
        for name in names:
            found = getattr(found, name, None)
        return names[0] in self._main_names and found is value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Tokens(NamedTuple):
    """Unpickles as its content, and gives the worker tokens for the code that was sent by value."""

    content: object


class _Adoption:
    """A marker that is pickled last, when everything sent by value is known."""


def _first(content: object, _adopted: None) -> object:
    return content


class SpecSerializer(CodeSerializer):
    def __init__(self, main_names: Collection[str], excluded: Iterable[Target]) -> None:
        super().__init__(main_names)
        self.kept: list[object] = []
        self.recent: collections.deque[object] = collections.deque(maxlen=256)
        self._excluded: dict[int, list[Target]] = {}
        for target in excluded:
            self._excluded.setdefault(id(target.owner), []).append(target)

    def moves(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_shared()

    def is_sliver(self, size: int, storage_size: int) -> bool:
        return False  # so that the rows of one tensor still share its storage

    def reducer_override(self, value: Any) -> Any:
        self.recent.append(value)
        kind = type(value)
        if id(value) in self._excluded:
            return exclusion.reduce_without(value, self._excluded[id(value)])
        if kind is torch.UntypedStorage and value.device.type == "cpu" and value.is_shared():
            self.kept.append(value)
            if (reduced := _reduce_shared(value)) is not None:
                return reduced
        elif issubclass(kind, np.ndarray) and (reduced := _reduce_mapped(value)) is not None:
            return reduced
        elif kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")  # cloudpickle would send its text
        elif kind is getattr(reduction, "DupHandle", None):  # only one process could load it
            file = File(value.detach())
            return _Descriptor, tuple(_ticket(file.descriptor))
        elif str(kind.__module__).startswith("multiprocessing"):
            self.kept.append(value)
        return super().reducer_override(value)


def _reduce_shared(storage: torch.UntypedStorage) -> Any:
    """Reduce a shared storage for many workers. torch's reducer allows only one load per pickle."""
    if not storage.nbytes():
        return None
    if torch.multiprocessing.get_sharing_strategy() == "file_system":
        return _open_named, torch_internals.shared_name(storage)
    descriptor, size = torch_internals.shared_descriptor(storage)
    if descriptor < 0:
        return None
    return _open_shared, (_ticket(descriptor), size)


def _open_named(manager: bytes, name: bytes, size: int) -> torch.UntypedStorage:
    # The trainer's reference keeps the file alive, so a worker need not release one at exit.
    return torch_internals.open_shared_name(manager, name, size)


def _open_shared(descriptor: _Descriptor, size: int) -> torch.UntypedStorage:
    return torch_internals.open_shared_descriptor(_files[descriptor.place].descriptor, size)


def _reduce_mapped(array: Any) -> Any:
    root = memmap_under(array)
    if root is None or not array.size or not os.path.isfile(root.filename or ""):
        return None
    source = (
        os.fspath(root.filename or ""),
        "r" if root.mode == "r" else "r+",
        root.offset,
        root.nbytes,
    )
    layout = array.shape, array.dtype, array.ctypes.data - root.ctypes.data, array.strides
    return _open_mapped, (isinstance(array, np.memmap), source, layout)


def _open_mapped(as_memmap: bool, source: tuple[Any, ...], layout: tuple[Any, ...]) -> Any:
    (path, mode, offset, size), (shape, dtype, start, strides) = source, layout
    root = np.memmap(path, np.uint8, mode, offset, (size,))
    array = np.ndarray.__new__(
        np.memmap if as_memmap else np.ndarray, shape, dtype, root, start, strides
    )
    if as_memmap:
        array.__array_finalize__(root)
    return array


def pack(
    content: object, roots: Mapping[str, Any], excluded: list[Target], main_names: Collection[str]
) -> Package:
    """Pickle `content` for spawned workers.

    An error names the bad object by a path from `roots`.
    """
    serializer, spawning = SpecSerializer(main_names, excluded), _Spawning()
    outer = context.get_spawning_popen()
    context.set_spawning_popen(spawning)  # type: ignore[arg-type]
    try:
        serialized = serializer.serialize(Tokens(content))
    except Exception as error:
        raise Unsendable(blame(roots, serializer.recent, error, _REMEDY)) from error
    finally:
        context.set_spawning_popen(outer)
    kept = serializer.kept + serializer.by_value
    return Package(SharedBlob.of(serialized), spawning.files, serializer.modules, kept)


def unpack(blob: SharedBlob, files: list[File]) -> Any:
    _files[:] = files
    return blob.open(private=True)


def serialize_code(value: object, main_names: Collection[str]) -> codec.Serialized:
    return CodeSerializer(main_names).serialize(Tokens(value))


def _all_parts(value: Any) -> Iterator[tuple[walk.Step, Any]]:
    found = walk.own_attributes(value)
    if type(value) is types.FunctionType:
        found |= {name: value.__globals__.get(name) for name in value.__code__.co_names}
        yield from walk.captured(value)
    elif isinstance(value, type):
        found = dict(vars(value)) if value.__module__ == "__main__" else {}
    elif isinstance(value, types.ModuleType):
        found = {}
    elif type(value).__module__ == "__main__":
        found["__class__"] = type(value)
    yield from walk.parts(value, None)
    yield from ((walk.Step(name), part) for name, part in found.items())


def blame(roots: Mapping[str, Any], recent: Iterable[object], error: Exception, remedy: str) -> str:
    """Return a message that names the object which could not be pickled.

    The pickler failed at the last object that it saw, or inside one that it saw shortly before.
    """
    suspects = {id(value): place for place, value in enumerate(recent)}
    found = [
        (suspects[id(value)], path)
        for path, value in walk.walk(roots, _all_parts)
        if id(value) in suspects and not isinstance(value, type)
    ]
    where = walk.spell(max(found, key=lambda pair: pair[0])[1]) if found else "The dataset"
    name = where.removeprefix("dataset.")
    plain = name != where and all(part.isidentifier() for part in name.split("."))
    excluding = f"pass exclude=[{name!r}] if workers do not need it, " if plain else ""
    return f"{where} cannot be sent to the workers: {error}. {remedy.format(excluding)}"
