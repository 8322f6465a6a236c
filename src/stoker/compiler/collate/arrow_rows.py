"""Reading rows of numbers straight from the buffers of a Hugging Face table. Any process."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.compiler.collate.cells import Cells
from stoker.compiler.collate.lists import Array
from stoker.fetch.runner import Declined

Places = list[tuple[int, int]]
"""The chunk of each row, and the row's position in that chunk."""

_MAX_CHUNKS = 4096  # whose views are kept, at about a kilobyte for each column


class _ChunkView(NamedTuple):
    """The numbers of one column in one chunk."""

    values: Array
    starts: Sequence[int]
    """Where each row's values start, and where the last row's end."""
    has_lists: bool


def _view_of(column: Any) -> _ChunkView:
    """Return a view of an Arrow array, or decline if a value is missing."""
    starts: Sequence[int] = range(len(column) + 1)
    values = column
    if hasattr(column, "offsets"):
        values, starts = column.values, column.offsets.to_numpy().data
    elif hasattr(column, "flatten"):
        size = column.type.list_size
        values, starts = column.flatten(), range(0, size * len(column) + 1, size or 1)
    if column.null_count or values.null_count or not len(values):
        raise Declined
    return _ChunkView(values.to_numpy(zero_copy_only=False), starts, values is not column)


class ArrowRows:
    """Array views of a table's chunks. A table is immutable, so they stay true."""

    def __init__(self, table: Any) -> None:
        self.table, self._chunks, self._first_rows = table, table._batches, table._offsets
        self._views: dict[str, dict[int, _ChunkView]] = collections.defaultdict(dict)

    def locate(self, rows: Array) -> Places:
        """Return the places of those rows, or decline if one is outside the table."""
        if rows.min() < 0 or rows.max() >= self._first_rows[-1]:
            raise Declined
        chunks = self._first_rows.searchsorted(rows, "right") - 1
        return list(zip(chunks.tolist(), (rows - self._first_rows[chunks]).tolist(), strict=True))

    def read(self, places: Places, name: str) -> Cells:
        """Return a column of numbers or of lists of numbers, or decline if a list is empty."""
        views, parts = self._views[name], []
        for chunk, row in places:
            if (view := views.get(chunk)) is None:
                view = _view_of(self._chunks[chunk].column(name))
                if len(views) < _MAX_CHUNKS:
                    views[chunk] = view
            values, starts, has_lists = view
            parts.append(values[starts[row] : starts[row + 1]])
        if 0 in (lengths := list(map(len, parts))):
            raise Declined
        return Cells(np.concatenate(parts), lengths if has_lists else None)
