"""The values of a vectorised run. Any process.

A `Column` differs from sample to sample, and any other value is the same for all. An `ArraySpec`
is what a column's samples have in common. A plain value is one that a library can be given without
running the user's code.
"""

import ctypes
import enum
import functools
import itertools
import marshal
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import OPS, PURE
from stoker.introspect.libraries import is_unpatched
from stoker.kernels import pixels

Array = np.ndarray[Any, Any]

NUMBERS: dict[type, np.dtype[Any]] = {kind: np.dtype(kind) for kind in (bool, float)}
NUMBERS[int] = np.dtype(np.int64)
_NAMES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
FROM_TORCH = {getattr(torch, name): np.dtype(name) for name in _NAMES}
TO_TORCH = {dtype: name for name, dtype in FROM_TORCH.items()}
NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
SCALARS = {*NUMBERS, *NUMPY_SCALARS}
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
    steps, extent, real_extent, is_dense = list(strides), 1, 1, True
    for axis in sorted(range(len(strides)), key=lambda at: abs(strides[at])):
        if shape[axis] > 1:
            if (step := abs(strides[axis])) < real_extent:
                return None
            is_dense &= strides[axis] == real_extent
            extent += step > real_extent
            steps[axis] = extent if strides[axis] > 0 else -extent
            extent, real_extent = extent * shape[axis], step * shape[axis]
    if not (size := math.prod(shape) * dtype.itemsize):
        return None
    return ArraySpec(kind, dtype, shape, tuple(steps), writeable, is_dense, size, kind in SCALARS)


INTEGER = make_spec(int, NUMBERS[int])


class ArrayType(NamedTuple):
    """A library's type whose values are arrays of numbers."""

    spec_of: Callable[[Any], ArraySpec | None]
    array_of: Callable[[Any], Array]
    build: Callable[[Array], Any]
    """Makes a value from an array that has the spec's layout."""


