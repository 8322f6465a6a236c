"""Vectorised indexing of pandas frames and series. Any process.

pandas itself gives the first sample's row in each batch, for its dtype and labels. The other rows
are taken from the frame at once, but only if the columns' dtypes show that no row can differ from
the first in anything but its values.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from stoker.compiler.batch import columns as col
from stoker.compiler.batch import objects
from stoker.compiler.batch.columns import Array, Column, require_plain
from stoker.compiler.batch.kernels import can_cast, integers
from stoker.compiler.batch.objects import TYPE_HANDLERS, BatchProxy, LocalFunction, TypeHandlers
from stoker.compiler.batch.run import Run
from stoker.compiler.errors import Mismatch
from stoker.compiler.registry import UNLOOPED, Guard, Op, define_methods
from stoker.compiler.strategies.snapshot import COPIERS

_INDEXERS = "iloc", "loc", "iat", "at"
_CALLED = "__getitem__", "to_numpy", "astype", "take"
_GUARD = Guard((kind, name) for kind in (pd.DataFrame, pd.Series) for name in _CALLED)
_ROWS = Op("rows of a frame", None)
_CELLS = Op("cells of a frame", None)
_unsupported = functools.partial(col.unsupported, cure="convert the frame to arrays in __init__")


@dataclass(eq=False)
class FrameIndexer(BatchProxy):
    owner: Any
    name: str


@dataclass(eq=False)
class FrameRow(BatchProxy):
    """A proxy for each sample's row of a frame, or for a part of that row."""

    example: Any
    """The first sample's value: a series, or its array of objects."""
    cells: Any
    """All the samples' rows: an array if the example holds numbers, and otherwise a frame."""


class FrameWindow(FrameRow):
    """A proxy for each sample's consecutive rows. The example is a frame or a series."""


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type in col.NUMPY_SCALARS


def _unshared(dtype: Any) -> Any:
    return dtype.original if hasattr(dtype, "_stoker_reads_like_objects") else dtype


def _is_objects(dtype: Any) -> bool:
    return isinstance(_unshared(dtype), np.dtypes.ObjectDType)


def _has_plain_labels(index: Any) -> bool:
    """Return whether each label is found by equality, and names one row or column."""
    return type(index) in (pd.Index, pd.RangeIndex) and bool(index.is_unique)


def _is_label(owner: Any, labels: Any, name: str) -> bool:
    """Return whether pandas answers that attribute by indexing."""
    return not hasattr(type(owner), name) and name not in vars(owner) and name in labels


def _require_basic(key: Any) -> None:
    if type(key) is not pd.Index:
        require_plain((key.start, key.stop, key.step) if type(key) is slice else [key])


def _checked(run: Run, data: Array, example: Any, op: Op = _ROWS) -> Column:
    """Return the numbers as a column whose first sample is the example."""
    if (spec := col.spec_of(example)) is None or not can_cast(data, spec.dtype):
        raise _unsupported("those values of a frame")
    data = data.astype(spec.dtype, copy=False).reshape(run.size, *spec.shape)
    if data[0].tobytes() != np.asarray(example).tobytes():
        raise Mismatch(f"the kernel for {op.name} differs from pandas")
    run.note(op)
    return Column(run.size, spec, data)


def _cells(run: Run, series: Any, rows: Array, example: Any) -> Column:
    if _is_numeric(series.dtype):
        return _checked(run, series.to_numpy()[rows], example, _CELLS)
    if not (_is_objects(series.dtype) or isinstance(_unshared(series.dtype), pd.StringDtype)):
        raise _unsupported(f"a column of {series.dtype}")
    if not col.same((cells := list(series.array.take(rows)))[0], example):
        raise Mismatch("the kernel for cells of a frame differs from pandas")
    run.note(_CELLS)
    run.is_varied = True
    return Column.of(cells)


def _numbers(cells: Any) -> Array:
    """Return a row's or a window's cells as one array, in a dtype that holds them all."""
    if type(cells) is np.ndarray:
        return cells
    if not all(map(_is_numeric, dtypes := cells.dtypes.tolist())):
        raise _unsupported("converting cells that are not all of NumPy's numbers")
    data: Array = cells.to_numpy(dtypes[0] if len(set(dtypes)) == 1 else np.float64)
    whole = [x.kind in "iu" and x != data.dtype for x in dtypes]
    if np.abs(data[:, whole]).max(initial=0) >= 1 << 53:
        raise _unsupported("a row with integers that a float cannot hold")
    return data


def _places(labels: Any, count: int, key: Any, name: str) -> Array:
    """Return the positions of the columns that a key picks, as pandas would."""
    if name.startswith("i") or (type(key) is slice and key == slice(None)):
        return np.asarray(np.arange(count)[key])
    if type(key) is str and labels.is_unique and labels.nlevels == 1:
        return np.asarray(labels.get_loc(key))
    numbered = pd.Series(np.arange(count), labels)
    return np.asarray((getattr(numbered, name) if name else numbered)[key])


