"""Runs the user's collate function on a vectorised batch, without making its samples. Any process.

The function gets a real list of samples, in which each array is a `Row` of its column. Only the
functions that join rows accept one. The run has no side effect, so it can be dropped at any point.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from stoker.compiler.batch import columns as col
from stoker.compiler.batch.columns import ArraySpec, Column, Ragged, ragged_of, unsupported
from stoker.compiler.batch.draws import Draws
from stoker.compiler.batch.objects import TYPE_HANDLERS, BatchProxy, TypeHandlers
from stoker.compiler.batch.run import DryRun, Run
from stoker.compiler.batch.steps import require_unpatched, step
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.registry import Op

_COMPARED = 3
_compared: set[Any] = set()
"""The joins whose kernels have agreed with the library in this process."""


class Row(BatchProxy):
    """A single sample's array in a column that is packed or ragged."""

    __slots__ = "at", "column"

    def __init__(self, column: Column, at: int) -> None:
        self.column, self.at = column, at


def rows_of(column: Column) -> list[Row] | None:
    """Return a row for each sample, or None unless the column holds its arrays as one."""
    is_packed = column.spec is not None and column.data is not None and not column.is_original
    if (is_packed or ragged_of(column)) and column.kinds() <= {np.ndarray, torch.Tensor}:
        return list(map(Row, itertools.repeat(column), range(column.size)))
    return None


def _attribute(run: Run, row: Row, name: str) -> Any:
    data = ragged_of(row.column)
    spec: Any = (
        row.column.spec if data is None else col.with_length(data.spec, data.lengths[row.at])
    )
    if name == "__class__":
        return spec.kind
    if name == "__len__" and spec.shape:
        return spec.shape[0]
    if name not in ("shape", "ndim", "dtype", "size", "dim", "numel"):
        raise unsupported(f"{name} of one sample's array in collate_fn")
    return run.attribute(_blank(spec), name)


@functools.lru_cache(4096)
def _blank(spec: ArraySpec) -> Any:
    """Return an array of that type, dtype and shape, which takes no memory."""
    one = np.zeros((), spec.dtype)
    if spec.kind is torch.Tensor:
        return torch.from_numpy(one).expand(spec.shape)
    return np.broadcast_to(one, spec.shape)


TYPE_HANDLERS[Row] = TypeHandlers(_attribute, lambda run, row, _: _attribute(run, row, "an item"))


class _NoDraws(Draws):
    def take(self, *_arguments: Any) -> NoReturn:
        raise Unsupported("collate_fn draws")


class CollateRun(Run):
    """A run of the collate function. Its values are the batch's own, and so are not columns."""

    def __init__(self, reading: Run) -> None:
        super().__init__(1, reading.lookup, _NoDraws(None), reading.dry_run and DryRun())
        self.has_memory_map, self.numpy_errors = reading.has_memory_map, reading.numpy_errors
        self.has_joined = False

    def collated(self, collate_fn: Any, samples: list[Any]) -> Any:
        batch = self.call(collate_fn, self.new(samples))
        if not self.has_joined:
            raise Unsupported("collate_fn joins no arrays")
        col.require_plain([batch])
        return batch


def _tensors_in(rows: Any) -> Column | None:
    """Return the column of a sequence of rows, in their order, or None for any other value."""
    if type(rows) not in (list, tuple) or len(rows) < 2 or set(map(type, rows)) != {Row}:
        return None
    column: Column = rows[0].column
    if len(order := [x.at for x in rows if x.column is column]) < len(rows):
        return None
    if column.kinds() != {torch.Tensor}:
        return None
    if order == list(range(column.size)):
        return column
    if (data := ragged_of(column)) is None:
        return column.take(np.array(order))
    pieces = list(map(data.pieces().__getitem__, order))
    return Column(len(order), None, Ragged(data.spec, np.concatenate(pieces), [*map(len, pieces)]))