_ADDRESS_SPACE = ctypes.c_char * (sys.maxsize // 2)  # ctypes would make a class for each size


def view_of(tensor: torch.Tensor) -> Array:
    """Return an array over a tensor's memory. Unlike `numpy()`, this leaves it resizable."""
    memory: Any = _ADDRESS_SPACE.from_address(tensor.data_ptr())
    memory.owner, dtype = tensor, FROM_TORCH[tensor.dtype]
    strides = None if tensor.is_contiguous() else [x * dtype.itemsize for x in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, 0, strides)


_TENSOR_TRAITS = operator.attrgetter(
    "is_cpu", "layout", "is_nested", "is_quantized", "requires_grad", "__dict__"
)
_ORDINARY: Any = True, torch.strided, False, False, False, {}
_ARRAY_LAYOUT = operator.attrgetter("dtype", "dtype.char", "shape", "strides", "flags.num")
_ALIGNED, _WRITEABLE = 0x100, 0x400  # bits of `flags.num`


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is nothing more than strided numbers in the CPU's memory."""
    return _TENSOR_TRAITS(tensor) == _ORDINARY and not tensor.is_neg()


def tensor_spec(tensor: torch.Tensor) -> ArraySpec | None:
    if (dtype := FROM_TORCH.get(tensor.dtype)) is None or not is_ordinary(tensor):
        return None
    return make_spec(type(tensor), dtype, tuple(tensor.shape), tensor.stride())


@functools.lru_cache(4096)
def _array_spec(layout: tuple[Any, ...]) -> ArraySpec | None:
    dtype, code, shape, strides, flags = layout
    if dtype.type not in NUMPY_SCALARS or not dtype.isnative or not flags & _ALIGNED:
        return None
    strides = tuple(stride // dtype.itemsize for stride in strides)
    return make_spec(np.ndarray, dtype, shape, strides, bool(flags & _WRITEABLE), code)


_NUMPY = ArrayType(lambda array: _array_spec(_ARRAY_LAYOUT(array)), np.asarray, np.asarray)
ARRAY_TYPES: dict[type, ArrayType] = dict.fromkeys(ARRAYS, _NUMPY)
ARRAY_TYPES[torch.Tensor] = ArrayType(tensor_spec, view_of, torch.from_numpy)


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
        one, other = ((x.dtype, x.shape, x.tobytes()) for x in map(array_of, (left, right)))
        return one == other
    if repr(left) == repr(right):
        return True
    return hasattr(left, "__dict__") and same(vars(left), vars(right))


MAX_SAMPLE_BYTES = 128 << 10
"""Above this size, Python's share of the time is small, and a batch overflows the CPU's cache."""


def require_small(nbytes: int) -> None:
    if nbytes > MAX_SAMPLE_BYTES:
        reason = "a sample holds over 128 kB here, and is quicker by itself than in a batch"
        raise Unsupported(reason)


def unsupported(what: str, cure: str = "") -> Unsupported:
    return Unsupported(f"the compiler does not support {what}", cure)


class Tabled(NamedTuple):
    """Images whose values are looked up by a byte and its channel. Arithmetic changes the table."""

    planes: Array
    table: Array

    def write(self, out: Array | None = None) -> Array:
        out = np.empty(self.planes.shape, self.table.dtype) if out is None else out
        pixels.native.lookup(pixels.VERSION, self.planes, self.table, out)
        return out


def with_length(spec: ArraySpec, length: int) -> ArraySpec:
    """Return the spec of so many rows of a contiguous array with one or two axes."""
    shape, code = (length, *spec.shape[1:]), () if spec.kind is torch.Tensor else (spec.dtype.char,)
    found = make_spec(spec.kind, spec.dtype, shape, (*shape[1:], 1), spec.writeable, *code)
    assert found is not None
    return found


class Ragged(NamedTuple):
    """Contiguous arrays that differ only in their length, end to end. None is empty."""

    spec: ArraySpec
    """The spec of a sample of length 1."""
    rows: Array
    lengths: list[int]

    def pieces(self) -> list[Array]:
        bounds = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        return [self.rows[start:stop] for start, stop in bounds]

    def samples(self) -> list[Any]:
        if self.spec.kind is torch.Tensor:  # unlike tensors over arrays, these can be resized
            rows = torch.from_numpy(self.rows.copy()).split(self.lengths)
            return [x.clone(memory_format=torch.contiguous_format) for x in rows]
        return [build(with_length(self.spec, len(x)), x[None])[0] for x in self.pieces()]


@dataclass(slots=True, eq=False, repr=False)
class Column:
    """A value for each sample, held as objects, as the rows of one array, or both.

    Only `spec` says how a sample is laid out. No array is written to once a column has it.
    """

    size: int
    spec: ArraySpec | None = None
    data: Array | Tabled | Ragged | None = None
    """The values are `Ragged` only while there is no spec."""
    values: list[Any] | None = None
    is_original: bool = False
    """Whether `values` are the very objects that eager execution would have."""
    is_owned: bool = False
    """Whether this run allocated the samples' memory, and so may write to it."""
    origin: tuple["Column", int] | None = None
    """A column of integers, and the positive number that this one adds to each."""

    @staticmethod
    def of(values: list[Any]) -> "Column":
        return Column(len(values), None, None, values, True)

    def array(self) -> Array:
        """Return the samples as the rows of an array. The column must have a spec."""
        if self.data is None:
            assert self.spec is not None
            try:
                self.data = np.fromiter(self.samples(), self.spec.dtype, self.size)
            except OverflowError:
                raise unsupported("an integer of over 64 bits") from None
        elif isinstance(self.data, Tabled):
            self.data = self.data.write()
        return self.data  # type: ignore[return-value]

    def write(self, out: Array) -> Array:
        if type(self.data) is Tabled:
            return self.data.write(out)
        out[...] = self.array()
        return out

    def samples(self) -> list[Any]:
        if self.values is None and self.origin is not None:
            source, offset = self.origin
            self.values = [number + offset for number in source.samples()]
        elif self.values is None and type(self.data) is Ragged:
            self.values = self.data.samples()
        elif self.values is None:
            if self.spec is None:
                reason = "an array is used after a view of it was changed in place"
                raise Unsupported(reason, "compute a new array instead of writing to one")
            self.values = build(self.spec, self.array())
        return self.values

    def first(self, count: int) -> list[Any]:
        """Return the first samples, in new memory where they are arrays."""
        if self.spec is None:
            return self.samples()[:count]
        return build(self.spec, self.array()[:count])

    def kinds(self) -> set[type]:
        if type(self.data) is Ragged:
            return {self.data.spec.kind}
        if self.spec is None or (self.is_original and self.spec.kind is np.ndarray):
            return set(map(type, self.samples()))  # a memory map has the spec of an array
        return {self.spec.kind}

    def pack(self, *, lists: bool = False) -> ArraySpec | None:
        """Give the column a spec and an array if its samples are alike, and return the spec."""
        if self.spec is None and not (type(self.data) is Ragged and len({*self.data.lengths}) > 1):
            self.spec, self.data = _packed(self.samples(), lists)
        return self.spec

    def take(self, positions: Array) -> "Column":
        """Return the samples at those positions, as a column that nothing may write to."""
        part = Column(len(positions), self.spec, None, None, self.is_original)
        if self.spec is not None:
            part.data = self.array()[positions]
        if self.spec is None or self.is_original:
            part.values = list(map(self.samples().__getitem__, positions.tolist()))
        return part

    def _leaked(self, *_arguments: object) -> NoReturn:
        raise Unsupported("a sample's value is used in an unsupported way")

    __bool__ = __hash__ = __eq__ = __iter__ = __str__ = __format__ = _leaked


def ragged_of(value: Any) -> Ragged | None:
    return value.data if type(value) is Column and type(value.data) is Ragged else None


def kinds_of(value: Any) -> set[type]:
    """Return the types that the samples have for a value."""
    return value.kinds() if type(value) is Column else {type(value)}


def _packed(values: list[Any], lists: bool) -> tuple[ArraySpec | None, Array | None]:
    kind = type(values[0])
    if kind in (list, tuple):
        return _packed_lists(values) if lists else (None, None)
    if len(set(map(type, values))) > 1 or (spec := spec_of(values[0])) is None:
        return None, None
    if spec.is_scalar:
        return spec, None
    require_small(spec.nbytes)
    layouts = map(_ARRAY_LAYOUT if kind in ARRAYS else ARRAY_TYPES[kind].spec_of, values)
    if len(set(layouts)) > 1:
        return None, None
    if kind is torch.Tensor:
        return spec, view_of(torch.stack(values).contiguous())
    return spec, np.array(values if kind is np.ndarray else list(map(array_of, values)))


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
    # Python's floats stay objects, since dicts and lists find a NaN by its identity.
    if spec is not None and spec.kind is not float and all(x.pack() is spec for x in parts):
        data = np.empty_like(parts[0].array(), shape=(size, *spec.shape))
        for part, at in zip(parts, positions, strict=True):
            data[at] = part.array()
        return Column(size, spec, data)
    values = [value for part in parts for value in part.samples()]
    merged = Column.of([values[at] for at in np.concatenate(positions).argsort().tolist()])
    merged.is_original = all(part.is_original for part in parts)
    return merged


ATOMS: set[type] = SCALARS | {type(np.dtype(kind)) for kind in NUMPY_SCALARS}
ATOMS |= {str, bytes, range, types.NoneType, types.EllipsisType, np.str_}
ATOMS |= {torch.Size, torch.dtype, torch.memory_format}
"""Types whose values cannot change."""


def name_of(value: Any) -> str:
    if not isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        if isinstance(value, np.ufunc) or "method" in type(value).__name__:
            return str(getattr(value, "__qualname__", value.__name__)).replace("Base.", ".")
        value = type(value)
    name = f"{value.__module__ or 'builtins'}.{value.__qualname__}".lstrip("_")
    return re.sub(r"^builtins\.|^main__\.|\._VariableFunctionsClass", "", name)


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
            reason = f"a step is given a {name_of(kind)}, which the compiler does not know"
            raise Unsupported(reason, "keep the data in arrays, tensors, frames or plain lists")


def _is_plain_array(value: Any) -> bool:
    if type(value) in ARRAYS:
        return not value.dtype.hasobject
    return is_ordinary(value) if type(value) is torch.Tensor else spec_of(value) is not None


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


def has_columns(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if isinstance(value, (list, tuple, dict)):
        return any(map(has_columns, value.values() if isinstance(value, dict) else value))
    return type(value) is Column


def per_sample(value: Any, size: int, samples_of: Any = Column.samples) -> list[Any]:
    """Return the argument as each sample has it, rebuilding any container that holds a column."""
    kind = type(value)
    if kind is Column:
        return list(samples_of(value))
    if kind not in (tuple, list, dict, slice) or not has_columns(value):
        return [value] * size
    if kind is slice:
        parts = value.start, value.stop, value.step
        return list(map(slice, *[per_sample(x, size, samples_of) for x in parts]))
    if kind is dict:
        return list(map(dict, per_sample(list(value.items()), size, samples_of)))
    return list(map(kind, zip(*[per_sample(x, size, samples_of) for x in value], strict=True)))
