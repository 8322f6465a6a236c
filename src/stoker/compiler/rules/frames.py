"""Rules for pandas. Any process.

pandas itself gives the first sample's row in each batch. That decides dtypes, labels and errors,
and the other rows' values are then taken from the frame at once.
"""

import functools
import operator
from typing import Any

import numpy as np
import pandas as pd
import torch

from stoker.compiler import kernels
from stoker.compiler.arguments import ATOMS, columns_in, require_plain
from stoker.compiler.columns import Column
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.forms import NUMPY_SCALARS, Array, form_of, same
from stoker.compiler.objects import CUSTOM, Custom, Internal, Local
from stoker.compiler.rules.indexing import integers
from stoker.compiler.run import Run
from stoker.compiler.snapshot import COPIERS
from stoker.compiler.steps import step
from stoker.compiler.table import Rule, Watch

_INDEXERS = "iloc", "loc", "iat", "at"
_NO_RULE = "convert the frame to arrays in __init__"
_WATCH = Watch(
    (kind, name)
    for kind in (pd.DataFrame, pd.Series)
    for name in ("__getitem__", "to_numpy", "astype", "take")
)
_ROWS = Rule("rows of a frame", None, step)
_CELLS = Rule("cells of a frame", None, step)


class Indexer(Internal):
    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name


class Rows(Internal):
    """For each sample, a row of a frame or some of that row."""

    __slots__ = ("block", "example", "frame", "places", "rows")

    def __init__(self, frame: Any, rows: Array, example: Any, places: Array, block: list[Any]):
        self.frame, self.rows, self.places = frame, rows, places
        self.example = example
        """The first sample's: a series, or its array of objects."""
        self.block = block
        """The rows as one array, once that is made. All parts of a row share the list."""

    def part(self, example: Any, places: Array) -> "Rows":
        return Rows(self.frame, self.rows, example, places, self.block)

    def numbers(self) -> Array:
        """As the row has them, or as float64 if it is of objects."""
        dtype = self.example.dtype
        if dtype.kind == "O" and isinstance(dtype, np.dtype):
            frame = self.frame.iloc[self.rows, self.places]
            if not all(map(_is_numeric, frame.dtypes)):
                raise Unsupported("a row's values are not all numbers", _NO_RULE)
            return frame.to_numpy(np.float64)  # type: ignore[no-any-return]
        if not _is_numeric(dtype):
            raise Unsupported(f"there is no rule for a row of {dtype}", _NO_RULE)
        if not self.block:
            self.block.append(self.frame.take(self.rows).to_numpy(dtype))
        return self.block[0][:, self.places]  # type: ignore[no-any-return]


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type in NUMPY_SCALARS


def _is_shared(series: Any) -> bool:
    return hasattr(series.dtype, "_stoker_reads_like_objects")


def _checked(run: Run, data: Array, example: Any, rule: Rule) -> Column:
    if (form := form_of(example)) is None or not kernels.can_cast(
        data.dtype, form.dtype, lambda: data
    ):
        raise Unsupported("there is no rule for those values of a frame", _NO_RULE)
    data = data.astype(form.dtype, copy=False)
    if data.shape[1:] != form.shape or data[0].tobytes() != np.asarray(example).tobytes():
        raise Mismatch(f"the rule for {rule.name} differs from pandas")
    run.note(rule)
    return Column.over(data, form)


def _cells(run: Run, series: Any, rows: Array, example: Any) -> Column:
    if _is_numeric(series.dtype):
        return _checked(run, series.to_numpy()[rows], example, _CELLS)
    if not (
        series.dtype == object or isinstance(series.dtype, pd.StringDtype) or _is_shared(series)
    ):
        raise Unsupported(f"there is no rule for a column of {series.dtype}", _NO_RULE)
    cells = Column.of(list(series.array.take(rows)))
    if not same(cells.samples()[0], example):
        raise Mismatch("the rule for cells of a frame differs from pandas")
    run.note(_CELLS)
    cells.is_varied = True
    return cells


def _require_basic(key: Any) -> None:
    parts = (key.start, key.stop, key.step) if type(key) is slice else (key,)
    if next(columns_in(key), None) is not None:
        raise Unsupported("a frame is indexed in a way that has no rule", _NO_RULE)
    require_plain(() if type(key) is pd.Index else parts)


def _by_label(index: Any, key: Column) -> Array:
    labels = key.samples()
    if (
        not index.is_unique
        or index.nlevels > 1
        or not (key.kinds() == {str} or integers(key) is not None)
    ):
        raise Unsupported("a frame's labels repeat, or are neither numbers nor text", _NO_RULE)
    if (index.dtype.kind in "iu") == (key.kinds() == {str}) or index.dtype.kind not in "iuO":
        raise Unsupported("a frame's labels are of another type than its keys", "use iloc")
    rows = index.get_indexer(labels if key.form is None else key.array())
    if rows.min() < 0:
        raise KeyError(labels[rows.argmin()])
    return rows  # type: ignore[no-any-return]


