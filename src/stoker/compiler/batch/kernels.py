"""The values of casts and arithmetic, for a whole batch. Any process.

Each is one IEEE operation for each element, so NumPy gives the bits that Python and torch do. A
kernel gives None wherever the libraries might differ, such as for a number that does not fit.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.compiler.batch.columns import Column, Writer
from stoker.compiler.batch.specs import (
    ARRAYS,
    NUMBERS,
    NUMPY_SCALARS,
    Array,
    ArraySpec,
    array_of,
    spec_of,
)
from stoker.kernels import pixels

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run

Values = Array | Writer | None

NUMERIC = {*NUMBERS, *NUMPY_SCALARS, *ARRAYS, torch.Tensor}
_EXACT_IN_DOUBLE = 1 << 53
_CASTS_BY_VALUE = int(np.__version__.partition(".")[0]) < 2


def _magnitude(data: Array) -> int:
    return max(-int(data.min()), int(data.max()))


def can_cast(source: np.dtype[Any], target: np.dtype[Any], data: Callable[[], Array]) -> bool:
    """Whether every library turns these values into the same ones of that dtype."""
    if source == target or target.kind == "b" or source.kind == "b":
        return True
    if target.kind == "f":
        if target.itemsize == 2 or (source.kind == "f" and source.itemsize == 2):
            return False  # by way of float32 or not, and with their own NaNs
        return source.kind == "f" or source.itemsize < 8 or _magnitude(data()) < _EXACT_IN_DOUBLE
    if np.can_cast(source, target):
        return True
    low, high, limits = data().min().item(), data().max().item(), np.iinfo(target)
    return bool(limits.min <= low and high <= limits.max)


def writer_of(run: "Run", column: Column, dtype: np.dtype[Any]) -> Writer:
    """It computes the column's values, as that dtype."""
    if column.data is None and column.writer and column.spec and column.spec.dtype == dtype:
        run.deferred.pop(column.writer, None)
        return column.writer
    data = column.array()
    return lambda out, rows: np.copyto(out, data[rows], casting="unsafe")


def cast(run: "Run", spec: ArraySpec, value: Any, *arguments: Any, **keywords: Any) -> Values:
    """For a function that keeps each value and its place, in whatever type or dtype."""
    if type(value) is not Column:
        return _assembled(run, spec, value) if type(value) in (list, tuple) else None
    for option in (*arguments, *keywords.values()):
        if type(option) is Column or (type(option) is str and option == "same_value"):
            return None  # with that `casting`, NumPy's errors depend on the values
    source = value.spec
    assert source is not None
    if spec.kind is float and value.has_python_nan():
        return None
    if not can_cast(source.dtype, spec.dtype, value.array):
        return None
    if source.shape != spec.shape:
        is_number = source.nbytes == source.dtype.itemsize and spec.nbytes == spec.dtype.itemsize
        return value.array().reshape(-1, *spec.shape).astype(spec.dtype) if is_number else None
    if source.dtype == spec.dtype and value.data is not None:
        return value.data
    return writer_of(run, value, spec.dtype) if spec.shape else value.array().astype(spec.dtype)


def rows_of(run: "Run", value: Any, dtype: np.dtype[Any]) -> Array | None:
    """A column or a value as an array of that dtype. A value's has one row."""
    if type(value) is Column:
        is_numeric, data = value.spec is not None and value.spec.kind in NUMERIC, value.array()
    elif is_numeric := type(value) in NUMERIC and spec_of(value) is not None:
        data = array_of(value)[None]
    if not is_numeric or not can_cast(data.dtype, dtype, lambda: data):
        return None
    return data.astype(dtype, copy=False)


def _assembled(run: "Run", spec: ArraySpec, items: Any) -> Array | None:
    """For `torch.tensor([a, b])`."""
    parts = [rows_of(run, item, spec.dtype) for item in items]
    if not spec.shape or len(parts) != spec.shape[0]:
        return None
    out = np.empty((run.size, *spec.shape), spec.dtype)
    for at, part in enumerate(parts):
        if part is None or part.shape[1:] != spec.shape[1:]:
            return None
        out[:, at] = part
    return out


def _numeric_spec(value: Any) -> ArraySpec | None:
    spec = value.spec if type(value) is Column else spec_of(value)
    return spec if spec is not None and spec.kind in NUMERIC else None


def _aligned(data: Array, spec: ArraySpec) -> Array:
    missing = len(spec.shape) + 1 - data.ndim
    return data.reshape(len(data), *[1] * missing, *data.shape[1:]) if missing else data


def _are_comparable(left: Any, right: Any, specs: tuple[ArraySpec, ArraySpec]) -> bool:
    """Whether both are one library's business, with a promotion that does not depend on values."""
    kinds = [spec.kind for spec in specs]
    if torch.Tensor in kinds:
        return np.ndarray not in kinds and kinds[0] not in NUMPY_SCALARS
    varies = any(
        type(x) is Column and not spec.shape for x, spec in zip((left, right), specs, strict=True)
    )
    is_numpys = not all(kind in NUMBERS for kind in kinds)
    return not (_CASTS_BY_VALUE and is_numpys and varies and specs[0].dtype != specs[1].dtype)


