"""`share` for pandas: columns of Python objects, packed into blocks. Any process."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.api.indexers import check_array_indexer

from stoker.data.share import Shared, share
from stoker.introspect.weight import holds_objects

_OBJECTS = np.dtype(object)
_MAX_COPIED = 4096
"""A selection of up to this many cells is repacked, so that its pickle omits the other cells."""

_SELECTING = {
    *("copy", "take", "head", "tail", "sample", "get", "xs", "filter", "drop", "squeeze", "item"),
    *("keys", "items", "itertuples", "tolist", "to_list", "to_frame", "pipe", "memory_usage"),
    *("rename", "rename_axis", "set_axis", "set_flags", "reset_index", "sort_index"),
    *("assign", "insert", "pop", "isetitem"),
}
"""Methods that only select, move or rename cells, and so leave the columns packed."""
_SHARED_AGAIN = {"query", "dropna", "drop_duplicates", "sort_values", "set_index"}
"""Methods that select rows by value. Their results are packed again."""
_OPERATORS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "neg", "pos", "abs", "invert"),
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "matmul", "array_ufunc"),
}
_PROPERTIES = "values", "str", "plot", "style", "is_monotonic_increasing", "is_monotonic_decreasing"


class SharedDtype(ExtensionDtype):  # type: ignore[misc]
    """The dtype of a packed column. Each column's differs, so rows get an ordinary dtype."""

    name, type, kind = "shared", object, "O"
    _metadata = ("column", "original")
    _stoker_reads_like_objects = True

    def __init__(self, column: int = 0, original: Any = _OBJECTS) -> None:
        self.column, self.original = column, original

    @property
    def na_value(self) -> Any:
        return getattr(self.original, "na_value", np.nan)

    def __hash__(self) -> int:
        return self.column  # pandas hashes the dtype for each row, and its own hash is slow

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedArray

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        """Return the dtype that a row, or a concatenation, of the original columns would have."""
        if not isinstance(self.original, ExtensionDtype):
            return _OBJECTS
        originals = [x.original if type(x) is SharedDtype else x for x in dtypes]
        return self.original._get_common_dtype(originals)


def _as_ordinary(name: str) -> Callable[..., Any]:
    """Return a method that unpacks the column and calls pandas' method of that name."""

    def method(self: "SharedArray", *given: Any, **named: Any) -> Any:
        if any(isinstance(x, (pd.Series, pd.DataFrame, pd.Index)) for x in given) and "__" in name:
            return NotImplemented
        plain = [x.ordinary().array if isinstance(x, SharedArray) else x for x in given]
        result = getattr(self.ordinary(), name)(*plain, **named)
        return result.array if isinstance(result.dtype, ExtensionDtype) else result.to_numpy()

    return method


