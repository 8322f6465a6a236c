"""The strategy that gathers a Hugging Face dataset's batch from its Arrow table. Any process.

In torch's format, the library makes a tensor of every cell, stacks those, and splits them again.
"""

import sys
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import same
from stoker.fetch.interface import Batch, Task
from stoker.fetch.runner import BatchStrategy, Declined, Differs
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.torch_internals import has_modes

_MODULE = "datasets.arrow_dataset"
_READERS = "__getitem__", "__getitems__", "_getitem"
_KNOWN_RELEASES = "3", "4", "5"
_DTYPES = dict.fromkeys(("int8", "int16", "int32", "int64", "uint8"), torch.int64)
_DTYPES |= {"float32": torch.float32, "float64": torch.float32, "bool": torch.bool}
_LISTS = "List", "LargeList", "Sequence"


def _dtype_of(feature: Any) -> torch.dtype | None:
    """Return the dtype that the library gives a column of numbers, or of lists of numbers."""
    if type(feature).__name__ in _LISTS:
        feature = feature.feature
    is_plain = type(feature).__name__ in ("Value", "ClassLabel")
    return _DTYPES.get(feature.dtype) if is_plain else None


def _columns(spec: FetchSpec) -> dict[str, Any] | None:
    """Return the columns' dtypes by name, or None if a batch cannot be gathered from them."""
    try:
        return _columns_by_private_names(spec)
    except Exception:  # the library has changed inside
        return None


def _columns_by_private_names(spec: FetchSpec) -> dict[str, Any] | None:
    module, dataset = sys.modules.get(_MODULE), spec.dataset
    if module is None or type(dataset) is not module.Dataset:
        return None
    if not spec.compiles or not stacks_by_default(spec):
        return None
    readers = [getattr(getattr(dataset, name), "__globals__", None) for name in _READERS]
    release = sys.modules["datasets"].__version__.partition(".")[0]
    if release not in _KNOWN_RELEASES or any(space is not vars(module) for space in readers):
        return None
    if dataset._format_type != "torch" or dataset._format_kwargs or dataset._output_all_columns:
        return None
    formatter = sys.modules["datasets.formatting"]._FORMAT_TYPES["torch"]
    if formatter.__module__ != "datasets.formatting.torch_formatter":
        return None
    features, chosen = dataset._info.features, dataset._format_columns
    names = [name for name in dataset.data.column_names if chosen is None or name in chosen]
    columns = {name: _dtype_of(features[name]) for name in names}
    return columns if columns and all(columns.values()) else None


def applies(spec: FetchSpec) -> bool:
    return spec.reads_whole and _columns(spec) is not None


def _numbers(column: Any) -> np.ndarray[Any, Any] | None:
    """Return a column as an array, or None if a cell is missing or the lists differ in length."""
    cells = column.combine_chunks()
    if cells.null_count or not hasattr(cells, "flatten"):
        return None if cells.null_count else cells.to_numpy(zero_copy_only=False)
    lengths, values = cells.value_lengths().to_numpy(), cells.flatten()
    if values.null_count or np.ptp(lengths) or not lengths[0]:
        return None
    return values.to_numpy(zero_copy_only=False).reshape(len(cells), -1)  # type: ignore[no-any-return]


class ArrowStrategy(BatchStrategy):
    """Takes each column from the table in one call, and leaves unusual batches to the library."""

    name = "arrow"

    def __init__(self, spec: FetchSpec) -> None:
        self._spec = spec

    def accepts(self, indices: Any) -> bool:
        return type(indices) is list and set(map(type, indices)) == {int} and not has_modes()

    def verify(self, task: Task) -> float:
        got, spec = self.load(task, None).value, self._spec
        spec.decision.trials[self.name].reusable = _columns(spec)
        if not same(got, spec.collate_fn(spec.dataset.__getitems__(task.indices))):
            raise Differs("its first batch differs from the library's")
        return 0.0

    def load(self, task: Task, allocator: Allocator | None) -> Batch:
        dataset, columns, batch = self._spec.dataset, _columns(self._spec), {}
        if columns is None:
            raise Declined
        self.has_learnt = columns != self._spec.decision.trials[self.name].reusable
        try:
            table = sys.modules[_MODULE].query_table(dataset.data, task.indices, dataset._indices)
            gathered = [_numbers(table[name]) for name in columns]
        except Exception:  # a wrong index, which the library reports, or a change inside it
            raise Declined from None
        for (name, dtype), numbers in zip(columns.items(), gathered, strict=True):
            if numbers is None:
                raise Declined
            if allocator is None or (out := allocator.empty(numbers.shape, dtype)) is None:
                out = torch.empty(numbers.shape, dtype=dtype, device="cpu")
            batch[name] = out.copy_(torch.from_numpy(numbers.copy()))
        return Batch(batch)
