"""The values of a vectorised run. Any process.

A `Column` differs from sample to sample, and any other value is the same for all. An `ArraySpec`
is what a column's samples have in common. A plain value is one that a library can be given without
running the user's code.
"""

import enum
import functools
import marshal
import math
import operator
import struct
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import OPS, PURE
from stoker.introspect.libraries import is_unpatched
from stoker.torch_internals import has_modes

Array = np.ndarray[Any, Any]

NUMBERS: dict[type, np.dtype[Any]] = {kind: np.dtype(kind) for kind in (bool, float)}
NUMBERS[int] = np.dtype(np.int64)
_NAMES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
FROM_TORCH = {getattr(torch, name): np.dtype(name) for name in _NAMES}
TO_TORCH = {dtype: name for name, dtype in FROM_TORCH.items()}
NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
ARRAYS = np.ndarray, np.memmap


@dataclass(frozen=True, slots=True, eq=False)
class ArraySpec:
    """A sample's type, dtype, shape and layout. `make_spec` keeps one object for each."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Counted in elements. A gap is narrowed to one step, since its size does not matter."""
    writeable: bool
    is_dense: bool
    nbytes: int
    is_scalar: bool


@functools.lru_cache(4096)
def make_spec(
    kind: Any,
    dtype: np.dtype[Any],
    shape: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
    writeable: bool = True,
    _code: str = "",
) -> ArraySpec | None:
    """Return a spec, or None if it is empty or overlaps itself. `_code` tells like dtypes apart."""
    narrowed, extent, real_extent, is_dense = list(strides), 1, 1, True
    for axis in sorted(range(len(strides)), key=lambda at: abs(strides[at])):
        if shape[axis] > 1:
            if (step := abs(strides[axis])) < real_extent:
                return None
            is_dense &= strides[axis] == real_extent
            extent += step > real_extent
            narrowed[axis] = extent if strides[axis] > 0 else -extent
            extent, real_extent = extent * shape[axis], step * shape[axis]
    if not (size := math.prod(shape) * dtype.itemsize):
        return None
    is_scalar = kind in NUMBERS or kind in NUMPY_SCALARS
    return ArraySpec(kind, dtype, shape, tuple(narrowed), writeable, is_dense, size, is_scalar)


INTEGER = make_spec(int, NUMBERS[int])


@dataclass(frozen=True)
class ArrayType:
    """A library's type whose values are arrays of numbers."""

    spec_of: Callable[[Any], ArraySpec | None]
    array_of: Callable[[Any], Array]
    build: Callable[[Array], Any]
    """Makes a value from an array that has the spec's layout."""


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, dtype = tensor, FROM_TORCH[tensor.dtype]
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": dtype.str,
            "version": 3,
        }


def view_of(tensor: torch.Tensor) -> Array:
    """Return an array over a tensor's memory. Unlike `numpy()`, this leaves it resizable."""
    return np.asarray(_Memory(tensor))


_TENSOR_TRAITS = operator.attrgetter(
    "is_cpu", "layout", "is_nested", "is_quantized", "requires_grad", "__dict__"
)
_ORDINARY: Any = True, torch.strided, False, False, False, {}
_ARRAY_LAYOUT = operator.attrgetter("dtype", "dtype.char", "shape", "strides", "flags.num")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is nothing more than strided numbers in the CPU's memory."""
    return _TENSOR_TRAITS(tensor) == _ORDINARY and not tensor.is_neg()


def tensor_spec(tensor: torch.Tensor) -> ArraySpec | None:
    if (dtype := FROM_TORCH.get(tensor.dtype)) is None or not is_ordinary(tensor):
        return None
    return make_spec(type(tensor), dtype, tuple(tensor.shape), tensor.stride())


def _array_spec(array: Array) -> ArraySpec | None:
    dtype, flags = array.dtype, array.flags
    if dtype.type not in NUMPY_SCALARS or not dtype.isnative or not flags.aligned:
        return None
    return _spec_by_bytes(dtype, dtype.char, array.shape, array.strides, flags.writeable)


