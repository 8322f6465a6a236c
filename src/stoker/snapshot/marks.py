"""A mark for each kind of value, equal to an earlier one if the value has not changed. Any process.

Nothing is sampled. Memory is hashed whole, and what cannot be looked into is compared by identity.
"""

import contextlib
import ctypes
import itertools
import marshal
import pickle
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from stoker import torch_internals
from stoker.snapshot import generators, walk
from stoker.snapshot.columns import (
    LOOK_UP_BYTES,
    arrays_mark,
    columns_of,
    memmap_under,
    tensors_mark,
)
from stoker.transport.memory import bytes_at, regions
from stoker.transport.tensors import is_plain

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_COLUMN_DEPTH = 2  # rows may hold rows, or themselves
_LONG_ROW = 16
_CHUNK = 1024  # items that are compared at a time, since marshal writes a shared one out each time
_WORD = ctypes.sizeof(ctypes.c_void_p)


@dataclass(frozen=True, eq=False)
class Same:
    """Identity. It keeps the object, so that no other can take its address."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


@dataclass(frozen=True)
class Value:
    kind: type
    text: Any

    @classmethod
    def of(cls, value: Any) -> "Value":
        exact = isinstance(
            value, (float, complex, np.generic)
        )  # nan equals itself, -0.0 is not 0.0
        return cls(type(value), repr(value) if exact else value)


def _addresses(items: list[Any]) -> int:
    """A hash of a list's pointers. `==` would miss a 1 that became 1.0, and `is` is slow."""
    start = ctypes.c_void_p.from_address(id(items) + object.__basicsize__ + _WORD).value
    return xxhash.xxh3_128_intdigest(bytes_at(start, len(items) * _WORD) if start else b"")


@dataclass(frozen=True, eq=False)
class Immutables:
    """A copy of a list whose items cannot change, so the same pointers mean the same content."""

    items: list[Any]
    addresses: int

    @classmethod
    def of(cls, items: list[Any], before: object) -> "Immutables | None":
        if type(before) is cls and before.addresses == _addresses(items):
            return before
        level = items
        while nested := (kinds := set(map(type, level))) - _ATOMS:
            if not all(map(_is_immutable, nested)):
                return None
            tuples = {kind for kind in nested if issubclass(kind, tuple)}
            rows = level if tuples == kinds else [x for x in level if type(x) in tuples]
            if sum(map(len, rows)) > _LONG_ROW * len(rows) and _has_repeats(rows):
                return None  # a long tuple that many rows share is looked at once, elsewhere
            level = list(itertools.chain.from_iterable(rows))
        copy = items.copy()
        return cls(copy, _addresses(copy))

    def __eq__(self, other: object) -> bool:
        if type(other) is not Immutables or len(other.items) != len(self.items):
            return False
        if other.addresses == self.addresses:
            return True
        chunks = (slice(at, at + _CHUNK) for at in range(0, len(self.items), _CHUNK))
        return all(_are_alike(self.items[chunk], other.items[chunk]) for chunk in chunks)


def _are_alike(these: list[Any], those: list[Any]) -> bool:
    try:
        return marshal.dumps(these, 2) == marshal.dumps(those, 2) and these == those
    except ValueError:
        return _Digest().of(these)[0] == _Digest().of(those)[0]


def _has_repeats(items: list[Any]) -> bool:
    return len(set(map(id, items))) < len(items)


def _is_immutable(kind: type) -> bool:
    return issubclass(kind, walk.VALUES) or (issubclass(kind, tuple) and not kind.__dictoffset__)


def items_mark(items: list[Any], before: object, depth: int = _COLUMN_DEPTH) -> object:
    """For a long container, which is not worth a path for each item."""
    if (mark := Immutables.of(items, before)) is not None:
        return mark
    if _has_repeats(items):
        return _distinct_mark(items, before, depth)
    kind, *others = set(map(type, items))
    if others:
        return _Digest().of(items)
    if kind is np.ndarray:
        return arrays_mark(items) or _Digest().of(items)
    if kind is torch.Tensor:
        return tensors_mark(items) or _Digest().of(items)
    if depth and (columns := columns_of(items, kind)) is not None:
        earlier = dict(enumerate(before[2:])) if isinstance(before, tuple) else {}
        marks = (items_mark(x, earlier.get(at), depth - 1) for at, x in enumerate(columns.values()))
        return kind, tuple(columns), *marks
    return _Digest().of(items)


def _distinct_mark(items: list[Any], before: object, depth: int) -> object:
    """Each object once, and where it stands, as for rows that name a volume and a slice of it."""
    distinct = dict(zip(map(id, items), items, strict=True))
    numbers = dict(zip(distinct, itertools.count()))
    places = marshal.dumps(list(map(numbers.__getitem__, map(id, items))), 2)
    earlier = before[-1] if isinstance(before, tuple) else None
    return xxhash.xxh3_128_intdigest(places), items_mark(list(distinct.values()), earlier, depth)


