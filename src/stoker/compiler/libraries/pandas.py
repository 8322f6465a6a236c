"""Vectorised indexing of pandas frames and series. Any process.

pandas itself gives the first sample's row in each batch, for its dtype and labels. The other rows
are taken from the frame at once, but only if the columns' dtypes show that no row can differ from
the first in anything but its values.
"""

import functools
import operator
from typing import Any

import numpy as np
import pandas as pd
import torch

from stoker.compiler.batch import kernels
from stoker.compiler.batch.columns import (
    ATOMS,
    NUMPY_SCALARS,
    Array,
    Column,
    columns_in,
    require_plain,
    same,
    spec_of,
)
from stoker.compiler.batch.kernels import integers
from stoker.compiler.batch.objects import TYPE_HANDLERS, BatchProxy, LocalFunction, TypeHandlers
from stoker.compiler.batch.run import Run
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.registry import UNLOOPED, Guard, Op, define_methods
from stoker.compiler.strategies.snapshot import COPIERS

_INDEXERS = "iloc", "loc", "iat", "at"
_USE_ARRAYS = "convert the frame to arrays in __init__"
_GUARD = Guard(
    (kind, name)
    for kind in (pd.DataFrame, pd.Series)
    for name in ("__getitem__", "to_numpy", "astype", "take")
)
_ROWS = Op("rows of a frame", None)
_CELLS = Op("cells of a frame", None)


class FrameIndexer(BatchProxy):
    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name


class FrameRows(BatchProxy):
    """A proxy for each sample's row of a frame, or for a part of that row."""

    __slots__ = ("block", "example", "frame", "places", "rows")

    def __init__(self, frame: Any, rows: Array, example: Any, places: Array, block: list[Any]):
        self.frame, self.rows, self.places = frame, rows, places
        self.example = example
        """The first sample's row: a series, or its array of objects."""
        self.block = block
        """The rows as one array, once that is made. All parts of a row share the list."""

    def part(self, example: Any, places: Array) -> "FrameRows":
        return FrameRows(self.frame, self.rows, example, places, self.block)

    def numbers(self) -> Array:
        """Return the values in the row's dtype, or as float64 if the row holds objects."""
        dtype = self.example.dtype
        if _is_objects(dtype):
            frame = self.frame.iloc[self.rows, self.places]
            if not all(map(_is_numeric, dtypes := frame.dtypes.tolist())):
                raise Unsupported("a row's values are not all numbers", _USE_ARRAYS)
            data: Array = frame.to_numpy(np.float64)
            if np.abs(data[:, [x.kind in "iu" for x in dtypes]]).max(initial=0) >= 1 << 53:
                raise Unsupported("a row has integers that a float cannot hold", _USE_ARRAYS)
            return data
        if not _is_numeric(dtype):
            raise Unsupported(f"the compiler does not support a row of {dtype}", _USE_ARRAYS)
        if not self.block:
            self.block.append(self.frame.take(self.rows).to_numpy(dtype))
        return self.block[0][:, self.places]  # type: ignore[no-any-return]


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type in NUMPY_SCALARS