def _select(run: Run, indexer: Indexer, key: Any) -> Any:
    owner, name = indexer.owner, indexer.name
    if type(owner) is Rows:
        return _of_row(run, owner, key, name)
    if not _WATCH.holds():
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
    if not name and type(owner) is pd.DataFrame:
        return _select(run, indexer, (run.agreed(row_key), *rest) if rest else run.agreed(row_key))
    rows = integers(row_key) if name.startswith("i") else _by_label(owner.index, row_key)
    if rows is None or row_key.kinds() & {np.ndarray, torch.Tensor}:
        raise Unsupported("a frame is indexed by something else than numbers", "pass int(index)")
    first = row_key.samples()[0]
    example = real[(first, *rest)] if rest else real[first]
    if type(owner) is pd.Series:
        return _cells(run, owner, rows, example)
    places = _places(
        owner.columns, np.arange(owner.shape[1]), rest[0] if rest else slice(None), name
    )
    if not places.ndim:
        return _cells(run, owner.iloc[:, int(places)], rows, example)
    if rest and example.dtype != object:
        # The dtype may be that of the whole row or of these columns, so they are taken apart.
        part = owner.iloc[rows, places]
        return Rows(part, np.arange(len(rows)), example, np.arange(len(places)), [])
    return Rows(owner, rows, example, places, [])


class Windows(Internal):
    """For each sample, a run of rows of a frame or a series."""

    __slots__ = ("example", "part")

    def __init__(self, part: Any, example: Any) -> None:
        self.part, self.example = part, example
        """All the samples' rows one after another, and the first sample's alone."""


def _windows(run: Run, owner: Any, cut: slice, rest: list[Any]) -> Windows:
    starts, stops = integers(cut.start), integers(cut.stop)
    if starts is None or stops is None or cut.step is not None or np.ptp(stops - starts):
        raise Unsupported("the windows of a frame differ in length", _NO_RULE)
    if starts.min() < 0 or stops.max() > len(owner) or stops[0] <= starts[0]:
        raise Unsupported("a window does not lie inside the frame")
    rows, first = (
        (starts[:, None] + np.arange(stops[0] - starts[0])).ravel(),
        slice(starts[0], stops[0]),
    )
    return Windows(*(owner.iloc[(x, *rest) if rest else x] for x in (rows, first)))


def _window_attribute(run: Run, windows: Windows, name: str) -> Any:
    def convert(function: Any, *given: Any, **named: Any) -> Column:
        require_plain([*given, *named.values()])
        if not all(map(_is_numeric, _dtypes(windows.example))):
            raise Unsupported("a window's columns are not all of NumPy's numbers", _NO_RULE)
        example, data = (function(x, *given, **named) for x in (windows.example, windows.part))
        if type(example) is not np.ndarray or not _is_numeric(example.dtype):
            raise Unsupported("a window's values are not all numbers", _NO_RULE)
        return _checked(run, data.reshape(run.size, *example.shape), example, _ROWS)

    if name == "values":
        return convert(operator.attrgetter(name))
    if name == "to_numpy":
        return Local(functools.partial(convert, type(windows.example).to_numpy))
    if name == "__array__":
        return lambda rule, *given, **named: convert(rule.function, *given, **named)
    if name == "__len__":
        return len(windows.example)
    raise Unsupported(f"there is no rule for .{name} of a frame's window", _NO_RULE)


def _dtypes(part: Any) -> list[Any]:
    return list(part.dtypes) if type(part) is pd.DataFrame else [part.dtype]


def _of_windows(_run: Run, windows: Windows, key: Any) -> Windows:
    if type(windows.example) is not pd.DataFrame or not set(
        map(type, key if type(key) is list else [key])
    ) <= {str}:
        raise Unsupported("a frame's window is indexed by something else than names", _NO_RULE)
    return Windows(windows.part[key], windows.example[key])


def _places(labels: Any, places: Array, key: Any, name: str) -> Array:
    """The columns that a key picks, as pandas would."""
    if name.startswith("i") or (type(key) is slice and key == slice(None)):
        return np.asarray(places[key])
    if type(key) is str and labels.is_unique and labels.nlevels == 1:
        return np.asarray(places[labels.get_loc(key)])
    numbered = pd.Series(places, labels)
    return np.asarray((getattr(numbered, name) if name else numbered)[key])


def _of_row(run: Run, row: Rows, key: Any, name: str = "") -> Any:
    _require_basic(key)
    if type(row.example) is np.ndarray:
        example, name = row.example[key], "iloc"
    else:
        example = (getattr(row.example, name) if name else row.example)[key]
    places = _places(getattr(row.example, "index", None), row.places, key, name)
    if places.ndim:
        return row.part(example, places)
    if row.example.dtype == object or not _is_numeric(row.example.dtype):
        return _cells(run, row.frame.iloc[:, int(places)], row.rows, example)
    return _checked(run, row.part(row.example, places).numbers(), example, _ROWS)


