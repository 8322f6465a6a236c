"""`share` for pandas: columns of Python objects, packed into blocks. Any process."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer

from stoker.data.share import Shared, share
from stoker.introspect.weight import holds_objects

_MOST_COPIED = 4096
"""A selection of so few cells is packed again, so that its pickle does not bring all the rest."""


class SharedDtype(ExtensionDtype):  # type: ignore[misc]
    name, type, kind, na_value = "shared", object, "O", np.nan
    _stoker_reads_like_objects = True

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedArray


class SharedArray(ExtensionArray):  # type: ignore[misc]
    """It reads like a column of objects, and cannot be written to."""

    dtype = SharedDtype()

    def __init__(self, cells: Shared[Any], rows: Any = None) -> None:
        self._cells, self._rows = cells, range(len(cells)) if rows is None else rows

    @classmethod
    def _from_sequence(
        cls, scalars: Iterable[Any], *, dtype: Any = None, copy: bool = False
    ) -> Any:
        return cls(share(iter(scalars)))

    @classmethod
    def _from_factorized(cls, values: Iterable[Any], _original: Any) -> Any:
        return cls._from_sequence(values)

    @classmethod
    def _concat_same_type(cls, arrays: Sequence["SharedArray"]) -> Any:
        return cls._from_sequence(cell for array in arrays for cell in array)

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
        part = SharedArray(self._cells, rows)
        return self._from_sequence(part) if len(rows) <= _MOST_COPIED else part

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Any:
        indices = np.asarray(indices, np.intp)
        if allow_fill and (indices < 0).any():
            filled = take(np.asarray(self), indices, allow_fill=True, fill_value=fill_value)
            return self._from_sequence(filled)
        if len(indices) <= _MOST_COPIED:
            return self._of([self._rows[at] for at in indices.tolist()])
        return self._of(np.asarray(self._rows)[indices])

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(
            "A shared column is read-only. Change column.astype(object), and share the frame again."
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.fromiter(self, object, len(self)).astype(dtype or object, copy=False)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def map(self, mapper: Any, na_action: Any = None) -> Any:
        return pd.Series(np.asarray(self), dtype=object).map(mapper, na_action).array

    def isna(self) -> Any:
        return pd.isna(np.asarray(self))

    def copy(self) -> "SharedArray":
        return SharedArray(self._cells, self._rows)

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes


def share_frame(table: Any) -> Any:
    """A frame or a series like the given one. Numbers and Arrow's arrays need no packing."""
    if isinstance(table, pd.Series):
        if not holds_objects(table.dtype):
            return table.copy()
        return pd.Series(SharedArray(share(iter(table.array))), table.index, name=table.name)
    shared = table.copy(deep=False)
    for at in range(table.shape[1]):
        # One by one, since a block of several columns would keep all their objects alive.
        shared.isetitem(at, share_frame(table.iloc[:, at]).array)
    return shared.copy()
