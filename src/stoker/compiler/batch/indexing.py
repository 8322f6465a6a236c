"""Rules for subscripts: gathers, windows and slices. Any process."""

import operator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from stoker.compiler.batch import kernels
from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.containers import (
    getitem_of_object,
    getitem_of_objects,
    setitem_of_object,
)
from stoker.compiler.batch.kernels import Values
from stoker.compiler.batch.run import OPERATORS, Run
from stoker.compiler.batch.specs import ARRAYS, Array, ArraySpec, array_of, make_spec
from stoker.compiler.batch.steps import step, write_to
from stoker.compiler.registry import Guard, Op, writes_to

_INDEXED = {*ARRAYS, torch.Tensor}
_BASIC = {int, type(None), type(...)}


def integers(value: Any) -> Array | None:
    """A column of single whole numbers, as an index takes them."""
    spec = value.pack() if type(value) is Column else None
    if spec is None or spec.shape or spec.dtype.kind not in "iu" or spec.dtype == np.uint64:
        return None
    if spec.kind is torch.Tensor and spec.dtype == np.uint8:
        return None  # a mask
    return value.array().astype(np.int64, copy=False)  # type: ignore[no-any-return]


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        return {type(part.start), type(part.stop), type(part.step)} <= {int, type(None)}
    return type(part) in _BASIC


def _varying(key: Any) -> tuple[tuple[Any, ...], int] | None:
    """The key's parts, and the place of the only one that is not basic."""
    parts = key if type(key) is tuple else (key,)
    odd = [at for at, part in enumerate(parts) if not _is_basic(part)]
    return (parts, odd[0]) if len(odd) == 1 else None


def _along(base: Any, parts: tuple[Any, ...], at: int) -> tuple[Array, int] | None:
    """The base with all other parts applied, and the axis that the one at that place is for."""
    if any(part is ... for part in parts[:at]):
        return None
    data = array_of(base)
    if len(parts) > 1:
        data = data[(*parts[:at], slice(None), *parts[at + 1 :])]
    return data, sum(type(part) is not int for part in parts[:at])


def _gather(_run: Run, spec: ArraySpec, base: Any, key: Any) -> Values:
    if type(base) is Column:
        return _within(base, key)
    if type(key) is Column and (rows := integers(key)) is not None:
        return _rows(array_of(base), rows)
    if (found := _varying(key)) is None or (rows := integers(found[0][found[1]])) is None:
        return None
    if (view := _along(base, *found)) is None:
        return None
    return _rows(np.moveaxis(view[0], view[1], 0) if view[1] else view[0], rows)


def _rows(data: Array, rows: Array) -> Array:
    # `take` is quicker, but would first copy all of an array that is not contiguous.
    return data.take(rows, 0) if data.flags.c_contiguous else data[rows]


def _within(column: Column, key: Any) -> Array | None:
    assert column.spec is not None
    if column.spec.kind not in _INDEXED:
        return None
    parts = key if type(key) is tuple else (key,)
    if all(map(_is_basic, parts)):
        return column.array()[(slice(None), *parts)]
    if (rows := integers(parts[0])) is not None and all(map(_is_basic, parts[1:])):
        return column.array()[(slice(None), slice(None), *parts[1:])][np.arange(column.size), rows]
    is_list = type(key) is list and set(map(type, key)) == {int}
    if is_list or (type(key) in _INDEXED and key.ndim == 1 and array_of(key).dtype == np.int64):
        return column.array()[:, key if is_list else array_of(key)]
    return None


def _window(base: Any, start: int, length: int, step: Any, before: Any, after: Any) -> Any:
    return base[(*before, slice(start, start + length, step), *after)]


def _windows(
    _run: Run,
    _spec: ArraySpec,
    base: Any,
    start: Column,
    length: int,
    step: Any,
    before: Any,
    after: Any,
) -> Values:
    if (view := _along(base, (*before, 0, *after), len(before))) is None:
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


def _as_window(key: Any) -> tuple[Any, ...] | None:
    """The arguments of `_window`, if the key has a slice of one length at several places."""
    if (found := _varying(key)) is None or type(cut := found[0][found[1]]) is not slice:
        return None
    (parts, at), starts, stops = found, integers(cut.start), integers(cut.stop)
    if starts is None or stops is None or not (cut.step is None or type(cut.step) is int):
        return None
    lengths = stops - starts
    length = int(lengths[0])
    if min(length, cut.step or 1) <= 0 or np.count_nonzero(lengths - length):
        return None
    start = Column.over(starts, make_spec(int, starts.dtype))
    start.span = cut.start.span
    return start, length, cut.step, parts[:at], parts[at + 1 :]


_GUARD = Guard([(torch.Tensor, "__getitem__"), (torch.Tensor, "__setitem__")])
_GATHER = Op("indexing an array", operator.getitem, kernel=_gather, guard=_GUARD)
_WINDOW = Op("a window of an array", _window, kernel=_windows, guard=_GUARD)


def _getitem(run: Run, owner: Any, key: Any) -> Any:
    kind = type(owner)
    if kind in _INDEXED:
        run.has_memory_map |= kind is np.memmap
        if type(key) is not Column and (window := _as_window(key)) is not None:
            return step(run, _WINDOW, owner, *window)
        return step(run, _GATHER, owner, key)
    if kind is Column:
        if not owner.kinds() <= _INDEXED:
            return getitem_of_objects(run, owner, key)
        return step(run, _GATHER, owner, key)
    return getitem_of_object(run, owner, key)


def _assign(run: Run, spec: ArraySpec, target: Column, key: Any, value: Any) -> Values:
    parts = key if type(key) is tuple else (key,)
    rows = kernels.rows_of(run, value, spec.dtype)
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


_ASSIGN = Op(
    "assigning into an array", operator.setitem, writes_to(0), kernel=_assign, guard=_GUARD
)


def _setitem(run: Run, owner: Any, key: Any, value: Any) -> None:
    kinds = owner.kinds() if type(owner) is Column else {type(owner)}
    if kinds <= _INDEXED:
        write_to(run, _ASSIGN, owner, key, value)
    else:
        setitem_of_object(run, owner, key, value)


def getitem_method(run: Run, _op: Op, owner: Any, key: Any) -> Any:
    if not (owner.kinds() if type(owner) is Column else {type(owner)}) <= _INDEXED:
        run.refuse("there is no rule for indexing a subclass of an array or a tensor")
    return _getitem(run, owner, key)


OPERATORS["getitem"], OPERATORS["setitem"] = _getitem, _setitem
