"""Kernels, which compute a step's values for a whole batch. Any process.

Each is a copy or one IEEE operation for each element, so NumPy gives the bits that Python and torch
do. A kernel returns None wherever the libraries might differ, as for a number that does not fit.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from stoker.compiler.batch.columns import (
    ARRAYS,
    INTEGER,
    NUMBERS,
    NUMPY_SCALARS,
    Array,
    ArraySpec,
    Column,
    Writer,
    array_of,
    columns_in,
    spec_of,
)
from stoker.kernels import pixels

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


Values = Array | Writer | None

NUMERIC = {*NUMBERS, *NUMPY_SCALARS, *ARRAYS, torch.Tensor}
_EXACT_IN_DOUBLE = 1 << 53
_MAX_CHANNELS = 4
_CASTS_BY_VALUE = int(np.__version__.partition(".")[0]) < 2


def _magnitude(data: Array) -> int:
    return max(-int(data.min()), int(data.max()))


_is_safe = functools.cache(np.can_cast)


def can_cast(source: np.dtype[Any], target: np.dtype[Any], data: Callable[[], Array]) -> bool:
    """Return whether every library converts these values to the same ones of that dtype."""
    if source == target or target.kind == "b" or source.kind == "b":
        return True
    if target.kind == "f":
        if target.itemsize == 2 or (source.kind == "f" and source.itemsize == 2):
            return False  # through float32 or not, and with their own NaNs
        return source.kind == "f" or source.itemsize < 8 or _magnitude(data()) < _EXACT_IN_DOUBLE
    if _is_safe(source, target):
        return True
    low, high, limits = data().min().item(), data().max().item(), np.iinfo(target)
    return bool(limits.min <= low and high <= limits.max)


class CastWriter:
    """A writer that casts an array. Later steps can work on the source, which is often smaller."""

    def __init__(self, source: Array, dtype: np.dtype[Any]) -> None:
        self.source, self.dtype = source, dtype

    def __call__(self, out: Array, rows: slice) -> None:
        out[...] = self.source[rows]


def writer_of(run: "Run", column: Column, dtype: np.dtype[Any]) -> Writer:
    """Return a writer that computes the column's values as that dtype."""
    if column.data is None and column.writer and column.spec and column.spec.dtype == dtype:
        run.deferred.pop(column.writer, None)
        return column.writer
    return CastWriter(column.array(), dtype)


def cast(run: "Run", spec: ArraySpec, value: Any, *arguments: Any, **keywords: Any) -> Values:
    """Compute a function that keeps each value and its place, in whatever type or dtype."""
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
    """Return a column as an array of that dtype, or any other value as an array of one row."""
    if type(value) is Column:
        is_numeric, data = value.spec is not None and value.spec.kind in NUMERIC, value.array()
    elif is_numeric := type(value) in NUMERIC and spec_of(value) is not None:
        data = array_of(value)[None]
    if not is_numeric or not can_cast(data.dtype, dtype, lambda: data):
        return None
    return data.astype(dtype, copy=False)


def _assembled(run: "Run", spec: ArraySpec, items: Any) -> Array | None:
    """Compute a call such as `torch.tensor([a, b])`."""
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
    """Return whether one library handles both, with a promotion that does not depend on values."""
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
    """Add, subtract or multiply Python's integers, or return None if 64 bits might not do."""
    if type(left) is not Column or left.spec is not INTEGER:
        return None
    low, high = left.bounds()
    other: Any
    if type(right) is int:
        other, ends = right, [operation(low, right), operation(high, right), right]
    elif type(right) is Column and right.spec is INTEGER:
        other, ends = right.array(), [operation(x, y) for x in (low, high) for y in right.bounds()]
    else:
        return None
    if max(map(abs, ends)) >= 1 << 62:
        return None
    result = Column.over(operation(left.array(), other), INTEGER)
    result.span = (min(ends[:2]), max(ends[:2])) if other is right else (min(ends), max(ends))
    result.is_varied = left.is_varied or (other is not right and right.is_varied)
    return result


