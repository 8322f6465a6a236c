"""A value that differs from sample to sample. Any other value is the same for all. Any process."""

import enum
import functools
import marshal
import math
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
from stoker.torch_internals import has_modes, is_plain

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
    """There is one object for each form."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. A gap is narrowed to one step, since only that there is one matters."""
    writeable: bool
    is_dense: bool
    nbytes: int

    @property
    def is_scalar(self) -> bool:
        return self.kind in NUMBERS or self.kind in NUMPY_SCALARS


@functools.lru_cache(4096)
def make_spec(
    kind: Any,
    dtype: np.dtype[Any],
    shape: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
    writeable: bool = True,
    _code: str = "",
) -> ArraySpec | None:
    """None for what is empty, or overlaps itself. Equal dtypes can differ in their `_code`."""
    narrowed, extent, real_extent, is_dense = list(strides), 1, 1, True
    for axis in sorted(range(len(strides)), key=lambda at: abs(strides[at])):
        if shape[axis] > 1:
            if (step := abs(strides[axis])) < real_extent:
                return None
            is_dense &= strides[axis] == real_extent
            extent += step > real_extent
            narrowed[axis] = extent if strides[axis] > 0 else -extent
            extent, real_extent = extent * shape[axis], step * shape[axis]
    size = math.prod(shape) * dtype.itemsize
    return (
        ArraySpec(kind, dtype, shape, tuple(narrowed), writeable, is_dense, size) if size else None
    )


@dataclass(frozen=True)
class ArrayType:
    """A library's type whose values are arrays of numbers."""

    spec_of: Callable[[Any], ArraySpec | None]
    array_of: Callable[[Any], Array]
    build: Callable[[Array], Any]
    """From an array that has the form's layout."""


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
    """Unlike `numpy()`, this leaves the tensor's storage resizable."""
    return np.asarray(_Memory(tensor))


def is_ordinary(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not (tensor.requires_grad or tensor.is_neg() or tensor.__dict__)


def tensor_spec(tensor: torch.Tensor) -> ArraySpec | None:
    if (dtype := FROM_TORCH.get(tensor.dtype)) is None or not is_ordinary(tensor):
        return None
    return make_spec(type(tensor), dtype, tuple(tensor.shape), tensor.stride())


def _array_spec(array: Array) -> ArraySpec | None:
    dtype, flags = array.dtype, array.flags
    if dtype.type not in NUMPY_SCALARS or not dtype.isnative or not flags.aligned:
        return None
    strides = tuple([stride // dtype.itemsize for stride in array.strides])
    return make_spec(np.ndarray, dtype, array.shape, strides, flags.writeable, dtype.char)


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
    """The sample for each row, in memory of its own."""
    if spec.is_scalar:
        return data.tolist() if spec.kind in NUMBERS else list(data.view(spec.kind))
    if spec.kind in (list, tuple):
        return list(map(spec.kind, data.tolist()))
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
    """Equal in type, dtype, shape and every bit, through containers and objects."""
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
    """For real values, in a list or the like."""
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
                f"a step is given a {name_of(kind)}, which has no rules",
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
    """What in an argument decides a result's form, but for its columns, which are listed."""
    kind = type(value)
    if kind is Column:
        columns.append(value)
        return Column
    if kind in ATOMS:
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
    """The argument as each sample has it. A container is built again if it holds a column."""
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