class _Digest(pickle.Pickler):
    """Hashes built-in containers at the pickler's speed, and anything else by its mark."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._kept: list[Any] = []
        super().__init__(_Sink(self._hash), 5)

    def of(self, value: Any) -> tuple[int, "_Kept"]:
        try:
            self.dump(value)
        except RecursionError:
            self._hash.update(random.SystemRandom().randbytes(16))  # unknown counts as changed
        return self._hash.intdigest(), _Kept(self._kept)

    def reducer_override(self, value: Any) -> Any:
        if value is _Sink:
            return NotImplemented
        mark = content_mark(value)
        if mark is None:
            self._kept.append(value)
            return _Sink, (id(value),), [(*step, part) for step, part in walk.parts(value, None)]
        self._kept.append(mark)
        return _Sink, (_flat(mark),)


def _flat(mark: object) -> object:
    match mark:
        case tuple():
            return [_flat(part) for part in mark]
        case Same(value):
            return id(value)
        case Value(kind, text):
            return id(kind), repr(text)
        case Immutables(_, addresses):
            return addresses
        case _Kept():
            return None
    return repr(mark)


@dataclass(frozen=True)
class _Sink:
    hash: Any

    def write(self, data: Any) -> None:
        self.hash.update(data)


@dataclass(frozen=True, eq=False)
class _Kept:
    """Objects whose addresses went into a digest."""

    objects: list[Any]

    def __eq__(self, other: object) -> bool:
        return True


def content_mark(value: Any, before: object = None) -> object:
    """The mark of something that has content and no parts to walk, or None for anything else."""
    kind = type(value)
    if issubclass(kind, walk.VALUES):
        return Value.of(value)
    if issubclass(kind, np.ndarray):
        return _array_mark(value, before)
    if issubclass(kind, torch.Tensor):
        return _tensor_mark(value)
    if generators.is_owned(value):
        return Same(value), generator_digest(value)
    if kind is bytearray or kind.__module__ == "array":
        return kind, getattr(value, "typecode", ""), xxhash.xxh3_128_intdigest(value)
    if str(kind.__module__).startswith("pandas"):
        with contextlib.suppress(Exception):
            digest = xxhash.xxh3_128()
            sink = _Sink(digest)
            pickle.dump(value, sink, 5, buffer_callback=lambda buffer: sink.write(buffer.raw()))
            return kind, digest.intdigest()
    return None


def generator_digest(generator: Any) -> int:
    state = generators.state_of(generator)
    plain = state.numpy() if isinstance(state, torch.Tensor) else state
    return xxhash.xxh3_128_intdigest(pickle.dumps(plain))


def _array_mark(array: Any, before: object) -> object:
    form = type(array), array.dtype, array.shape
    if memmap_under(array) is not None or _is_a_file(array.ctypes.data, array.nbytes):
        return form, Same(array)
    plain = np.asarray(array)
    if array.dtype.hasobject or not plain.size:
        earlier = before[1] if isinstance(before, tuple) else None
        return form, items_mark(plain.ravel().tolist(), earlier)
    digest = xxhash.xxh3_128()
    plain = plain if plain.flags.forc else np.ascontiguousarray(plain)
    digest.update(bytes_at(plain.ctypes.data, plain.nbytes))
    if isinstance(array, np.ma.MaskedArray):
        digest.update(np.ma.getmaskarray(array).tobytes())
    return form, plain.strides, digest.intdigest()


def _tensor_mark(tensor: torch.Tensor) -> object:
    if not is_plain(tensor) or torch_internals.wraps_tensors(tensor):
        return Same(tensor), torch_internals.version(tensor)
    form = type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
    if tensor.is_shared():
        return form, Same(tensor.untyped_storage()), tensor.storage_offset()
    if not tensor.numel():
        return form
    if _is_a_file(tensor.data_ptr(), tensor.nbytes):
        return form, Same(tensor), torch_internals.version(tensor)
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if span > 2 * tensor.numel():
        tensor, span = tensor.detach().contiguous(), tensor.numel()
    return form, xxhash.xxh3_128_intdigest(bytes_at(tensor.data_ptr(), span * tensor.itemsize))


def _is_a_file(address: int, size: int) -> bool:
    """Hashing a mapped file would read all of it from the disk."""
    return size >= LOOK_UP_BYTES and any(
        start <= address < end and is_file and not name.startswith(("/memfd:", "/dev/"))
        for start, end, _, is_file, name in regions()
    )
