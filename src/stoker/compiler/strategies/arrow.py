"""The strategy that gathers a Hugging Face dataset's batch from its Arrow table. Any process.

The library would make a list or a tensor of every cell, for the collate function to join again.
"""

import sys
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import same
from stoker.compiler.collate import transformers
from stoker.compiler.collate.arrow_rows import ArrowRows, Places
from stoker.compiler.collate.cells import DTYPES, Cells, Table
from stoker.compiler.collate.originals import Originals, has_own_methods, is_release
from stoker.compiler.strategies.collates import SubstituteStrategy, through_subsets
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import Filled
from stoker.fetch.runner import Declined, Differs
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.torch_internals import has_modes

_MODULE, _FORMATTING = "datasets.arrow_dataset", "datasets.formatting.formatting"
_FORMATTERS = {None: _FORMATTING, "torch": "datasets.formatting.torch_formatter"}
_NUMBERS = "int8", "int16", "int32", "int64", "uint8", "float32", "float64", "bool"
_STRINGS = "string", "large_string"
_LISTS = "List", "LargeList", "Sequence"
_TEXT, _OTHER = "text", "other"
_ORIGINALS = Originals(
    {
        _MODULE: """
            Dataset.__getitem__ Dataset.__getitems__ Dataset._getitem
            query_table format_table get_formatter Features.decode_batch Table.fast_gather
        """,
        _FORMATTING: """
            PythonFormatter.format_batch PythonArrowExtractor.extract_batch
            NumpyArrowExtractor.extract_batch
        """,
    }
)


def _kind_of(feature: Any) -> str:
    """Return the dtype of a column of numbers or of lists of numbers, or what else it holds."""
    if type(feature).__name__ == "Value" and feature.dtype in _STRINGS:
        return _TEXT
    if type(feature).__name__ in _LISTS:
        feature = feature.feature
    is_plain = type(feature).__name__ in ("Value", "ClassLabel") and feature.dtype in _NUMBERS
    return str(feature.dtype) if is_plain else _OTHER


def _columns(dataset: Any) -> dict[str, str] | None:
    """Return the kinds of a sample's columns by name, or None unless the library alone reads it."""
    try:
        return _columns_by_private_names(dataset)
    except Exception:  # the library has changed inside
        return None


def _columns_by_private_names(dataset: Any) -> dict[str, str] | None:
    if _MODULE not in sys.modules or type(dataset) is not sys.modules[_MODULE].Dataset:
        return None
    if not is_release("datasets", "3", "4", "5") or not _ORIGINALS.hold():
        return None
    if has_own_methods(dataset) or dataset._format_kwargs or dataset._output_all_columns:
        return None
    formatter = sys.modules["datasets.formatting"]._FORMAT_TYPES[dataset._format_type]
    if formatter.__module__ != _FORMATTERS.get(dataset._format_type):
        return None
    features, chosen = dataset._info.features, dataset._format_columns
    names = [name for name in dataset.data.column_names if chosen is None or name in chosen]
    return {name: _kind_of(features[name]) for name in names} or None


def _suits(spec: FetchSpec, dataset: Any, columns: dict[str, str]) -> bool:
    """Return whether the loader's collate function has a substitute for such samples."""
    if _OTHER in columns.values():
        return False
    if stacks_by_default(spec):
        return dataset._format_type == "torch" and _TEXT not in columns.values()
    return transformers.knows(spec.collate_fn)


def applies(spec: FetchSpec) -> bool:
    dataset = look_through(spec.dataset)[0]
    columns = _columns(dataset) if spec.reads_whole and spec.compiles else None
    return columns is not None and _suits(spec, dataset, columns)


def _rows_of(table: Any, last: ArrowRows | None) -> ArrowRows:
    return last if last is not None and last.table is table else ArrowRows(table)


def _stacked(table: Table, allocator: Allocator | None) -> dict[str, torch.Tensor]:
    """Return what the default collate makes of samples in torch's format."""
    batch = {}
    for name in table.names:
        numbers = table.read(name).stacked()
        dtype = DTYPES[numbers.dtype.kind]
        if allocator is None or (out := allocator.empty(numbers.shape, dtype)) is None:
            out = torch.empty(numbers.shape, dtype=dtype, device="cpu")
        batch[name] = out.copy_(torch.from_numpy(numbers))
    return batch


class ArrowStrategy(SubstituteStrategy):
    """Takes each column from the table in one call, and leaves unusual batches to the library."""

    name = "arrow"

    def __init__(self, spec: FetchSpec) -> None:
        super().__init__(spec)
        self._data: Any = None
        self._order: Any = None

    def accepts(self, indices: Any) -> bool:
        return type(indices) is list and bool(indices) and not has_modes()

    def _locate(self, dataset: Any, indices: list[int]) -> Places:
        """Find the samples' rows, through the order that `select`, `shuffle` or `filter` made."""
        try:
            data, order, rows = dataset._data, dataset._indices, np.array(indices, np.int64)
            if order is not None:
                self._order = _rows_of(order, self._order)
                numbers = self._order.read(self._order.locate(rows), "indices").values
                rows = numbers.astype(np.int64)
            self._data = _rows_of(data, self._data)
            return self._data.locate(rows)  # type: ignore[no-any-return]
        except (AttributeError, KeyError, OverflowError):
            raise Declined from None

    def _table(self, indices: list[Any]) -> tuple[Table, Any]:
        """Return a view of those samples, and the format and kinds of their columns."""
        dataset, indices = through_subsets(self._spec.dataset, indices)
        if (columns := _columns(dataset)) is None or not _suits(self._spec, dataset, columns):
            raise Declined
        places, data = self._locate(dataset, indices), self._data

        def read(name: str) -> Cells:
            if columns[name] == _TEXT:
                raise Declined
            return data.read(places, name)  # type: ignore[no-any-return]

        table = Table(list(columns), read, lambda name: columns[name] == _TEXT)
        return table, (dataset._format_type, columns)

    def load(self, task: Task, allocator: Allocator | None) -> Batch | Samples:
        collate_fn, (table, kinds) = self._spec.collate_fn, self._table(task.indices)
        if stacks_by_default(self._spec):
            self._takes(kinds)
            return Batch(_stacked(table, allocator))
        finish = transformers.prepare(collate_fn, table)
        self._takes((kinds, transformers.variant(collate_fn, table)))
        return Samples(Filled(finish), ())

    def _compare(self, head: Any) -> None:
        spec, table = self._spec, self._table(head)[0]
        samples = spec.dataset.__getitems__(head)
        if not stacks_by_default(spec):
            transformers.compare(spec.collate_fn, table, samples)
        elif not same(_stacked(table, None), spec.collate_fn(samples)):
            raise Differs("its first batch differs from the library's")
