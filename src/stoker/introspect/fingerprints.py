"""Fingerprints what an object holds besides references, such as an array's memory. Any process.

Nothing is sampled. Memory is hashed in full, and opaque objects are compared by identity.
"""

import array
import datetime
import decimal
import enum
import functools
import pathlib
import pickle
import random
import re
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from operator import getitem, methodcaller
from typing import Any

import numpy as np
import torch
import xxhash

from stoker import torch_internals
from stoker.introspect import generators, walk
from stoker.introspect.columns import is_pandas, memmap_under
from stoker.system import host
from stoker.system.memory import File, bytes_at
from stoker.torch_internals import is_plain

_LOOK_UP_BYTES = 256 << 20  # from this size on, it pays to ask whether the memory is a file
_CHUNK_BYTES = 256 << 10  # a copy of this size stays in the processor's cache
_ATOMS = (*walk.VALUES, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__"
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_UNREAD = {"pyarrow", "torch"}  # their pickles may read a whole file, or a device
if sys.version_info >= (3, 12):
    _UNREAD.add("itertools")  # pickling these warns


@dataclass(frozen=True, eq=False)
class Same:
    """Compares by identity. It keeps the object alive, so that no other can take its address."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


@walk.remembered
def is_atom(kind: type) -> bool:
    """Return whether objects of this type are immutable."""
    if issubclass(kind, (enum.Enum, pathlib.PurePath, re.Pattern)):
        return True
    bare = not (kind.__dictoffset__ or walk.slots(kind))
    return issubclass(kind, _ATOMS) and (bare or is_pandas(kind))


def atom_fingerprint(value: Any) -> object:
    """Return the type and value, using `repr` where `==` is wrong: for nan, and for -0.0."""
    kind = type(value)
    exact = issubclass(kind, (int, str, bytes, enum.Enum))
    return kind, value if exact else repr(value)


def generator_digest(generator: Any) -> int:
    state = generators.state_of(generator)
    plain = state.numpy() if isinstance(state, torch.Tensor) else state
    return xxhash.xxh3_128_intdigest(pickle.dumps(plain))


def _digest(chunks: Iterable[Any]) -> bytes:
    return b"".join(xxhash.xxh3_128_digest(memoryview(chunk)) for chunk in chunks)


def _is_a_file(address: int, size: int) -> bool:
    """Return whether large memory is a mapped file, which hashing would read from the disk."""
    return size >= _LOOK_UP_BYTES and host.is_mapped_file(address)


@walk.remembered
def has_native_state(kind: type) -> bool:
    """Return whether this is an extension type that reveals its contents to pickle."""
    walked = kind in walk.CALLS or issubclass(kind, (*walk.CONTAINERS, types.SimpleNamespace))
    if walked or not walk.is_open(kind):
        return False
    hooks = [getattr(kind, name, None) for name in _HOOKS]
    own = [x for x, name in zip(hooks, _HOOKS, strict=True) if x is not getattr(object, name, None)]
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return bool(own) and types.FunctionType not in map(type, own) and not packages & _UNREAD


class Contents:
    """Computes the fingerprints for one comparison."""

    def __init__(self) -> None:
        self._spans: dict[tuple[int, int], tuple[Any, object]] = {}
        self._alone = len(sys._current_frames()) == 1

    @functools.cached_property
    def _scratch(self) -> File:
        return File.unnamed(_CHUNK_BYTES, as_file=True)

    def array(self, value: Any) -> object:
        dtype, flags, size = value.dtype, value.flags, value.nbytes
        layout = dtype, dtype.names, value.shape, flags.writeable
        if dtype.hasobject:
            return layout, None
        if value.base is not None and (mapped := memmap_under(value)) is not None:
            return layout, Same(mapped), np.asarray(value).ctypes.data, value.strides
        if size <= _CHUNK_BYTES and flags.c_contiguous and type(value) is np.ndarray:
            return layout, xxhash.xxh3_128_digest(memoryview(value.tobytes()))
        if _is_a_file(np.asarray(value).ctypes.data, size):
            return layout, Same(value)
        if not flags.forc:  # a view, which cannot be resized; as bytes, so that padding is copied
            value = np.asarray(value).view(f"V{dtype.itemsize}").copy("K")
        # Hashing lets other threads run, and one may resize the array. So each chunk is found and
        # copied with no bytecode in between, and only the copy is hashed.
        step = max(1, _CHUNK_BYTES // (dtype.itemsize or 1))
        cuts = [slice(at, at + step) for at in range(0, value.size, step)]
        flat = map(methodcaller("ravel", "K"), map(np.asarray, repeat(value)))
        chunks = map(np.ndarray.tobytes, map(getitem, flat, cuts))  # type: ignore[arg-type]
        return layout, np.asarray(value).strides, _digest(chunks)

    def tensor(self, value: torch.Tensor) -> object:
        if isinstance(value, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
            return Same(value)  # an uninitialized tensor raises at any use
        if not is_plain(value) or torch_internals.wraps_tensors(value):
            return Same(value), torch_internals.version(value), value.requires_grad
        storage, size = value.untyped_storage(), value.nbytes
        start = int(value.storage_offset()) * value.itemsize
        layout = value.dtype, value.shape, value.stride(), value.requires_grad
        layout += value.is_conj(), value.is_neg()  # type: ignore[assignment]
        if storage.is_shared():
            return layout, Same(storage), start
        if value.is_contiguous():
            place, start = (storage.data_ptr() + start, min(size, storage.nbytes() - start)), 0
        else:
            place = storage.data_ptr(), storage.nbytes()
        if _is_a_file(*place):
            return layout, Same(value), torch_internals.version(value)
        if place not in self._spans:
            self._spans[place] = storage, self._memory(*place)
        return layout, start, self._spans[place][1]

    def _memory(self, address: int, size: int) -> object:
        """Hash a tensor's memory, safely even if another thread resizes the tensor.

        `resize_` frees a storage's memory without the GIL, whoever refers to the storage. So when
        other threads exist, the kernel copies the memory, and reports a freed page as an error.
        """
        read = bytes_at if self._alone else self._copy
        starts = range(0, size, _CHUNK_BYTES)
        try:
            return _digest(read(address + at, min(_CHUNK_BYTES, size - at)) for at in starts)
        except OSError:
            return object()  # unknown counts as changed

    def _copy(self, address: int, size: int) -> Any:
        self._scratch.write(address, size, 0)
        return self._scratch.read(size)

    def row(self, value: Any) -> object:
        return value.dtype, value.dtype.hasobject or value.tobytes()

    def buffer(self, value: Any) -> object:
        """Hash a copy, since hashing the buffer itself would stop other threads resizing it."""
        copy = bytearray.copy(value) if isinstance(value, bytearray) else value.tobytes()
        return getattr(value, "typecode", ""), _digest([copy])

    def view(self, value: memoryview) -> object:
        try:
            return self.array(np.asarray(value))
        except (ValueError, TypeError, NotImplementedError):  # released, or of an odd format
            return None

    def generator(self, value: Any) -> object:
        return generators.is_owned(value) and generator_digest(value)

    def pixels(self, core: Any) -> object:
        """Hash the pixels through a new image, since `tobytes` on the user's may load its file."""
        image = sys.modules["PIL.Image"].Image()._new(core)
        return core.mode, core.size, _digest([image.tobytes()])

    def pickled(self, value: Any) -> object:
        digest = xxhash.xxh3_128()
        sink = types.SimpleNamespace(write=digest.update)
        pickler = pickle.Pickler if is_pandas(type(value)) else _NativePickler
        try:
            pickler(sink, 5, buffer_callback=lambda x: sink.write(x.raw())).dump(value)
        except Exception:
            return Same(value)
        return digest.intdigest()


class _NativePickler(pickle.Pickler):
    """Follows arrays and extension types, and runs no Python class's code."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and memmap_under(value) is None:
            return NotImplemented
        if value is str or is_atom(kind) or has_native_state(kind):
            return NotImplemented
        is_code = issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType))
        return str, ((value if is_code else kind).__qualname__,)


@walk.remembered
def fingerprinter(kind: type) -> Callable[[Contents, Any], object] | None:
    """Return the `Contents` method for this type, or None if opaque or only references."""
    for bases, method in (
        (np.ndarray, Contents.array),
        (torch.Tensor, Contents.tensor),
        (np.void, Contents.row),
        ((bytearray, array.array), Contents.buffer),
        (memoryview, Contents.view),
        (_GENERATORS, Contents.generator),
    ):
        if issubclass(kind, bases):
            return method
    if kind.__name__ == "ImagingCore":
        return Contents.pixels
    return Contents.pickled if is_pandas(kind) or has_native_state(kind) else None