def arithmetic(ufunc: np.ufunc) -> Callable[..., Values]:
    def kernel(
        run: "Run", spec: ArraySpec, left: Any, right: Any, *rest: Any, **named: Any
    ) -> Values:
        first, second, dtype = _numeric_spec(left), _numeric_spec(right), spec.dtype
        if rest or named or first is None or second is None or spec.kind not in NUMERIC:
            return None
        if (
            dtype.kind == "b"
            or dtype == np.float16
            or not _are_comparable(left, right, (first, second))
        ):
            return None
        if (
            ufunc is np.true_divide
            and second.kind is torch.Tensor
            and first.kind is not torch.Tensor
        ):
            return None  # torch multiplies by the reciprocal
        if dtype.kind == "f" and ufunc in (np.floor_divide, np.remainder):
            return None
        if (other := rows_of(run, right, dtype)) is None:
            return None
        if spec.kind is float and ufunc is np.true_divide and not other.all():
            return None  # Python raises for infinity and NaN too
        other = _aligned(other, spec)
        if (
            type(left) is Column
            and first.shape == spec.shape != ()
            and can_cast(first.dtype, dtype, left.array)
        ):
            return then(writer_of(run, left, dtype), ufunc, other)
        if (own := rows_of(run, left, dtype)) is None:
            return None
        if dtype.kind != "f" and spec.is_scalar and not _fits(ufunc, own, other, dtype):
            return None
        return ufunc(_aligned(own, spec), other)  # type: ignore[no-any-return]

    return kernel


def on_indices(operation: Callable[..., Any], left: Any, right: Any) -> Column | None:
    """Adding, subtracting or multiplying Python's integers, where 64 bits are enough."""
    spans = []
    for value in left, right:
        if type(value) is int:
            spans.append((value, value))
        elif type(value) is Column and value.spec is not None and value.spec.kind is int:
            spans.append(value.bounds())
        else:
            return None
    ends = [operation(one, other) for one in spans[0] for other in spans[1]]
    if max(map(abs, (*ends, *spans[0], *spans[1]))) >= 1 << 62:
        return None
    column = left if type(left) is Column else right
    data = operation(*[x.array() if type(x) is Column else x for x in (left, right)])
    result = Column.over(data, column.spec)
    result.span = min(ends), max(ends)
    result.is_varied = column.is_varied or (type(right) is Column and right.is_varied)
    return result


class Tabled:
    """A writer of images whose values depend only on a byte and its channel."""

    def __init__(self, planes: Array, table: Array) -> None:
        self.planes, self.table = planes, table

    def __call__(self, out: Array, rows: slice) -> None:
        planes = self.planes[rows]
        fits = (out.shape, out.dtype) == (planes.shape, self.table.dtype)
        target = out if fits else np.empty(planes.shape, self.table.dtype)
        pixels.lookup(planes, self.table, target)
        if not fits:
            np.copyto(out, target, casting="unsafe")


def image_writer(run: "Run", column: Column, dtype: np.dtype[Any]) -> Writer:
    """`writer_of`, for images of bytes that arithmetic is to follow."""
    planes = column.array()
    if not pixels.VERSION or planes.ndim != 4 or planes.dtype != np.uint8:
        return writer_of(run, column, dtype)
    return Tabled(planes, np.arange(256, dtype=dtype)[None].repeat(planes.shape[1], 0))


def then(before: Writer, ufunc: np.ufunc, operand: Array) -> Writer:
    is_shared = len(operand) == 1
    if (
        type(before) is Tabled
        and is_shared
        and (operand.size == 1 or operand.shape[1:] == (len(before.table), 1, 1))
    ):
        table = np.empty_like(before.table)
        return Tabled(before.planes, ufunc(before.table, operand.reshape(-1, 1), out=table))

    def write(out: Array, rows: slice) -> None:
        before(out, rows)
        ufunc(out, operand if is_shared else operand[rows], out=out)

    return write


def _fits(ufunc: np.ufunc, left: Array, right: Array, dtype: np.dtype[Any]) -> bool:
    """Python's integers grow where an array's wrap around, and NumPy's scalars warn."""
    if ufunc is np.subtract and dtype.kind == "u":
        return False
    most = (operator.mul if ufunc is np.multiply else operator.add)(
        _magnitude(left), _magnitude(right)
    )
    return bool(most <= np.iinfo(dtype).max)


def comparison(ufunc: np.ufunc) -> Callable[..., Values]:
    def kernel(run: "Run", spec: ArraySpec, left: Any, right: Any) -> Values:
        first, second = _numeric_spec(left), _numeric_spec(right)
        if first is None or second is None or not _are_comparable(left, right, (first, second)):
            return None
        dtype = first.dtype
        if dtype != second.dtype:
            # Only a Python number that the column's dtype holds, or that torch would round to it.
            if type(left) is not Column or type(right) not in (int, float) or dtype.kind == "b":
                return None
            rounds = first.kind is torch.Tensor and dtype == np.float32
            if not can_cast(second.dtype, dtype, lambda: np.asarray(right)):
                return None
            if not rounds and np.asarray(right).astype(dtype).item() != right:
                return None
            if dtype.kind != "f" and type(right) is float:
                return None
        own, other = rows_of(run, left, dtype), rows_of(run, right, dtype)
        if own is None or other is None:
            return None
        return ufunc(_aligned(own, spec), _aligned(other, spec))  # type: ignore[no-any-return]

    return kernel


def unary(ufunc: np.ufunc) -> Callable[..., Values]:
    def kernel(_run: "Run", spec: ArraySpec, value: Any, *rest: Any, **named: Any) -> Values:
        source = _numeric_spec(value)
        if (
            rest
            or named
            or source is None
            or source.dtype != spec.dtype
            or spec.dtype == np.float16
        ):
            return None
        data = value.array()
        if spec.dtype.kind == "f" and np.isnan(data).any():
            return None  # libraries differ on the sign of a NaN
        is_safe = spec.dtype.kind == "f" or (
            spec.dtype.kind == "i" and _magnitude(data) <= np.iinfo(spec.dtype).max
        )
        return ufunc(data) if is_safe else None

    return kernel
