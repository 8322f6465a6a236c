"""Kernels, which compute a step's values for a whole batch. Any process.

Each is a copy or one IEEE operation for each element, so a batch has the bits that its samples
would. A kernel returns None wherever they might differ, as for a number that does not fit.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from stoker.compiler.batch import columns
from stoker.compiler.batch.columns import Array, ArraySpec, Column, Tabled, array_of, spec_of
from stoker.kernels import pixels

Values = Array | Tabled | None
Kernel = Callable[..., Values]

INDEXED = {*columns.ARRAYS, torch.Tensor}
_NUMERIC = columns.SCALARS | INDEXED
_MAX_CHANNELS = 4
CASTS_BY_VALUE = int(np.__version__.partition(".")[0]) < 2


@dataclass(slots=True)
class KernelCall:
    """The call that a kernel computes. The call's own arguments follow this one."""

    size: int
    function: Any
    spec: ArraySpec
    """The spec of the result."""
    columns: list[Column]
    """All the columns among the arguments. Each has a spec."""

    def only(self, value: Any) -> Array | None:
        """Return an argument's rows, if it is the only column and has the result's dtype."""
        (column, *others), spec = self.columns, self.columns[0].spec
        if others or column is not value or spec is None or spec.kind not in _NUMERIC:
            return None
        return column.array() if spec.dtype == self.spec.dtype else None

    def on_array(self, data: Array, *arguments: Any, **keywords: Any) -> Array:
        """Call the library with a new array in place of the first argument."""
        value = torch.from_numpy(data) if self.spec.kind is torch.Tensor else data
        return array_of(self.function(value, *arguments, **keywords))


@functools.cache
def _exact_range(source: np.dtype[Any], target: np.dtype[Any]) -> tuple[float, float] | None:
    """Return the values that every library casts alike, or None if that is all of them."""
    if source == target or "b" in (source.kind, target.kind):
        return None
    if target.kind != "f":
        return None if np.can_cast(source, target) else (np.iinfo(target).min, np.iinfo(target).max)
    if np.float16 in (source, target):
        return 1, 0  # through float32 or not, and with their own NaNs
    return None if source.kind == "f" or source.itemsize < 8 else (1 - 2**53, 2**53 - 1)