def _rows(index: Any, key: Column, name: str) -> Array:
    """Return the position of each sample's row."""
    is_text = key.kinds() == {str}
    if not is_text and (not key.kinds() <= col.SCALARS or integers(key) is None):
        raise col.unsupported("indexing a frame by such a key", "pass int(index)")
    if name.startswith("i") and not is_text:
        return key.array().astype(np.int64, copy=False)
    if not _has_plain_labels(index) or index.dtype.kind not in ("O" if is_text else "iu"):
        raise col.unsupported("labels that repeat, or differ in type from the key", "use iloc")
    rows: Array = index.get_indexer(key.samples() if is_text else key.array())
    if rows.min() < 0:
        raise KeyError(key.samples()[rows.argmin()])
    return rows


def _select(run: Run, indexer: FrameIndexer, key: Any) -> Any:
    owner, name = indexer.owner, indexer.name
    if type(owner) is FrameRow:
        return _of_row(run, owner, key, name)
    if not _GUARD.holds():
        raise col.unsupported("a replaced method of pandas")
    real = getattr(owner, name) if name else owner
    row_key, *rest = key if type(key) is tuple and key else (key,)
    for part in rest:
        _require_basic(part)
    if name == "iloc" and (window := objects.as_window(row_key)):
        return _window(owner, *window, rest)
    if type(row_key) is Column and not name and owner.ndim == 2:
        return real[run.key(key)]
    if name == "iat" and type(row_key) not in (int, Column) and not run.is_scalar:
        raise _unsupported("such a key for one cell")
    if type(row_key) is not Column:
        _require_basic(row_key)
        return real[key]
    rows, first = _rows(owner.index, row_key, name), row_key.samples()[0]
    example = real[(first, *rest)] if rest else real[first]
    if owner.ndim == 1:
        return _cells(run, owner, rows, example)
    places = _places(owner.columns, owner.shape[1], rest[0] if rest else slice(None), name)
    if places.ndim:
        cells = owner.iloc[rows, places] if rest else owner.take(rows)
        return _row(example, cells, owner.dtypes.tolist() if rest else [])
    if name == "loc" and not _has_plain_labels(owner.columns):  # pandas makes the row first
        raise col.unsupported("column names that repeat, or have levels", "use iloc")
    return _cells(run, owner.iloc[:, int(places)], rows, example)


def _row(example: Any, cells: Any, others: list[Any]) -> FrameRow:
    """Refuse, unless making a row from those columns does nothing to a cell but a NumPy cast.

    A nullable row turns NaN into `pd.NA`, and a categorical column's missing value may not fit.
    """
    dtype, dtypes = _unshared(example.dtype), set(cells.dtypes.tolist())
    if _is_numeric(dtype) and all(map(_is_numeric, dtypes)):
        # pandas may make the whole row first, so the columns that are left out count too.
        categories = [x.categories.dtype for x in others if type(x) is pd.CategoricalDtype]
        if not any(x.kind in "biuf" for x in categories):
            return FrameRow(example, cells.to_numpy(dtype))
    is_text = isinstance(dtype, pd.StringDtype) and all(_unshared(x) == dtype for x in dtypes)
    if is_text or _is_objects(dtype):
        return FrameRow(example, cells)
    raise _unsupported(f"a row of {dtype} from those columns")


def _window(owner: Any, start: Column, length: int, rest: list[Any]) -> FrameWindow:
    if (starts := start.array()).min() < 0 or starts.max() + length > len(owner):
        raise _unsupported("a window that does not lie inside the frame")
    keys = slice(starts[0], starts[0] + length), (starts[:, None] + np.arange(length)).ravel()
    example, cells = (owner.iloc[(x, *rest) if rest else x] for x in keys)
    return FrameWindow(example, cells)


def _of_window(_run: Run, window: FrameWindow, key: Any) -> FrameWindow:
    if window.example.ndim != 2 or set(map(type, key if type(key) is list else [key])) != {str}:
        raise _unsupported("indexing a frame's window by anything but names")
    return FrameWindow(window.example[key], window.cells[key])


def _part(row: FrameRow, example: Any, places: Array) -> FrameRow:
    cells = row.cells if type(row.cells) is np.ndarray else row.cells.iloc
    return FrameRow(example, cells[:, places])


def _of_row(run: Run, row: FrameRow, key: Any, name: str = "") -> Any:
    _require_basic(key)
    if type(row.example) is np.ndarray:
        example, name = row.example[key], "iloc"
    else:
        example = (getattr(row.example, name) if name else row.example)[key]
    places = _places(getattr(row.example, "index", None), len(row.example), key, name)
    if places.ndim:
        return _part(row, example, places)
    if type(row.cells) is np.ndarray:
        return _checked(run, row.cells[:, places], example)
    return _cells(run, row.cells.iloc[:, int(places)], np.arange(run.size), example)