class Tabled:
    """A writer of images whose values depend only on a byte and its channel."""

    def __init__(self, planes: Array, table: Array) -> None:
        self.planes, self.table = planes, table

    def __call__(self, out: Array, rows: slice) -> None:
        planes = self.planes[rows]
        fits = (out.shape, out.dtype) == (planes.shape, self.table.dtype)
        target = out if fits else np.empty(planes.shape, self.table.dtype)
        pixels.native.lookup(pixels.VERSION, planes, self.table, target)
        if not fits:
            np.copyto(out, target, casting="unsafe")


def then(before: Writer, ufunc: np.ufunc, operand: Array) -> Writer:
    """Return a writer that applies the ufunc, with that operand, to what `before` writes."""
    is_shared = len(operand) == 1
    if type(before) is CastWriter and is_shared and pixels.VERSION and before.dtype.kind == "f":
        planes = before.source
        if planes.dtype == np.uint8 and planes.ndim == 4 and planes.shape[1] <= _MAX_CHANNELS:
            table = np.arange(256, dtype=before.dtype)[None].repeat(planes.shape[1], 0)
            before = Tabled(planes, table)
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
    """Return whether nothing overflows, where Python's integers would grow and NumPy's warn."""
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


UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
UFUNCS |= {"floordiv": np.floor_divide, "mod": np.remainder}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_SEQUENCES = list, tuple


OPERATOR_KERNELS: dict[str, Any] = {name: arithmetic(ufunc) for name, ufunc in UFUNCS.items()}
OPERATOR_KERNELS |= {name: comparison(ufunc) for name, ufunc in _COMPARISONS.items()}
OPERATOR_KERNELS |= {"neg": unary(np.negative)}


def in_place(name: str) -> Callable[..., Values]:
    def kernel(
        run: "Run", spec: ArraySpec, target: Column, other: Any, *rest: Any, **named: Any
    ) -> Values:
        """Decline a wider operand, which in place is not rounded to the target's dtype first."""
        wide = other.spec if type(other) is Column else spec_of(other)
        if wide is None or (wide.dtype != spec.dtype and wide.kind not in (int, float, bool)):
            return None
        return OPERATOR_KERNELS[name](run, spec, target, other, *rest, **named)  # type: ignore[no-any-return]

    return kernel


def item(run: "Run", spec: ArraySpec, value: Any, *at: Any) -> Values:
    return None if at else cast(run, spec, value)


absolute = unary(np.abs)


def _only_first(kernel: Callable[..., Values]) -> Callable[..., Values]:
    """Wrap a kernel that takes the array of its first argument, and no other column."""

    def checked(
        _run: "Run", spec: ArraySpec, value: Any = None, /, *arguments: Any, **keywords: Any
    ) -> Values:
        if type(value) is not Column or next(columns_in((arguments, keywords)), None) is not None:
            return None
        if value.spec is None or value.spec.kind not in NUMERIC or value.spec.dtype != spec.dtype:
            return None
        return kernel(spec, value.array(), *arguments, **keywords)

    return checked


@_only_first
def reshape(spec: ArraySpec, data: Array, *arguments: Any, **keywords: Any) -> Values:
    has_order = any(type(x) is str and x != "C" for x in (*arguments, *keywords.values()))
    return None if has_order else data.reshape(len(data), *spec.shape)


def _axes(axes: Any, count: int) -> list[int] | None:
    listed = [axes] if type(axes) is int else axes
    if (
        type(listed) not in (list, tuple, torch.Size)
        or set(map(type, listed)) != {int}
        or not count
    ):
        return None
    return [axis % count + 1 for axis in listed]