def joining(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return the handler of a function whose first argument is a sequence of tensors."""

    def handler(run: Run, op: Op, *arguments: Any, **keywords: Any) -> Any:
        column = _tensors_in(arguments[0]) if arguments else None
        if column is None or not isinstance(run, CollateRun):
            return step(run, op, *arguments, **keywords)
        require_unpatched(run, op)
        options, data = arguments[1:], ragged_of(column)
        if not col.ATOMS.issuperset(map(type, (*options, *keywords.values()))):
            raise unsupported(f"{op.name} with those arguments")
        if (batch := kernel(op.function, column, *options, **keywords)) is None:
            raise unsupported(f"{op.name} of those samples")
        key = op, column.spec if data is None else data.spec, repr((options, keywords))
        if key not in _compared:
            head = column.samples()[:_COMPARED] if data else column.first(_COMPARED)
            got = kernel(op.function, _head(column), *options, **keywords)
            expected = op.function(head, *options, **keywords)
            if not col.same(got, expected):
                raise Mismatch(f"the kernel for {op.name} differs from the installed library")
            if got.stride() != expected.stride():
                raise unsupported(f"{op.name} of samples with that layout")
            _compared.add(key)
        run.note(op)
        run.has_joined = True
        return batch

    return handler


def _head(column: Column) -> Column:
    if (data := ragged_of(column)) is None:
        return column.take(np.arange(min(_COMPARED, column.size)))
    lengths = data.lengths[:_COMPARED]
    return Column(len(lengths), None, Ragged(data.spec, data.rows[: sum(lengths)], lengths))


def _end_to_end(column: Column) -> tuple[col.Array, list[int]] | None:
    """Return the rows of all the samples, and each sample's count of them."""
    if (data := ragged_of(column)) is not None:
        return data.rows, data.lengths
    if column.spec is None or len(shape := column.spec.shape) not in (1, 2):
        return None
    return column.array().reshape(-1, *shape[1:]), [shape[0]] * column.size


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    return torch.empty(shape, dtype=col.TO_TORCH[dtype])


def stack(_function: Any, column: Column, dim: Any = 0) -> torch.Tensor | None:
    if type(dim) is not int or dim != 0 or (spec := column.pack()) is None:
        return None
    column.write(col.view_of(batch := _empty((column.size, *spec.shape), spec.dtype)))
    return batch


def cat(_function: Any, column: Column, dim: Any = 0) -> torch.Tensor | None:
    if type(dim) is not int or dim != 0 or (joined := _end_to_end(column)) is None:
        return None
    col.view_of(batch := _empty(joined[0].shape, joined[0].dtype))[...] = joined[0]
    return batch


def pad_sequence(
    function: Any,
    column: Column,
    batch_first: Any = False,
    padding_value: Any = 0.0,
    padding_side: Any = "right",
) -> torch.Tensor | None:
    if (joined := _end_to_end(column)) is None:
        return None
    (rows, lengths), width = joined, max(joined[1])
    shape = (column.size, width) if batch_first else (width, column.size)
    batch = _empty((*shape, *rows.shape[1:]), rows.dtype)
    out = col.view_of(batch)
    out[...] = _filler(function, batch.dtype, repr(padding_value), padding_value)
    (out if batch_first else out.swapaxes(0, 1))[_places(tuple(lengths), padding_side)] = rows
    return batch


@functools.lru_cache(1)  # a batch's fields mostly have the same lengths
def _places(lengths: tuple[int, ...], side: str) -> col.Array:
    """Return a mask of where samples of those lengths lie in the padded batch."""
    columns = np.arange(max(lengths), dtype=np.int32)
    return (columns if side == "right" else columns[::-1]) < np.array(lengths, np.int32)[:, None]


@functools.lru_cache(64)
def _filler(function: Any, dtype: torch.dtype, _exact: str, value: Any) -> col.Array:
    """Return what the library makes of a padding value. `_exact` tells 0.0 from -0.0."""
    pair = [torch.zeros(length, dtype=dtype) for length in (2, 1)]
    return col.view_of(function(pair, True, value)[1, 1])