@functools.lru_cache(4096)
def _spec_by_bytes(
    dtype: np.dtype[Any], code: str, shape: Any, strides: Any, writeable: bool
) -> ArraySpec | None:
    strides = tuple(stride // dtype.itemsize for stride in strides)
    return make_spec(np.ndarray, dtype, shape, strides, writeable, code)


ARRAY_TYPES: dict[type, ArrayType] = {
    torch.Tensor: ArrayType(tensor_spec, view_of, torch.from_numpy),
    **dict.fromkeys(ARRAYS, ArrayType(_array_spec, np.asarray, np.asarray)),
}


def spec_of(value: Any) -> ArraySpec | None:
    kind: Any = type(value)
    if (known := ARRAY_TYPES.get(kind)) is not None:
        return known.spec_of(value)
    if kind in NUMBERS:
        fits = kind is not int or abs(value) < 1 << 63
        return make_spec(kind, NUMBERS[kind]) if fits else None
    return make_spec(kind, value.dtype) if kind in NUMPY_SCALARS else None


def array_of(value: Any) -> Array:
    known = ARRAY_TYPES.get(type(value))
    return np.asarray(value) if known is None else known.array_of(value)


def build(spec: ArraySpec, data: Array) -> list[Any]:
    """Return a sample for each row, in memory of its own."""
    if spec.is_scalar:
        return data.tolist() if spec.kind in NUMBERS else list(data.view(spec.kind))
    if spec.kind in (list, tuple):
        return list(map(spec.kind, data.tolist()))
    if spec.kind is np.ndarray and spec.strides == (1,) and spec.writeable:
        return list(map(np.ndarray.copy, data.view(spec.dtype)))
    spans = [(size - 1) * step for size, step in zip(spec.shape, spec.strides, strict=False)]
    count = 1 + sum(map(abs, spans)) if spec.strides else math.prod(spec.shape)
    size, samples, finish = spec.dtype.itemsize, [], ARRAY_TYPES[spec.kind].build
    start = -size * sum(span for span in spans if span < 0)
    strides = [step * size for step in spec.strides] or None
    for row in data:
        sample = np.ndarray(spec.shape, spec.dtype, np.empty(count, spec.dtype), start, strides)
        sample[...] = row
        sample.flags.writeable = spec.writeable
        samples.append(finish(sample))
    return samples


def same(left: Any, right: Any) -> bool:
    """Return whether values have the same type, dtype, shape and bits, at any depth."""
    kind = type(left)
    if left is right:
        return True
    if kind is not type(right):
        return False
    if isinstance(left, (list, tuple)):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if kind in ARRAY_TYPES and spec_of(left) and spec_of(right):
        left, right = array_of(left), array_of(right)
        return (left.dtype, left.shape, left.tobytes()) == (
            right.dtype,
            right.shape,
            right.tobytes(),
        )
    return repr(left) == repr(right) or (
        hasattr(left, "__dict__") and same(vars(left), vars(right))
    )


MAX_SAMPLE_BYTES = 128 << 10
"""Above this size, Python's share of the time is small, and a batch overflows the CPU's cache."""

_CHUNK_BYTES = 256 << 10

Writer = Callable[[Array, slice], object]
"""Computes those rows of a column into the array that it is given."""


def too_big() -> Unsupported:
    return Unsupported(
        "a sample holds over 128 kB here, and is quicker by itself than in a batch",
        "none is needed: use workers",
    )


class Column:
    """A value for each sample, held as objects, as the rows of one array, or both.

    The array may be deferred as a `writer`, so a chain of steps runs in the batch's own memory.
    Only `spec` says how a sample is laid out. No array is written to once a column has it.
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
        """A token for the samples' memory, if this run allocated it. Views share the token."""
        self.is_original = False
        """Whether `values` are the very objects that eager execution would have."""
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
        """Return the samples as the rows of an array. The column must have a spec."""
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
        """Return the first samples, in new memory where they are arrays."""
        return (
            self.samples()[:count] if self.spec is None else build(self.spec, self.array()[:count])
        )

    def bounds(self) -> tuple[int, int]:
        """Return a lower and an upper bound for a column of Python's integers."""
        if self.span is None:
            numbers = self.values or self.array().tolist()
            self.span = min(numbers), max(numbers)
        return self.span

    def kinds(self) -> set[type]:
        if self.spec is None or (
            self.is_original and self.spec.kind is np.ndarray
        ):  # or memory maps
            return set(map(type, self.samples()))
        return {self.spec.kind}

    def has_python_nan(self) -> bool:
        """Return whether a sample is a float NaN, which dicts and lists find by identity."""
        is_float = self.spec is not None and self.spec.kind is float
        return is_float and self.is_original and bool(np.isnan(self.array()).any())

    def pack(self, *, lists: bool = False) -> ArraySpec | None:
        """Give the column a spec and an array if its samples are alike, and return the spec."""
        if self.spec is None:
            self.spec, self.data = _packed(self.samples(), lists)
        return self.spec

    def take(self, positions: Array) -> "Column":
        """Return the samples at those positions, as a column that nothing may write to."""
        part = Column(len(positions), self.spec)
        part.is_original, part.is_varied = self.is_original, self.is_varied
        if self.spec is not None:
            part.data = self.array()[positions]
        if self.spec is None or self.is_original:
            part.values = list(map(self.samples().__getitem__, positions.tolist()))
        return part

    def expire(self) -> None:
        """Drop the values, because their memory was written to through another column."""
        self.spec = self.data = self.writer = self.values = None

    def _leaked(self, *_arguments: object) -> NoReturn:
        raise Unsupported("a sample's value is used in an unsupported way")

    __bool__ = __hash__ = __eq__ = __iter__ = __str__ = __format__ = _leaked


def _stale() -> Unsupported:
    return Unsupported(
        "an array is used after a view of it was changed in place",
        "compute a new array instead of writing to one",
    )


def packed_integers(values: Sequence[int]) -> Array | None:
    try:
        return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    except struct.error:
        return None


def _packed(values: list[Any], lists: bool) -> tuple[ArraySpec | None, Array | None]:
    kind = type(values[0])
    if kind in (list, tuple):
        return _packed_lists(values) if lists else (None, None)
    if len(set(map(type, values))) > 1 or (spec := spec_of(values[0])) is None:
        return None, None
    if kind is int:
        data = packed_integers(values)
        return (None, None) if data is None else (spec, data)
    if kind in NUMBERS or kind in NUMPY_SCALARS:
        return spec, np.array(values, spec.dtype)
    if spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    if kind is np.ndarray and len(set(map(_ARRAY_LAYOUT, values))) == 1:
        return spec, np.array(values)
    if any(other is not spec for other in map(ARRAY_TYPES[kind].spec_of, values)):
        return None, None
    if kind is torch.Tensor and not has_modes():
        return spec, array_of(torch.stack(values).contiguous())
    return spec, np.array(list(map(array_of, values)))


_ITEMS = {int: (b"i", "<i4"), float: (b"g", "<f8")}


def _packed_lists(rows: list[Any]) -> tuple[ArraySpec | None, Array | None]:
    """Pack lists of numbers, if all have one length and one type of item.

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
    """Join columns, each of which holds the samples at one set of positions."""
    size, spec = sum(map(len, positions)), parts[0].pack()
    is_alike = spec is not None
    for part in parts:
        is_alike = is_alike and part.pack() is spec and not part.has_python_nan()
    if spec is not None and is_alike:
        data = np.empty_like(parts[0].array(), shape=(size, *spec.shape))
        for part, at in zip(parts, positions, strict=True):
            data[at] = part.array()
        merged = Column.over(data, spec)
    else:
        values = [value for part in parts for value in part.samples()]
        merged = Column.of([values[at] for at in np.concatenate(positions).argsort().tolist()])
        merged.is_original = all(part.is_original for part in parts)
    merged.is_varied = merged.spec is None or True in [part.is_varied for part in parts]
    return merged


ATOMS: set[type] = {
    *NUMBERS,
    *NUMPY_SCALARS,
    *(type(np.dtype(kind)) for kind in NUMPY_SCALARS),
    *(str, bytes, range, types.NoneType, types.EllipsisType, np.str_),
    *(torch.Size, torch.dtype, torch.memory_format),
}
"""Types whose values cannot change."""


def name_of(value: Any) -> str:
    named = (
        value
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
        else type(value)
    )
    if isinstance(value, np.ufunc) or (named is not value and "method" in type(value).__name__):
        return str(getattr(value, "__qualname__", value.__name__)).replace("TensorBase", "Tensor")
    module = (getattr(named, "__module__", None) or "builtins").lstrip("_")
    return (
        f"{module}.{named.__qualname__}".removeprefix("builtins.")
        .removeprefix("main__.")
        .replace("._VariableFunctionsClass", "")
    )


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is torch.device:
        return bool(value.type == "cpu")
    is_name = isinstance(value, (type, enum.Enum)) and is_unpatched(value)
    return kind in ATOMS or is_name or (id(value) in OPS and OPS[id(value)].effect is PURE)


def require_plain(values: Any) -> None:
    """Raise `Unsupported` unless every one of these values is plain."""
    if set(map(type, values)) <= ATOMS:
        return
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            require_plain(value)
        elif kind is dict:
            require_plain([*value, *value.values()])
        elif kind not in ATOMS and not _is_plain_array(value) and not is_constant(value):
            raise Unsupported(
                f"a step is given a {name_of(kind)}, which the compiler does not know",
                "keep the data in arrays, tensors, frames or plain lists",
            )


def _is_plain_array(value: Any) -> bool:
    kind = type(value)
    if kind in ARRAYS:
        return not value.dtype.hasobject
    if kind is torch.Tensor:
        return is_ordinary(value)
    return kind in ARRAY_TYPES and spec_of(value) is not None


def signature(value: Any, columns: list[Column]) -> Any:
    """Return what in an argument decides a result's spec, and append its columns to the list."""
    kind = type(value)
    if kind is Column:
        columns.append(value)
        return Column
    if kind in ATOMS or (kind is type and value in ATOMS):
        return kind, value
    if kind is slice:
        return kind, signature((value.start, value.stop, value.step), columns)
    if kind is tuple or kind is list:
        if ATOMS.issuperset(kinds := tuple(map(type, value))):
            return kind, kinds, tuple(value)
        return kind, *[signature(item, columns) for item in value]
    if kind is dict:
        return kind, signature(list(value.items()), columns)
    if kind in ARRAY_TYPES and (spec := spec_of(value)) is not None:
        # A small array can stand for sizes or axes.
        return spec, array_of(value).tobytes() if spec.nbytes <= 64 else None
    require_plain([value])
    return value if is_constant(value) else object()


def columns_in(value: Any) -> Iterator[Column]:
    if type(value) is Column:
        yield value
    elif type(value) is slice:
        yield from columns_in((value.start, value.stop, value.step))
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from columns_in(item)


def per_sample(value: Any, size: int, samples_of: Any) -> list[Any]:
    """Return the argument as each sample has it, rebuilding any container that holds a column."""
    kind = type(value)
    if kind is Column:
        return list(samples_of(value))
    if kind is slice:
        parts = per_sample((value.start, value.stop, value.step), size, samples_of)
        return [slice(*part) for part in parts]
    if kind not in (tuple, list, dict) or next(columns_in(value), None) is None:
        return [value] * size
    items = [per_sample(x, size, samples_of) for x in (value.values() if kind is dict else value)]
    rows = zip(*items, strict=True)
    return (
        [dict(zip(value, x, strict=True)) for x in rows] if kind is dict else list(map(kind, rows))
    )
