"""`share` for pandas: columns of Python objects, packed into blocks. Any process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.api.indexers import check_array_indexer

from stoker.data.share import Shared, share
from stoker.introspect.weight import holds_objects

_OBJECTS = np.dtype(object)
_MOST_COPIED = 4096
"""A selection of so few cells is packed again, so that its pickle does not bring all the rest."""


class SharedDtype(ExtensionDtype):  # type: ignore[misc]
    """Each column has one of its own, so that a row of several is an ordinary one of objects."""

    name, type, kind = "shared", object, "O"
    _metadata = ("column", "original")
    _stoker_reads_like_objects = True

    def __init__(self, column: int = 0, original: Any = _OBJECTS) -> None:
        self.column, self.original = column, original

    @property
    def na_value(self) -> Any:
        return getattr(self.original, "na_value", np.nan)

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedArray


def _as_ordinary(name: str) -> Callable[..., Any]:
    """A method that unpacks the column, and has pandas do the work."""

    def method(self: "SharedArray", *given: Any, **named: Any) -> Any:
        if any(isinstance(x, (pd.Series, pd.DataFrame, pd.Index)) for x in given) and "__" in name:
            return NotImplemented
        plain = [x.ordinary().array if isinstance(x, SharedArray) else x for x in given]
        result = getattr(self.ordinary(), name)(*plain, **named)
        return result.array if isinstance(result.dtype, ExtensionDtype) else result.to_numpy()

    return method


class SharedArray(ExtensionArray):  # type: ignore[misc]
    """It reads like the column that it was made from, and cannot be written to."""

    def __init__(self, cells: Shared[Any], dtype: SharedDtype, rows: Any = None) -> None:
        self._cells, self._rows = cells, range(len(cells)) if rows is None else rows
        self._dtype = dtype

    @property
    def dtype(self) -> SharedDtype:
        return self._dtype

    def ordinary(self) -> Any:
        return pd.Series(np.asarray(self), dtype=self._dtype.original)

    @classmethod
    def _from_sequence(
        cls, scalars: Iterable[Any], *, dtype: Any = None, copy: bool = False
    ) -> Any:
        return cls(share(iter(scalars)), dtype or SharedDtype())

    @classmethod
    def _from_factorized(cls, values: Iterable[Any], original: Any) -> Any:
        return cls._from_sequence(values, dtype=original.dtype)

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
        return self._from_sequence(part, dtype=self._dtype) if len(rows) <= _MOST_COPIED else part

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Any:
        indices = np.asarray(indices, np.intp)
        if allow_fill and (indices < 0).any():
            filled = self.ordinary().array.take(indices, allow_fill=True, fill_value=fill_value)
            return self._from_sequence(filled, dtype=self._dtype)
        if len(indices) <= _MOST_COPIED:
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
    map = _as_ordinary("map")

    def shift(self, periods: int = 1, fill_value: Any = None) -> Any:
        shifted = self.ordinary().shift(periods, fill_value=fill_value)
        return self._from_sequence(shifted.array, dtype=self._dtype)

    def fillna(self, value: Any = None, limit: int | None = None, **_how: Any) -> Any:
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


def share_frame(table: Any, column: int = 0) -> Any:
    """A frame or a series like the given one. Numbers and Arrow's arrays need no packing."""
    if isinstance(table, pd.Series):
        if not holds_objects(table.dtype):
            return table.copy()
        cells = SharedArray(share(iter(table.array)), SharedDtype(column, table.dtype))
        return pd.Series(cells, table.index, name=table.name)
    shared = table.copy(deep=False)
    for at in range(table.shape[1]):
        # One by one, since a block of several columns would keep all their objects alive.
        shared.isetitem(at, share_frame(table.iloc[:, at], at).array)
    return shared.copy()
