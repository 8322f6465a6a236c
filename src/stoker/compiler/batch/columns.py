"""A value that differs from sample to sample. Any other value is the same for all. Any process."""

import marshal
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from stoker.compiler.batch.specs import (
    ARRAY_TYPES,
    NUMBERS,
    NUMPY_SCALARS,
    Array,
    ArraySpec,
    array_of,
    build,
    make_spec,
    spec_of,
)
from stoker.compiler.errors import Unsupported
from stoker.torch_internals import has_modes

MAX_SAMPLE_BYTES = 128 << 10
"""For a bigger value, Python's share of the time is small, and a batch of them leaves the cache."""

_CHUNK_BYTES = 256 << 10

Writer = Callable[[Array, slice], object]
"""Computes those rows of a column into the array that it is given."""


def too_big() -> Unsupported:
    return Unsupported(
        "a sample holds over 128 kB here, and is quicker by itself than in a batch",
        "none is needed: use workers",
    )


class Column:
    """It has the samples as objects, or as the rows of one array, or both.

    The array may be put off as a `writer`, so that a chain of steps runs in the batch's own memory.
    Only `form` says how a sample is laid out. No array is written to once a column has it.
    """

    __slots__ = (
        "data",
        "is_original",
        "is_varied",
        "memory",
        "size",
        "span",
        "spec",
        "values",
        "writer",
    )

    def __init__(self, size: int, spec: ArraySpec | None = None) -> None:
        self.size, self.spec = size, spec
        self.data: Array | None = None
        self.writer: Writer | None = None
        self.values: list[Any] | None = None
        self.memory: object = None
        """Stands for a sample's memory, if this run made it. Its views have the same one."""
        self.is_original = False
        """Whether `values` are the very objects that the code as written would have."""
        self.span: tuple[int, int] | None = None
        """Bounds on a column of Python's integers."""
        self.is_varied = False
        """Whether samples of other batches may have another type or shape."""

    @classmethod
    def of(cls, values: list[Any]) -> "Column":
        column = cls(len(values))
        column.values, column.is_original = values, True
        return column

    @classmethod
    def over(cls, data: Array, spec: ArraySpec | None) -> "Column":
        column = cls(len(data), spec)
        column.data = data
        return column

    def array(self) -> Array:
        """For a column that has a form."""
        if self.data is None:
            assert self.spec is not None
            self.data = self.write(np.empty((self.size, *self.spec.shape), self.spec.dtype))
            self.writer = None
        return self.data

    def write(self, out: Array) -> Array:
        if self.data is not None:
            out[...] = self.data
            return out
        if self.writer is None:
            raise _stale()
        # Each step of a chain then finds its rows in the processor's cache.
        step = max(1, _CHUNK_BYTES * self.size // out.nbytes)
        for start in range(0, self.size, step):
            rows = slice(start, start + step)
            self.writer(out[rows], rows)
        return out

    def samples(self) -> list[Any]:
        if self.values is None:
            if self.spec is None:
                raise _stale()
            self.values = build(self.spec, self.array())
        return self.values

    def first(self, count: int) -> list[Any]:
        """Some samples, in new memory where they are arrays."""
        return (
            self.samples()[:count] if self.spec is None else build(self.spec, self.array()[:count])
        )

    def bounds(self) -> tuple[int, int]:
        """For a column of whole numbers."""
        if self.span is None:
            self.span = int(self.array().min()), int(self.array().max())
        return self.span

    def kinds(self) -> set[type]:
        if self.spec is None or (
            self.is_original and self.spec.kind is np.ndarray
        ):  # or memory maps
            return set(map(type, self.samples()))
        return {self.spec.kind}

    def has_python_nan(self) -> bool:
        """A dict or a list finds a NaN by identity, so such floats must stay the same objects."""
        is_float = self.spec is not None and self.spec.kind is float
        return is_float and self.is_original and bool(np.isnan(self.array()).any())

    def pack(self, *, lists: bool = False) -> ArraySpec | None:
        """Give it a form and an array, if its samples are alike."""
        if self.spec is None:
            self.spec, self.data = _packed(self.samples(), lists)
        return self.spec

    def take(self, positions: Array) -> "Column":
        """Nothing may write to the result, since this column would not show it."""
        part = Column(len(positions), self.spec)
        part.is_original, part.is_varied = self.is_original, self.is_varied
        if self.spec is not None:
            part.data = self.array()[positions]
        if self.spec is None or self.is_original:
            part.values = list(map(self.samples().__getitem__, positions.tolist()))
        return part

    def expire(self) -> None:
        """Its memory was written to through another column."""
        self.spec = self.data = self.writer = self.values = None

    def _leaked(self, *_arguments: object) -> NoReturn:
        raise Unsupported("a sample's value is used in a way that has no rule")

    __bool__ = __hash__ = __eq__ = __iter__ = __str__ = __format__ = _leaked


def _stale() -> Unsupported:
    return Unsupported(
        "an array is used after a view of it was changed in place",
        "compute a new array instead of writing to one",
    )


def _packed(values: list[Any], lists: bool) -> tuple[ArraySpec | None, Array | None]:
    kind = type(values[0])
    if kind in (list, tuple):
        return _packed_lists(values) if lists else (None, None)
    if len(set(map(type, values))) > 1 or (spec := spec_of(values[0])) is None:
        return None, None
    if kind is int:
        try:
            return spec, np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
        except struct.error:
            return None, None
    if kind in NUMBERS or kind in NUMPY_SCALARS:
        return spec, np.array(values, spec.dtype)
    if spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    if any(other is not spec for other in map(ARRAY_TYPES[kind].spec_of, values)):
        return None, None
    if kind is torch.Tensor and not has_modes():
        return spec, array_of(torch.stack(values).contiguous())
    return spec, np.array(list(map(array_of, values)))


_ITEMS = {int: (b"i", "<i4"), float: (b"g", "<f8")}


def _packed_lists(rows: list[Any]) -> tuple[ArraySpec | None, Array | None]:
    """Lists of numbers, all of one length and type.

    `marshal` is the one call that both copies the items and tells their exact types. Its format 2
    has a tag byte before each item, and a tag and a length before each list.
    """
    count, kind = len(rows[0]), type(rows[0][0]) if rows[0] else None
    if kind not in _ITEMS:
        return None, None
    try:
        stream = marshal.dumps(rows, 2)
    except ValueError:
        return None, None
    tag, dtype = _ITEMS[kind]
    step = 1 + np.dtype(dtype).itemsize
    width = 5 + count * step
    if len(stream) != 5 + len(rows) * width:
        return None, None
    shape, strides = (len(rows), count), (width, step)
    heads = np.ndarray(len(rows), "V5", stream, 5, (width,)).tobytes()
    tags = np.ndarray(shape, np.uint8, stream, 10, strides).tobytes()
    if heads != stream[5:10] * len(rows) or tags != tag * len(tags):
        return None, None
    items = np.ndarray(shape, dtype, stream, 11, strides)
    sequence: Any = type(rows[0])
    return make_spec(sequence, NUMBERS[kind], (count,)), items.astype(NUMBERS[kind])


def merge(parts: Sequence[Column], positions: Sequence[Array]) -> Column:
    """One column, from columns for the samples at each set of positions."""
    size, spec = sum(map(len, positions)), parts[0].pack()
    if spec is not None and all(x.pack() is spec and not x.has_python_nan() for x in parts):
        data = np.empty_like(parts[0].array(), shape=(size, *spec.shape))
        for part, at in zip(parts, positions, strict=True):
            data[at] = part.array()
        merged = Column.over(data, spec)
    else:
        values = [value for part in parts for value in part.samples()]
        merged = Column.of([values[at] for at in np.concatenate(positions).argsort().tolist()])
        merged.is_original = all(part.is_original for part in parts)
    merged.is_varied = merged.spec is None or any(part.is_varied for part in parts)
    return merged