class SharedArray(ExtensionArray):  # type: ignore[misc]
    """The read-only cells of a packed column.

    The methods are for pandas' own functions, and for a column that was put into an ordinary frame.
    """

    def __init__(self, cells: Shared[Any], dtype: SharedDtype, rows: Any = None) -> None:
        self._cells, self._rows = cells, range(len(cells)) if rows is None else rows
        self._dtype = dtype

    @property
    def dtype(self) -> SharedDtype:
        return self._dtype

    def ordinary(self) -> Any:
        return pd.Series(np.asarray(self), dtype=self._dtype.original)

    @functools.cached_property
    def objects(self) -> Any:
        """The cells as a read-only NumPy array. Cached, since code may ask once per sample."""
        objects = np.asarray(self)
        objects.flags.writeable = False
        return objects

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "objects"}

    @classmethod
    def _from_sequence(
        cls, scalars: Iterable[Any], *, dtype: Any = None, copy: bool = False
    ) -> Any:
        return cls(share(iter(scalars)), dtype or SharedDtype())

    @classmethod
    def _concat_same_type(cls, arrays: Sequence["SharedArray"]) -> Any:
        return cls._from_sequence((x for array in arrays for x in array), dtype=arrays[0].dtype)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self._cells.__getitem__, self._rows)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):  # pandas writes `[..., rows]`
            (key,) = (part for part in key if part is not Ellipsis)
        if isinstance(key, slice):
            return self._of(self._rows[key])
        if not np.ndim(key):
            return self._cells[self._rows[key]]
        key = check_array_indexer(self, key)
        return self.take(np.flatnonzero(key) if key.dtype == bool else key)

    def _of(self, rows: Any) -> Any:
        part = SharedArray(self._cells, self._dtype, rows)
        return self._from_sequence(part, dtype=self._dtype) if len(rows) <= _MAX_COPIED else part

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Any:
        indices = np.asarray(indices, np.intp)
        if allow_fill and (indices < 0).any():
            filled = self.ordinary().array.take(indices, allow_fill=True, fill_value=fill_value)
            return self._from_sequence(filled, dtype=self._dtype)
        if len(indices) <= _MAX_COPIED:
            return self._of([self._rows[at] for at in indices.tolist()])
        return self._of(np.asarray(self._rows)[indices])

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(
            "A shared column is read-only. Change column.astype(object), and share the frame again."
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.fromiter(self, object, len(self)).astype(dtype or object, copy=False)

    __eq__, __ne__ = _as_ordinary("__eq__"), _as_ordinary("__ne__")
    __lt__, __le__ = _as_ordinary("__lt__"), _as_ordinary("__le__")
    __gt__, __ge__ = _as_ordinary("__gt__"), _as_ordinary("__ge__")
    __add__, __radd__ = _as_ordinary("__add__"), _as_ordinary("__radd__")
    map, isin = _as_ordinary("map"), _as_ordinary("isin")

    def __getattr__(self, name: str) -> Any:
        """Look up an attribute that only the original array has, such as `reshape`."""
        # Asking for a missing name must not unpack the cells.
        if name.startswith("_") or not hasattr(self[:0].ordinary().array, name):
            raise AttributeError(f"A shared column has no attribute {name!r}.")
        return getattr(self.ordinary().array, name)

    def unique(self) -> Any:
        return self.ordinary().unique()

    def factorize(self, use_na_sentinel: bool = True) -> Any:
        return pd.factorize(self.ordinary().values, use_na_sentinel=use_na_sentinel)

    def _where(self, mask: Any, value: Any) -> Any:
        kept = self.ordinary().where(mask, _unpacked(value))
        return self._from_sequence(kept.array, dtype=SharedDtype(self._dtype.column, kept.dtype))

    def _pad_or_backfill(self, *, method: str, copy: bool = True, **limits: Any) -> Any:
        column = self.ordinary()
        filled = column.ffill(**limits) if method in ("pad", "ffill") else column.bfill(**limits)
        return self._from_sequence(filled.array, dtype=self._dtype)

    def shift(self, periods: int = 1, fill_value: Any = None) -> Any:
        shifted = self.ordinary().shift(periods, fill_value=fill_value)
        return self._from_sequence(shifted.array, dtype=self._dtype)

    def fillna(self, value: Any = None, limit: int | None = None, **how: Any) -> Any:
        if how.get("method"):  # before pandas 2.1
            return self._pad_or_backfill(method=how["method"], limit=limit)
        filled = self.ordinary().fillna(value, limit=limit)
        return self._from_sequence(filled.array, dtype=self._dtype)

    def _explode(self) -> tuple[Any, Any]:
        parts = self.ordinary().explode()
        return parts.to_numpy(), np.bincount(parts.index, minlength=len(self))

    def _reduce(
        self, name: str, *, skipna: bool = True, keepdims: bool = False, **more: Any
    ) -> Any:
        result = getattr(self.ordinary(), name)(skipna=skipna, **more)
        return np.fromiter([result], object, 1) if keepdims else result

    def isna(self) -> Any:
        return pd.isna(np.asarray(self))

    def copy(self) -> "SharedArray":
        return SharedArray(self._cells, self._dtype, self._rows)

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes


def _has_shared_column(table: Any) -> bool:
    if isinstance(table, pd.Series):
        return type(table.dtype) is SharedDtype
    return SharedDtype in map(type, table.dtypes.tolist())


def _unpacked(value: Any) -> Any:
    """Return the value with ordinary columns in place of shared ones."""
    if isinstance(value, SharedArray):
        return value.ordinary().values
    if isinstance(value, pd.Series) and _has_shared_column(value):
        series = value.array.ordinary()
        series.index = value.index
        return series.__finalize__(value)
    if isinstance(value, (Series, DataFrame)):
        table = value.copy(deep=False)
        table.__class__ = pd.Series if table.ndim == 1 else pd.DataFrame
        for at, dtype in enumerate(table.dtypes if table.ndim == 2 else ()):
            if type(dtype) is SharedDtype:
                table.isetitem(at, _unpacked(table.iloc[:, at]))
        return table
    return value


def _classed(table: Any) -> Any:
    """Give a new frame or series our subclass if it has a shared column, or else pandas' class."""
    classes = (pd.Series, Series) if isinstance(table, pd.Series) else (pd.DataFrame, DataFrame)
    if type(table) is not (kind := classes[_has_shared_column(table)]):
        object.__setattr__(table, "__class__", kind)
    return table


def _constructor_of(kind: type) -> Any:
    def construct(*given: Any, **named: Any) -> Any:
        # true for the result of indexing
        is_built = len(given) == 1 and not named and type(given[0]) is kind
        return _classed(given[0] if is_built else kind(*given, **named))

    return staticmethod(construct)


def _on_unpacked(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that runs pandas' `original` on unpacked columns."""

    @functools.wraps(original)
    def method(self: Any, *given: Any, **named: Any) -> Any:
        if name in ("query", "eval"):  # these read the caller's variables
            named["level"] = named.get("level", 0) + 1
        table = _unpacked(self)
        given = tuple(table if x is self else _unpacked(x) for x in given)
        result = original(table, *given, **{key: _unpacked(x) for key, x in named.items()})
        if named.get("inplace") or name == "update":
            type(table).__init__(self, share_frame(table) if name in _SHARED_AGAIN else table)
            _classed(self).__finalize__(table)
            return self if result is table else result
        return share_frame(result) if name in _SHARED_AGAIN else result

    return method


def _unpacking(kind: Any) -> Any:
    """Make each method of the subclass unpack its columns, unless it only selects from them."""
    (base,) = kind.__bases__
    for name in dir(base):
        is_public = not name.startswith("_") or name.strip("_").removeprefix("r") in _OPERATORS
        member = inspect.getattr_static(base, name)
        if is_public and name not in _SELECTING and inspect.isfunction(member):
            setattr(kind, name, _on_unpacked(name, member))
        elif name in _PROPERTIES and name not in vars(kind):
            setattr(kind, name, property(lambda self, name=name: getattr(_unpacked(self), name)))  # type: ignore[misc]
    return kind


@_unpacking
class Series(pd.Series):  # type: ignore[misc]
    """A shared column. Indexing reads it in place, and other methods run on an unpacked copy."""

    _constructor, _constructor_expanddim = _constructor_of(pd.Series), _constructor_of(pd.DataFrame)

    @property
    def values(self) -> Any:
        """The column's array. pandas returns objects as a NumPy array, so they are unpacked."""
        values = super().values
        is_objects = type(values) is SharedArray and values.dtype.original == _OBJECTS
        return values.objects if is_objects else values


@_unpacking
class DataFrame(pd.DataFrame):  # type: ignore[misc]
    """A frame with shared columns. Indexing reads them in place, and other methods unpack them."""

    _constructor, _constructor_sliced = _constructor_of(pd.DataFrame), _constructor_of(pd.Series)


def share_frame(table: Any, column: int = 0) -> Any:
    """Return a shared copy of a frame or series. Numbers and Arrow arrays need no packing."""
    if isinstance(table, pd.Series):
        if not holds_objects(table.dtype):
            return table.copy()
        cells = SharedArray(share(iter(table.array)), SharedDtype(column, table.dtype))
        return Series(cells, table.index, name=table.name).__finalize__(table)
    shared = table.copy(deep=False)
    for at in range(table.shape[1]):
        # One by one, since a block of several columns would keep all their objects alive.
        shared.isetitem(at, share_frame(table.iloc[:, at], at).array)
    # A user's subclass keeps its class, and so its own methods.
    return _classed(shared.copy()) if type(shared) in (pd.DataFrame, DataFrame) else shared.copy()