def _converted(run: Run, row: FrameRow, function: Any, *given: Any, **named: Any) -> Any:
    require_plain([*given, *named.values()])
    if not named.keys() <= {"dtype", "copy"}:
        raise _unsupported("converting a row with those arguments")
    example, cells = function(row.example, *given, **named), row.cells
    if type(row) is FrameWindow:
        return _checked(run, _numbers(cells.to_frame() if cells.ndim == 1 else cells), example)
    if type(example) is np.ndarray and example.dtype == object and type(cells) is not np.ndarray:
        return FrameRow(example, cells)
    if isinstance(example, pd.Series) and _is_numeric(example.dtype):
        return FrameRow(example, _checked(run, _numbers(cells), example.to_numpy()).array())
    column = _checked(run, _numbers(cells), example)
    is_new = type(example) is np.ndarray and example.flags.owndata
    column.is_owned = is_new and example.dtype != row.example.dtype
    return column


def _dropped(row: FrameRow, labels: Any) -> FrameRow:
    require_plain([labels])
    places = pd.Series(range(len(row.example)), row.example.index).drop(labels).to_numpy()
    return _part(row, row.example.drop(labels), places)


def _row_attribute(run: Run, row: FrameRow, name: str) -> Any:
    example, convert = row.example, functools.partial(_converted, run, row)
    if name == "__array__":
        return lambda op, *given, **named: convert(op.function, *given, **named)
    if name == "__len__":
        return len(example)
    if name in ("shape", "__class__"):
        return getattr(example, name)
    if name == "values":
        return convert(operator.attrgetter(name))
    if name in ("to_numpy", "astype"):
        return LocalFunction(functools.partial(convert, getattr(type(example), name)))
    if type(row) is FrameRow and name == "__iter__":
        items = [_of_row(run, row, at, "iloc") for at in range(len(example))]
        is_numeric = type(row.cells) is np.ndarray  # pandas then gives Python's own numbers
        return [run.call(run.attribute(x, "item")) for x in items] if is_numeric else items
    if type(row) is FrameRow and isinstance(example, pd.Series):
        if name in _INDEXERS:
            return FrameIndexer(row, name)
        if name == "drop":
            return LocalFunction(functools.partial(_dropped, row))
        if _is_label(example, example.index, name):
            return _of_row(run, row, name)
    raise _unsupported(f".{name} of a frame's row or window")


def _attribute(run: Run, owner: Any, name: str) -> Any:
    if name in _INDEXERS:
        return FrameIndexer(owner, name)
    if name in ("__len__", "__iter__"):
        return len(owner) if name == "__len__" else list(owner)
    if run.is_scalar and name == "__array__":
        return lambda op, *given, **named: op.function(owner, *given, **named)
    if run.is_scalar or name in ("shape", "columns", "index", "dtype"):
        return getattr(owner, name)
    if name == "values" and owner.ndim == 1:
        # A column from `share` is read a cell at a time, without unpacking the rest.
        is_shared = _unshared(owner.dtype) is not owner.dtype
        return FrameIndexer(owner, "iat") if is_shared else owner.values
    if owner.ndim == 2 and _is_label(owner, owner.columns, name):
        return owner[name]
    raise col.unsupported(f".{name} of a whole {type(owner).__name__}", "do that once, in __init__")


def _of_index(run: Run, index: Any, key: Any) -> Any:
    keys = objects.plain_keys(run, key)
    if not col.has_columns(key):
        return index[key]
    run.is_varied = True
    return Column.of([index[one] for one in keys])


def _copier(value: Any) -> Any:
    """Return a frame's size and a call that copies it, or None if a cell is mutable."""
    frame = value.to_frame() if value.ndim == 1 else value
    cells = frame.iloc[:, [dtype == object for dtype in frame.dtypes]].to_numpy()  # noqa: E721
    return (8 * value.size, value.copy) if col.ATOMS.issuperset(map(type, cells.flat)) else None


def _refuse_attribute(_run: Run, _owner: Any, name: str) -> Any:
    raise col.unsupported(f".{name} of a frame's indexer")


def _getitem(run: Run, owner: Any, key: Any) -> Any:
    return _select(run, FrameIndexer(owner, ""), key)


_READING = "__getitem__ __getattr__ astype get item items to_dict to_numpy tolist"


def add_rules(*kinds: type) -> None:
    """Vectorise the indexing of exactly those classes of frames and series."""
    define_methods(kinds, _READING, UNLOOPED)
    for kind in kinds:
        TYPE_HANDLERS[kind] = TypeHandlers(_attribute, _getitem)
        COPIERS[kind] = _copier


TYPE_HANDLERS[FrameIndexer] = TypeHandlers(_refuse_attribute, _select)
TYPE_HANDLERS[FrameWindow] = TypeHandlers(_row_attribute, _of_window)
TYPE_HANDLERS[FrameRow] = TypeHandlers(_row_attribute, _of_row)
for _kind in pd.Index, pd.RangeIndex:
    TYPE_HANDLERS[_kind] = TypeHandlers(_attribute, _of_index)
add_rules(pd.DataFrame, pd.Series)
_INDEXER_CLASSES = [type(getattr(pd.Series(dtype=int), x)) for x in ("loc", "iloc", "at", "iat")]
define_methods([pd.Index, pd.RangeIndex, *_INDEXER_CLASSES], "__getitem__", UNLOOPED)