@_only_first
def permute(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    order = (*axes, *named.values()) or tuple(range(data.ndim - 1))[::-1]
    listed = _axes(order[0] if len(order) == 1 else order, data.ndim - 1)
    return listed and data.transpose(0, *listed)  # type: ignore[return-value]


@_only_first
def swap(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    listed = _axes((*axes, *named.values()), data.ndim - 1)
    return listed and data.swapaxes(*listed)  # type: ignore[return-value]


@_only_first
def move(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    listed = None if named else _axes(axes, data.ndim - 1)
    return listed and np.moveaxis(data, *listed)  # type: ignore[return-value]


@_only_first
def flip(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    given = (*axes, *named.values())
    listed = _axes(given[0] if len(given) == 1 else given, data.ndim - 1)
    return listed and np.flip(data, tuple(listed))  # type: ignore[return-value]


def joining(join: Callable[..., Array]) -> Callable[..., Values]:
    def kernel(
        run: "Run", spec: ArraySpec, items: Any = None, /, *given: Any, **named: Any
    ) -> Values:
        if type(items) not in _SEQUENCES or not named.keys() <= {"dim", "axis"} or given[1:]:
            return None
        axes = _axes((*given, *named.values()) or 0, len(spec.shape))
        dtypes = {
            x.spec.dtype if type(x) is Column and x.spec else getattr(spec_of(x), "dtype", None)
            for x in items
        }
        parts = [rows_of(run, item, spec.dtype) for item in items]
        if (
            axes is None
            or (len(dtypes) > 1 and spec.dtype.itemsize < 4)
            or any(x is None for x in parts)
        ):
            return None
        return join(
            [np.broadcast_to(x, (run.size, *x.shape[1:])) for x in parts if x is not None], axes[0]
        )

    return kernel


def filled(value: int) -> Callable[..., Values]:
    def kernel(
        run: "Run", spec: ArraySpec, _like: Any = None, /, *given: Any, **named: Any
    ) -> Values:
        if next(columns_in((given, named)), None) is not None:
            return None
        return np.full((run.size, *spec.shape), value, spec.dtype)

    return kernel


def clamp(_run: "Run", spec: ArraySpec, value: Any, min: Any = None, max: Any = None) -> Values:
    """Clamp floats, but decline NaN and negative zero, over which libraries differ."""
    bounds = [x for x in (min, max) if x is not None]
    if type(value) is not Column or value.spec is None or value.spec.dtype != spec.dtype:
        return None
    if spec.dtype not in (np.float32, np.float64) or not set(map(type, bounds)) <= {int, float}:
        return None
    if not all(x == 0 or 1e-30 < abs(x) < 1 << 24 for x in bounds) or "-0.0" in map(str, bounds):
        return None
    if np.isnan(data := value.array()).any() or (
        0 in bounds and (np.signbit(data) & (data == 0)).any()
    ):
        return None
    low, high = (None if x is None else spec.dtype.type(x) for x in (min, max))
    return np.asarray(np.clip(data, low, high))


def search(side: Any) -> Callable[..., Values]:
    def kernel(
        _run: "Run", _spec: ArraySpec, items: Any, item: Any, *rest: Any, **named: Any
    ) -> Values:
        if rest or named or type(items) is not list or type(item) is not Column:
            return None
        bounds = (
            np.array(items) if set(map(type, items)) == {int} and items == sorted(items) else None
        )
        if bounds is None or bounds.dtype != np.int64 or item.kinds() != {int}:
            return None
        return np.searchsorted(bounds, item.array(), side)

    return kernel


INDEXED = {*ARRAYS, torch.Tensor}
_BASIC = {int, type(None), type(...)}


def integers(value: Any) -> Array | None:
    """Return a column's values as an array of indices, or None if they are not single integers."""
    spec = value.spec or value.pack() if type(value) is Column else None
    if spec is INTEGER:
        return value.array()  # type: ignore[no-any-return]
    if spec is None or spec.shape or spec.dtype.kind not in "iu" or spec.dtype == np.uint64:
        return None
    if spec.kind is torch.Tensor and spec.dtype == np.uint8:
        return None  # a mask
    return value.array().astype(np.int64, copy=False)  # type: ignore[no-any-return]


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        return {type(part.start), type(part.stop), type(part.step)} <= {int, type(None)}
    return type(part) in _BASIC


def varying_part(key: Any) -> tuple[tuple[Any, ...], int] | None:
    """Return a key's parts and the position of the only one that is not basic, or else None."""
    parts = key if type(key) is tuple else (key,)
    odd = [at for at, part in enumerate(parts) if not _is_basic(part)]
    return (parts, odd[0]) if len(odd) == 1 else None


def _along(base: Any, parts: tuple[Any, ...], at: int) -> tuple[Array, int] | None:
    """Apply all parts of a key but one, and return the view and the axis that is left to index."""
    if any(part is ... for part in parts[:at]):
        return None
    data = array_of(base)
    if len(parts) > 1:
        data = data[(*parts[:at], slice(None), *parts[at + 1 :])]
    return data, sum(type(part) is not int for part in parts[:at])


def gather(run: "Run", spec: ArraySpec, base: Any, key: Any) -> Values:
    if type(base) is Column:
        return _within(run, base, key)
    if type(key) is Column and (rows := integers(key)) is not None:
        return _rows(array_of(base), rows)
    if (found := varying_part(key)) is None or (rows := integers(found[0][found[1]])) is None:
        return None
    if (view := _along(base, *found)) is None:
        return None
    return _rows(np.moveaxis(view[0], view[1], 0) if view[1] else view[0], rows)


def _rows(data: Array, rows: Array) -> Array:
    # `take` is quicker, but would first copy all of an array that is not contiguous.
    return data.take(rows, 0) if data.flags.c_contiguous else data[rows]


def _within(run: "Run", column: Column, key: Any) -> Values:
    assert column.spec is not None
    if column.spec.kind not in INDEXED:
        return None
    parts = key if type(key) is tuple else (key,)
    if all(map(_is_basic, parts)):
        writer, place = column.writer, (slice(None), *parts)
        if type(writer) is CastWriter and writer.source.dtype.kind in "iu":  # it cannot fail
            run.deferred.pop(writer, None)
            if (part := writer.source[place]).ndim > 1:
                return CastWriter(part, writer.dtype)
        return column.array()[place]
    if (rows := integers(parts[0])) is not None and all(map(_is_basic, parts[1:])):
        return column.array()[(slice(None), slice(None), *parts[1:])][np.arange(column.size), rows]
    is_list = type(key) is list and set(map(type, key)) == {int}
    if is_list or (type(key) in INDEXED and key.ndim == 1 and array_of(key).dtype == np.int64):
        return column.array()[:, key if is_list else array_of(key)]
    return None


def windows(
    _run: "Run",
    _spec: ArraySpec,
    base: Any,
    start: Column,
    length: int,
    step: Any,
    before: Any,
    after: Any,
) -> Values:
    if not (before or after):
        view: Any = array_of(base), 0
    elif (view := _along(base, (*before, 0, *after), len(before))) is None:
        return None
    (data, axis), (low, high) = view, start.bounds()
    count = data.shape[axis] - length + 1
    if (low < 0 or high >= count) and not 0 <= start.array().min() <= start.array().max() < count:
        return None
    shape = count, *data.shape[:axis], length, *data.shape[axis + 1 :]
    strides = data.strides[axis], *data.strides
    if data.flags.c_contiguous:
        every = np.ndarray(shape, data.dtype, data, 0, strides)
    else:
        every = as_strided(data, shape, strides, writeable=False)
    if step is not None:
        every = every[(*[slice(None)] * (axis + 1), slice(None, None, step))]
    return every[start.array()]


def assign(run: "Run", spec: ArraySpec, target: Column, key: Any, value: Any) -> Values:
    parts = key if type(key) is tuple else (key,)
    rows = rows_of(run, value, spec.dtype)
    if rows is None or (
        spec.kind is torch.Tensor and type(value) is Column and value.kinds() == {np.ndarray}
    ):
        return None
    data, at = target.array().copy(), integers(parts[0])
    if all(map(_is_basic, parts)):
        place = (slice(None), *parts)
    elif at is not None and len(parts) == 1:
        place = (np.arange(target.size), at)
    else:
        return None
    missing = data[place].ndim - rows.ndim
    if missing < 0:
        return None
    data[place] = rows.reshape(len(rows), *[1] * missing, *rows.shape[1:])
    return data