def _converted(run: Run, row: Rows, function: Any, *given: Any, **named: Any) -> Any:
    require_plain([*given, *named.values()])
    if not named.keys() <= {"dtype", "copy"}:
        raise Unsupported("there is no rule for converting a row with those arguments", _NO_RULE)
    example = function(row.example, *given, **named)
    if type(example) is np.ndarray and example.dtype == object:
        return row.part(example, row.places)
    is_float = (
        example.dtype.is_floating_point
        if type(example) is torch.Tensor
        else example.dtype.kind == "f"
    )
    data = row.numbers()
    if row.example.dtype == object and not is_float and np.abs(data).max() >= 1 << 53:
        raise Unsupported("a row has numbers that a float cannot hold", _NO_RULE)
    if type(example) is pd.Series:
        if example.dtype == object or not _is_numeric(example.dtype):
            raise Unsupported(f"there is no rule for a row of {example.dtype}", _NO_RULE)
        data = _checked(run, data, example.to_numpy(), _ROWS).array()
        return Rows(None, row.rows, example, np.arange(len(row.places)), [data])
    column = _checked(run, data, example, _ROWS)
    if type(example) is np.ndarray and example.flags.owndata and example.dtype != row.example.dtype:
        column.memory = object()
    return column


def _row_attribute(run: Run, row: Rows, name: str) -> Any:
    example = row.example
    is_series = type(example) is pd.Series
    if name == "__array__":
        return lambda rule, *given, **named: _converted(run, row, rule.function, *given, **named)
    if name in ("__len__", "__class__"):
        return len(example) if name == "__len__" else type(example)
    if name == "__iter__":
        items = [_of_row(run, row, at, "iloc") for at in range(len(example))]
        # A series of numbers gives Python's own.
        return [x if example.dtype == object else run.call(run.attribute(x, "item")) for x in items]
    if name in _INDEXERS and is_series:
        return Indexer(row, name)
    if name == "values":
        return _converted(run, row, operator.attrgetter(name))
    if name in ("to_numpy", "astype"):
        return Local(functools.partial(_converted, run, row, getattr(type(example), name)))
    if name == "drop" and is_series:
        return Local(functools.partial(_dropped, row))
    if name in ("shape", "dtype"):
        return getattr(example, name)
    if is_series and not hasattr(pd.Series, name) and name in example.index:
        return _of_row(run, row, name)
    raise Unsupported(f"there is no rule for .{name} of a frame's row", _NO_RULE)


def _dropped(row: Rows, labels: Any) -> Rows:
    require_plain([labels])
    places = pd.Series(row.places, row.example.index).drop(labels).to_numpy()
    return row.part(row.example.drop(labels), places)


def _attribute(run: Run, owner: Any, name: str) -> Any:
    kind = type(owner)
    if name in _INDEXERS:
        return Indexer(owner, name)
    if name == "values" and kind is pd.Series and _is_shared(owner) and not run.is_scalar:
        return Indexer(owner, "iloc")
    if name == "__len__":
        return len(owner)
    if name == "__iter__":
        return list(owner)
    if name == "__array__":
        return lambda rule, *given, **named: (
            rule.function(owner, *given, **named)
            if run.is_scalar
            else run.refuse("a whole frame is converted for each sample")
        )
    if name in ("shape", "columns", "index", "dtype") or (
        name == "values" and (kind is not pd.DataFrame or run.is_scalar)
    ):
        return getattr(owner, name)
    if kind is pd.DataFrame and not hasattr(kind, name) and name in owner.columns:
        return owner[name]
    if run.is_scalar:
        return getattr(owner, name)
    raise Unsupported(
        f"there is no rule for .{name} of a whole {kind.__name__}", "do that once, in __init__"
    )


def _of_index(run: Run, index: Any, key: Any) -> Any:
    if type(key) is not Column:
        _require_basic(key)
        return index[key]
    require_plain(key.samples())
    labels = Column.of([index[at] for at in key.samples()])
    labels.is_varied = True
    return labels


def _copier(value: Any) -> Any:
    """A deep copy leaves the objects in its cells shared, so those have to be immutable."""
    columns = (
        [value]
        if type(value) is pd.Series
        else [x for _, x in value.items() if x.dtype == object]
        if object in set(value.dtypes)
        else []
    )
    if any(x.dtype == object and not set(map(type, x.to_numpy())) <= ATOMS for x in columns):
        return None
    return 8 * value.size, value.copy


def _refuse_attribute(_run: Run, _owner: Any, name: str) -> Any:
    raise Unsupported(f"there is no rule for .{name} of a frame's indexer")


CUSTOM[Indexer] = Custom(_refuse_attribute, _select)
CUSTOM[Windows] = Custom(_window_attribute, _of_windows)
CUSTOM[Rows] = Custom(_row_attribute, _of_row)
for _kind in pd.Index, pd.RangeIndex:
    CUSTOM[_kind] = Custom(_attribute, _of_index)
for _kind in pd.DataFrame, pd.Series:
    CUSTOM[_kind] = Custom(
        _attribute, lambda run, owner, key: _select(run, Indexer(owner, ""), key)
    )
    COPIERS[_kind] = _copier