def can_cast(data: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether every library converts these values to the same ones of that dtype."""
    if (ends := _exact_range(data.dtype, dtype)) is None:
        return True
    low, high = (data, data) if data.size == 1 else (data.min(), data.max())  # often one constant
    return bool(ends[0] <= low.item() <= high.item() <= ends[1])


def converted(data: Array | Tabled, dtype: np.dtype[Any]) -> Values:
    """Return the values as that dtype, or None. Images of bytes are not converted yet."""
    if isinstance(data, Tabled):
        return data if data.table.dtype == dtype else converted(data.write(), dtype)
    is_image = data.ndim == 4 and data.shape[1] <= _MAX_CHANNELS and data.dtype == np.uint8
    if is_image and dtype.char in "fd" and pixels.VERSION:
        return Tabled(data, np.arange(256, dtype=dtype)[None].repeat(data.shape[1], 0))
    return data.astype(dtype, copy=False) if can_cast(data, dtype) else None


def values_of(column: Column, dtype: np.dtype[Any]) -> Values:
    return converted(column.data if type(column.data) is Tabled else column.array(), dtype)


def then(values: Values, ufunc: np.ufunc, operand: Array) -> Values:
    """Apply a ufunc to the values, and an operand that has one row or as many."""
    if isinstance(values, Tabled):
        if operand.size == 1 or operand.shape == (1, len(values.table), 1, 1):
            return Tabled(values.planes, ufunc(values.table, operand.reshape(-1, 1)))
        values = values.write()
    return None if values is None else ufunc(values, operand)


def cast(step: KernelCall, value: Any, *arguments: Any, **keywords: Any) -> Values:
    """Compute a function that keeps each value and its place, in whatever type or dtype."""
    spec = step.spec
    if type(value) is not Column:
        return _joined(np.stack, step, value) if spec.shape else None  # `torch.tensor([a, b])`
    for option in (*arguments, *keywords.values()):
        if type(option) is Column or (type(option) is str and option == "same_value"):
            return None  # with that `casting`, NumPy's errors depend on the values
    if value.spec is not None and value.spec.shape == spec.shape:
        return values_of(value, spec.dtype)
    is_number = value.array().size == value.size and spec.nbytes == spec.dtype.itemsize
    return converted(value.array().reshape(-1, *spec.shape), spec.dtype) if is_number else None


def item(step: KernelCall, value: Any, *at: Any) -> Values:
    return None if at else cast(step, value)


def _numeric_spec(value: Any) -> ArraySpec | None:
    spec = value.spec if type(value) is Column else spec_of(value)
    return spec if spec is not None and spec.kind in _NUMERIC else None


def _rows_of(value: Any, dtype: np.dtype[Any], axes: int = 0) -> Array | None:
    """Return a column as rows of that dtype and at least so many axes, or a constant as one row."""
    if (spec := _numeric_spec(value)) is None:
        return None
    data = value.array() if type(value) is Column else array_of(value)[None]
    if not can_cast(data, dtype):
        return None
    shape = len(data), *[1] * (axes - len(spec.shape)), *spec.shape
    return data.astype(dtype, copy=False).reshape(shape)


def _is_number(column: Column) -> bool:
    return column.spec is not None and not column.spec.shape


def _arithmetic(ufunc: np.ufunc, step: KernelCall, left: Any, right: Any) -> Values:
    first, second, spec = _numeric_spec(left), _numeric_spec(right), step.spec
    if first is None or second is None or spec.kind not in INDEXED or spec.dtype.char in "?e":
        return None
    if spec.kind is torch.Tensor:
        if np.ndarray in (first.kind, second.kind) or first.kind in columns.NUMPY_SCALARS:
            return None  # both libraries take part
        if ufunc is np.true_divide and first.kind is not torch.Tensor:
            return None  # torch multiplies by the reciprocal
    elif CASTS_BY_VALUE and first.dtype != second.dtype and any(map(_is_number, step.columns)):
        return None
    if (other := _rows_of(right, spec.dtype, len(spec.shape))) is None:
        return None
    if type(left) is Column and first.shape == spec.shape:
        return then(values_of(left, spec.dtype), ufunc, other)
    return then(_rows_of(left, spec.dtype, len(spec.shape)), ufunc, other)


def _remainder(left: Array, right: Array) -> Array:
    return np.asarray(left - left // right * right)  # NumPy has vector code only for `//`


def _on_integers(ufunc: Any, step: KernelCall, left: Any, right: Any) -> Values:
    """Compute an operator for integers and a positive number, on which the libraries agree."""
    is_exact = step.spec.dtype.kind in "iu" and type(right) is int and right > 0
    return _arithmetic(ufunc, step, left, right) if is_exact else None


_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
OPERATOR_KERNELS: dict[str, Kernel]
OPERATOR_KERNELS = {name: functools.partial(_arithmetic, x) for name, x in _UFUNCS.items()}
_INTEGER_UFUNCS = {"mod": _remainder, "floordiv": np.floor_divide, "and_": np.bitwise_and}
OPERATOR_KERNELS |= {k: functools.partial(_on_integers, x) for k, x in _INTEGER_UFUNCS.items()}


def in_place(name: str) -> Kernel:
    def kernel(step: KernelCall, target: Column, other: Any) -> Values:
        """Decline a wider operand, which in place is not rounded to the target's dtype first."""
        wide = _numeric_spec(other)
        if wide is None or (wide.dtype != step.spec.dtype and wide.kind not in columns.NUMBERS):
            return None
        return OPERATOR_KERNELS[name](step, target, other)

    return kernel


def pointwise(step: KernelCall, value: Any, *given: Any, **named: Any) -> Values:
    """Give the whole batch to a function that only compares, selects or changes signs."""
    constants, spec = [x for x in (*given, *named.values()) if x is not None], step.columns[0].spec
    if value is not step.columns[0] or not columns.NUMBERS.keys() >= set(map(type, constants)):
        return None
    if spec is None or not (spec.kind is torch.Tensor or (spec.kind is np.ndarray and spec.shape)):
        return None
    if step.spec.dtype.kind == "f":
        # A library's vector and scalar loops may differ over NaN and negative zero.
        for data in value.array(), np.array(constants, float):
            if (np.isnan(data) | (np.signbit(data) & (data == 0))).any():
                return None
    return step.on_array(value.array().copy(), *given, **named)


def _comparison(ufunc: np.ufunc, step: KernelCall, left: Any, right: Any) -> Values:
    """Compare tensors with a number in their dtype, as torch does but without calling it."""
    spec = _numeric_spec(left)
    if spec is not None and spec.kind is torch.Tensor and type(right) in (int, float):
        keeps_dtype = spec.dtype.char in "fd" or (spec.dtype.kind in "iu" and type(right) is int)
        fits = keeps_dtype and (right == 0 or 1e-30 < abs(right) < 1e30)
        if fits and (number := _rows_of(right, spec.dtype)) is not None:
            return then(left.array(), ufunc, number)
    return pointwise(step, left, right)


_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
OPERATOR_KERNELS |= {name: functools.partial(_comparison, x) for name, x in _COMPARISONS.items()}


def zeros_like(step: KernelCall, _model: Column, *, dtype: Any = None) -> Values:
    return np.zeros((step.size, *step.spec.shape), step.spec.dtype)


def ones_like(step: KernelCall, _model: Column, *, dtype: Any = None) -> Values:
    return np.ones((step.size, *step.spec.shape), step.spec.dtype)


ELEMENTWISE = {cast, pointwise, zeros_like, ones_like, *OPERATOR_KERNELS.values()}
"""The kernels that treat each element alike, wherever the result has the columns' shape."""


def reshape(step: KernelCall, value: Any, *arguments: Any, **keywords: Any) -> Values:
    has_order = any(type(x) is str and x != "C" for x in (*arguments, *keywords.values()))
    data = None if has_order else step.only(value)
    return None if data is None else data.reshape(len(data), *step.spec.shape)


def strided(step: KernelCall, value: Any, *arguments: Any, **keywords: Any) -> Values:
    """Compute a function that permutes, flips or narrows axes, as a view of the batch.

    The library is given an array of each element's offset, and its result shows the strides.
    """
    if (data := step.only(value)) is None:
        return None
    data = np.ascontiguousarray(data)
    offsets = np.arange(0, data[0].nbytes, data.itemsize).reshape(data.shape[1:])
    moved = step.on_array(offsets, *arguments, **keywords)
    start, strides = moved.item(0), [data[0].nbytes]
    strides += [moved.take(1, axis, mode="clip").item(0) - start for axis in range(moved.ndim)]
    return np.ndarray((len(data), *moved.shape), data.dtype, data, start, strides)


def _joined(join: Any, step: KernelCall, items: Any, *given: Any, **named: Any) -> Values:
    axis, *others = (*given, *named.values()) or (0,)
    if type(items) not in (list, tuple) or type(axis) is not int or others:
        return None
    parts, dtypes, dtype = [], set(), step.spec.dtype
    for one in items:
        if (spec := _numeric_spec(one)) is None or (rows := _rows_of(one, dtype)) is None:
            return None
        dtypes.add(spec.dtype)
        parts.append(np.broadcast_to(rows, (step.size, *spec.shape)))
    is_ragged = len({x.ndim if join is np.concatenate else x.shape for x in parts}) > 1
    if is_ragged or (len(dtypes) > 1 and dtype.itemsize < 4):
        return None
    return np.asarray(join(parts, axis % len(step.spec.shape) + 1))


def joining(join: Callable[..., Array]) -> Kernel:
    return functools.partial(_joined, join)


def integers(value: Any) -> Array | None:
    """Return a column's values as an array of indices, or None if they are not single integers."""
    spec = value.spec or value.pack() if type(value) is Column else None
    if spec is columns.INTEGER:
        return value.array()  # type: ignore[no-any-return]
    if spec is None or spec.shape or spec.dtype.kind not in "iu" or spec.dtype == np.uint64:
        return None
    is_mask = spec.kind is torch.Tensor and spec.dtype == np.uint8
    return None if is_mask else value.array().astype(np.int64, copy=False)


def is_basic(part: Any) -> bool:
    if type(part) is slice:
        return {type(part.start), type(part.stop), type(part.step)} <= {int, type(None)}
    return type(part) is int or part is None or part is ...


def _picked(data: Array, rows: Array) -> Array:
    # `take` is quicker, but would first copy all of an array that is not contiguous.
    return data.take(rows, 0) if data.flags.c_contiguous else data[rows]


def gather(step: KernelCall, base: Any, key: Any) -> Values:
    """Index an array by a key that is basic, but for at most one integer of each sample."""
    if type(key) is Column and type(base) is not Column:
        return None if (rows := integers(key)) is None else _picked(array_of(base), rows)
    parts = key if type(key) is tuple else (key,)
    varying = [at for at, part in enumerate(parts) if not is_basic(part)]
    if type(base) is Column and not varying:
        return base.array()[(slice(None), *parts)]
    if len(varying) != 1 or (rows := integers(parts[at := varying[0]])) is None:
        return None
    if any(part is ... for part in parts[:at]):
        return None
    whole, axis = (*parts[:at], slice(None), *parts[at + 1 :]), _axis_after(parts[:at])
    if type(base) is Column:
        return np.moveaxis(base.array()[(slice(None), *whole)], axis + 1, 1)[range(base.size), rows]
    return _picked(np.moveaxis(array_of(base)[whole], axis, 0), rows)


def _axis_after(parts: Any) -> int:
    return sum(type(part) is not int for part in parts)


def windows(
    _step: KernelCall, base: Any, start: Column, length: int, before: Any, after: Any
) -> Values:
    """Compute `base[*before, start : start + length, *after]`."""
    data, axis = array_of(base), 0
    if before or after:
        data, axis = data[(*before, slice(None), *after)], _axis_after(before)
    (starts, offset), count = start.origin or (start, 0), data.shape[axis] - length + 1
    if min(starts.samples()) < 0 or max(starts.samples()) + offset >= count:
        return None
    shape = count, *data.shape[:axis], length, *data.shape[axis + 1 :]
    strides = data.strides[axis], *data.strides
    if data.flags.c_contiguous:  # this is quicker than `as_strided`
        return np.ndarray(shape, data.dtype, data, 0, strides)[offset:][starts.array()]
    return as_strided(data, shape, strides, writeable=False)[start.array()]


def assign(step: KernelCall, target: Column, key: Any, value: Any) -> Values:
    if step.spec.kind is torch.Tensor and columns.kinds_of(value) == {np.ndarray}:
        return None
    parts = key if type(key) is tuple else (key,)
    if all(map(is_basic, parts)):
        place = (slice(None), *parts)
    elif (at := integers(key)) is not None:
        place = (np.arange(target.size), at)
    else:
        return None
    data = target.array().copy()
    axes = data[place].ndim
    if (rows := _rows_of(value, data.dtype, axes - 1)) is None or rows.ndim > axes:
        return None
    data[place] = rows
    return data