def _is_objects(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "O"


def _is_shared(dtype: Any) -> bool:
    return hasattr(dtype, "_stoker_reads_like_objects")


def _unshared(dtype: Any) -> Any:
    return dtype.original if _is_shared(dtype) else dtype


def _has_plain_labels(index: Any) -> bool:
    """Return whether each label is found by equality, and names one row or column."""
    return type(index) in (pd.Index, pd.RangeIndex) and bool(index.is_unique)


def _require_plain_rows(example: Any, dtypes: Array) -> None:
    """Refuse, unless making a row from those columns does nothing to a cell but a NumPy cast.

    A nullable row turns NaN into `pd.NA`, and a categorical column's missing value may not fit.
    """
    dtype = _unshared(example.dtype)
    if _is_numeric(dtype):
        is_known = all(map(_is_numeric, set(dtypes)))
    elif isinstance(dtype, pd.StringDtype):
        is_known = all(_unshared(x) == dtype for x in dtypes)
    else:
        is_known = _is_objects(dtype)
    if not is_known:
        raise Unsupported(
            f"the compiler does not support a row of {dtype} from those columns", _USE_ARRAYS
        )


def _has_numeric_categories(dtypes: Array) -> bool:
    return any(type(x) is pd.CategoricalDtype and x.categories.dtype.kind in "biuf" for x in dtypes)


def _checked(run: Run, data: Array, example: Any, op: Op) -> Column:
    if (spec := spec_of(example)) is None or not kernels.can_cast(
        data.dtype, spec.dtype, lambda: data
    ):
        raise Unsupported("the compiler does not support those values of a frame", _USE_ARRAYS)
    data = data.astype(spec.dtype, copy=False)
    if data.shape[1:] != spec.shape or data[0].tobytes() != np.asarray(example).tobytes():
        raise Mismatch(f"the kernel for {op.name} differs from pandas")
    run.note(op)
    return Column.over(data, spec)


def _cells(run: Run, series: Any, rows: Array, example: Any) -> Column:
    if _is_numeric(series.dtype):
        return _checked(run, series.to_numpy()[rows], example, _CELLS)
    if not (_is_objects(dtype := _unshared(series.dtype)) or isinstance(dtype, pd.StringDtype)):
        raise Unsupported(f"the compiler does not support a column of {dtype}", _USE_ARRAYS)
    cells = Column.of(list(series.array.take(rows)))
    if not same(cells.samples()[0], example):
        raise Mismatch("the kernel for cells of a frame differs from pandas")
    run.note(_CELLS)
    cells.is_varied = True
    return cells


def _require_basic(key: Any) -> None:
    parts = (key.start, key.stop, key.step) if type(key) is slice else (key,)
    if next(columns_in(key), None) is not None:
        raise Unsupported("a frame is indexed in an unsupported way", _USE_ARRAYS)
    require_plain(() if type(key) is pd.Index else parts)


def _by_label(index: Any, key: Column) -> Array:
    labels = key.samples()
    if not _has_plain_labels(index) or not (key.kinds() == {str} or integers(key) is not None):
        raise Unsupported("a frame's labels repeat, or are neither numbers nor text", _USE_ARRAYS)
    if (index.dtype.kind in "iu") == (key.kinds() == {str}) or index.dtype.kind not in "iuO":
        raise Unsupported("a frame's labels are of another type than its keys", "use iloc")
    rows = index.get_indexer(labels if key.spec is None else key.array())
    if rows.min() < 0:
        raise KeyError(labels[rows.argmin()])
    return rows  # type: ignore[no-any-return]


def _select(run: Run, indexer: FrameIndexer, key: Any) -> Any:
    owner, name = indexer.owner, indexer.name
    if type(owner) is FrameRows:
        return _of_row(run, owner, key, name)
    if not _GUARD.holds():
        raise Unsupported("a method of pandas has been replaced")
    real = getattr(owner, name) if name else owner
    row_key, *rest = key if type(key) is tuple and key else (key,)
    for part in rest:
        _require_basic(part)
    if type(row_key) is slice and name == "iloc" and type(row_key.start) is Column:
        return _windows(run, owner, row_key, rest)
    if type(row_key) is not Column:
        _require_basic(row_key)
        return real[key]
    if not name and owner.ndim == 2:
        return _select(run, indexer, (run.agreed(row_key), *rest) if rest else run.agreed(row_key))
    rows = integers(row_key) if name.startswith("i") else _by_label(owner.index, row_key)
    if rows is None or row_key.kinds() & {np.ndarray, torch.Tensor}:
        raise Unsupported("a frame is indexed by something else than numbers", "pass int(index)")
    first = row_key.samples()[0]
    example = real[(first, *rest)] if rest else real[first]
    if owner.ndim == 1:
        return _cells(run, owner, rows, example)
    places = _places(
        owner.columns, np.arange(owner.shape[1]), rest[0] if rest else slice(None), name
    )
    if not places.ndim:
        if name == "loc" and not _has_plain_labels(owner.columns):  # pandas makes the row first
            raise Unsupported("a frame's column names repeat, or have levels", "use iloc")
        return _cells(run, owner.iloc[:, int(places)], rows, example)
    dtypes = owner.dtypes.to_numpy()
    _require_plain_rows(example, dtypes[places])
    if rest and not _is_objects(_unshared(example.dtype)):
        # The dtype may be that of the whole row or of these columns, so they are taken apart.
        if _has_numeric_categories(dtypes):
            raise Unsupported("a frame has a categorical column of numbers", _USE_ARRAYS)
        part = owner.iloc[rows, places]
        return FrameRows(part, np.arange(len(rows)), example, np.arange(len(places)), [])
    return FrameRows(owner, rows, example, places, [])


class FrameWindows(BatchProxy):
    """A proxy for each sample's consecutive rows of a frame or a series."""

    __slots__ = ("example", "part")

    def __init__(self, part: Any, example: Any) -> None:
        self.part, self.example = part, example
        """All the samples' rows one after another, and the first sample's alone."""


def _windows(run: Run, owner: Any, cut: slice, rest: list[Any]) -> FrameWindows:
    starts, stops = integers(cut.start), integers(cut.stop)
    if starts is None or stops is None or cut.step is not None or np.ptp(stops - starts):
        raise Unsupported("the windows of a frame differ in length", _USE_ARRAYS)
    if starts.min() < 0 or stops.max() > len(owner) or stops[0] <= starts[0]:
        raise Unsupported("a window does not lie inside the frame")
    rows, first = (
        (starts[:, None] + np.arange(stops[0] - starts[0])).ravel(),
        slice(starts[0], stops[0]),
    )
    return FrameWindows(*(owner.iloc[(x, *rest) if rest else x] for x in (rows, first)))


def _window_attribute(run: Run, windows: FrameWindows, name: str) -> Any:
    def convert(function: Any, *given: Any, **named: Any) -> Column:
        require_plain([*given, *named.values()])
        if not all(map(_is_numeric, _dtypes(windows.example))):
            raise Unsupported("a window's columns are not all of NumPy's numbers", _USE_ARRAYS)
        example, data = (function(x, *given, **named) for x in (windows.example, windows.part))
        if type(example) is not np.ndarray or not _is_numeric(example.dtype):
            raise Unsupported("a window's values are not all numbers", _USE_ARRAYS)
        return _checked(run, data.reshape(run.size, *example.shape), example, _ROWS)

    if name == "values":
        return convert(operator.attrgetter(name))
    if name == "to_numpy":
        return LocalFunction(functools.partial(convert, type(windows.example).to_numpy))
    if name == "__array__":
        return lambda op, *given, **named: convert(op.function, *given, **named)
    if name == "__len__":
        return len(windows.example)
    raise Unsupported(f"the compiler does not support .{name} of a frame's window", _USE_ARRAYS)


def _dtypes(part: Any) -> list[Any]:
    return list(part.dtypes) if part.ndim == 2 else [part.dtype]


def _of_windows(_run: Run, windows: FrameWindows, key: Any) -> FrameWindows:
    if windows.example.ndim != 2 or not set(map(type, key if type(key) is list else [key])) <= {
        str
    }:
        raise Unsupported("a frame's window is indexed by something else than names", _USE_ARRAYS)
    return FrameWindows(windows.part[key], windows.example[key])


def _places(labels: Any, places: Array, key: Any, name: str) -> Array:
    """Return the positions of the columns that a key picks, as pandas would."""
    if name.startswith("i") or (type(key) is slice and key == slice(None)):
        return np.asarray(places[key])
    if type(key) is str and labels.is_unique and labels.nlevels == 1:
        return np.asarray(places[labels.get_loc(key)])
    numbered = pd.Series(places, labels)
    return np.asarray((getattr(numbered, name) if name else numbered)[key])


def _of_row(run: Run, row: FrameRows, key: Any, name: str = "") -> Any:
    _require_basic(key)
    if type(row.example) is np.ndarray:
        example, name = row.example[key], "iloc"
    else:
        example = (getattr(row.example, name) if name else row.example)[key]
    places = _places(getattr(row.example, "index", None), row.places, key, name)
    if places.ndim:
        return row.part(example, places)
    if not _is_numeric(row.example.dtype):
        return _cells(run, row.frame.iloc[:, int(places)], row.rows, example)
    return _checked(run, row.part(row.example, places).numbers(), example, _ROWS)


def _converted(run: Run, row: FrameRows, function: Any, *given: Any, **named: Any) -> Any:
    require_plain([*given, *named.values()])
    if not named.keys() <= {"dtype", "copy"}:
        raise Unsupported(
            "the compiler does not support converting a row with those arguments", _USE_ARRAYS
        )
    example = function(row.example, *given, **named)
    if type(example) is np.ndarray and example.dtype == object:
        if _is_numeric(row.example.dtype):
            raise Unsupported(
                "the compiler does not support turning a row's numbers into objects", _USE_ARRAYS
            )
        return row.part(example, row.places)
    data = row.numbers()
    if isinstance(example, pd.Series):
        if not _is_numeric(example.dtype):
            raise Unsupported(
                f"the compiler does not support a row of {example.dtype}", _USE_ARRAYS
            )
        data = _checked(run, data, example.to_numpy(), _ROWS).array()
        return FrameRows(None, row.rows, example, np.arange(len(row.places)), [data])
    column = _checked(run, data, example, _ROWS)
    if type(example) is np.ndarray and example.flags.owndata and example.dtype != row.example.dtype:
        column.memory = object()
    return column


def _row_attribute(run: Run, row: FrameRows, name: str) -> Any:
    example = row.example
    is_series = isinstance(example, pd.Series)
    if name == "__array__":
        return lambda op, *given, **named: _converted(run, row, op.function, *given, **named)
    if name in ("__len__", "__class__"):
        return len(example) if name == "__len__" else type(example)
    if name == "__iter__":
        items = [_of_row(run, row, at, "iloc") for at in range(len(example))]
        if not _is_numeric(example.dtype):
            return items
        return [run.call(run.attribute(x, "item")) for x in items]  # Python's own numbers
    if name in _INDEXERS and is_series:
        return FrameIndexer(row, name)
    if name == "values":
        return _converted(run, row, operator.attrgetter(name))
    if name in ("to_numpy", "astype"):
        return LocalFunction(functools.partial(_converted, run, row, getattr(type(example), name)))
    if name == "drop" and is_series:
        return LocalFunction(functools.partial(_dropped, row))
    if name in ("shape", "dtype"):
        return getattr(example, name)
    if is_series and _is_label(example, example.index, name):
        return _of_row(run, row, name)
    raise Unsupported(f"the compiler does not support .{name} of a frame's row", _USE_ARRAYS)


def _is_label(owner: Any, labels: Any, name: str) -> bool:
    """Return whether pandas answers that attribute by indexing."""
    return not hasattr(type(owner), name) and name not in vars(owner) and name in labels


def _dropped(row: FrameRows, labels: Any) -> FrameRows:
    require_plain([labels])
    places = pd.Series(row.places, row.example.index).drop(labels).to_numpy()
    return row.part(row.example.drop(labels), places)


def _attribute(run: Run, owner: Any, name: str) -> Any:
    is_frame = owner.ndim == 2
    if name in _INDEXERS:
        return FrameIndexer(owner, name)
    if name == "values" and not is_frame and _is_shared(owner.dtype) and not run.is_scalar:
        return SharedValues(owner)
    if name == "__len__":
        return len(owner)
    if name == "__iter__":
        return list(owner)
    if name == "__array__":
        return lambda op, *given, **named: (
            op.function(owner, *given, **named)
            if run.is_scalar
            else run.refuse("a whole frame is converted for each sample")
        )
    if name in ("shape", "columns", "index", "dtype") or (
        name == "values" and (not is_frame or run.is_scalar)
    ):
        return getattr(owner, name)
    if is_frame and _is_label(owner, owner.columns, name):
        return owner[name]
    if run.is_scalar:
        return getattr(owner, name)
    raise Unsupported(
        f"the compiler does not support .{name} of a whole {type(owner).__name__}",
        "do that once, in __init__",
    )


class SharedValues(BatchProxy):
    """The `values` of a column from `share`, whose cells are read without unpacking the rest."""

    __slots__ = ("series",)

    def __init__(self, series: Any) -> None:
        self.series = series


def _of_shared_values(run: Run, values: SharedValues, key: Any) -> Any:
    if type(key) is not Column and type(key) is not int:
        raise Unsupported("a shared column's values are indexed by something else than a number")
    return _select(run, FrameIndexer(values.series, "iloc"), key)


def _of_index(run: Run, index: Any, key: Any) -> Any:
    if type(key) is not Column:
        _require_basic(key)
        return index[key]
    require_plain(key.samples())
    labels = Column.of([index[at] for at in key.samples()])
    labels.is_varied = True
    return labels


def _copier(value: Any) -> Any:
    """Return a frame's size and a call that copies it, or None if a cell is mutable."""
    columns = (
        [value]
        if value.ndim == 1
        else [x for _, x in value.items() if x.dtype == object]
        if object in set(value.dtypes)
        else []
    )
    if any(x.dtype == object and not set(map(type, x.to_numpy())) <= ATOMS for x in columns):
        return None
    return 8 * value.size, value.copy


def _refuse_attribute(_run: Run, _owner: Any, name: str) -> Any:
    raise Unsupported(f"the compiler does not support .{name} of a frame's indexer")


_READING = "__getitem__ __getattr__ astype get item items to_dict to_numpy tolist"


def add_rules(*kinds: type) -> None:
    """Vectorise the indexing of exactly those classes of frames and series."""
    define_methods(kinds, _READING, UNLOOPED)
    for kind in kinds:
        TYPE_HANDLERS[kind] = TypeHandlers(
            _attribute, lambda run, owner, key: _select(run, FrameIndexer(owner, ""), key)
        )
        COPIERS[kind] = _copier


TYPE_HANDLERS[SharedValues] = TypeHandlers(_refuse_attribute, _of_shared_values)
TYPE_HANDLERS[FrameIndexer] = TypeHandlers(_refuse_attribute, _select)
TYPE_HANDLERS[FrameWindows] = TypeHandlers(_window_attribute, _of_windows)
TYPE_HANDLERS[FrameRows] = TypeHandlers(_row_attribute, _of_row)
for _kind in pd.Index, pd.RangeIndex:
    TYPE_HANDLERS[_kind] = TypeHandlers(_attribute, _of_index)
add_rules(pd.DataFrame, pd.Series)
_INDEXER_CLASSES = [type(getattr(pd.Series(dtype=int), x)) for x in ("loc", "iloc", "at", "iat")]
define_methods([pd.Index, pd.RangeIndex, *_INDEXER_CLASSES], "__getitem__", UNLOOPED)
