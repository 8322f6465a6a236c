"""Copying each big sample into its batch as it is read. Runs in a worker.

The sample is then still in the processor's cache, and the next one reuses its memory. The collate
later finds its tensors already stacked.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

from stoker import torch_internals
from stoker.transport.tensors import is_plain

_LEAST_ROW_BYTES = 128 << 10
_is_alone = torch_internals.owns_storage_alone


def _references(samples: list[Any], key: Any) -> tuple[int, int]:
    """Those to the last sample, and to its field `key`."""
    whole = sys.getrefcount(samples[-1])
    return whole, whole if key is None else sys.getrefcount(samples[-1][key])


# What the counts are when nothing else holds either. They differ between Python versions.
_ALONE = _references([[object()]], 0)


class Column:
    def __init__(self, stacked: torch.Tensor) -> None:
        self.stacked, self.rows = stacked, stacked.unbind()


class Rows:
    """One batch's."""

    def __init__(self, size: int, allocate: Callable[..., torch.Tensor | None]) -> None:
        self._size, self._allocate = size, allocate
        self._columns: dict[Any, Column] | None = None

    def place(self, samples: list[Any], position: int) -> bool:
        """Swap the big tensors of the last sample for rows. False if there will never be any."""
        if self._columns is None:
            self._columns = self._plan(samples[-1])
        for key, column in self._columns.items():
            # Under torch, a tensor that the dataset can still reach is stacked as it is at the end.
            if key in _fields(samples[-1]) and _references(samples, key) == _ALONE:
                samples[-1] = _moved(samples[-1], key, column.rows[position], _is_alone)
        return bool(self._columns)

    def place_relayed(self, samples: list[Any], start: int) -> list[Any]:
        """The same for another worker's samples, which no dataset can reach."""
        for key, column in (self._columns or {}).items():
            for at, sample in enumerate(samples):
                if key in _fields(sample):
                    samples[at] = _moved(sample, key, column.rows[start + at], lambda _: True)
        return samples

    def _plan(self, sample: Any) -> dict[Any, Column]:
        columns = {}
        for key, value in _fields(sample).items():
            if type(value) is torch.Tensor and is_plain(value) and value.nbytes >= _LEAST_ROW_BYTES:
                owned = _is_alone(value)
                if (
                    owned
                    and (out := self._allocate((self._size, *value.shape), value.dtype)) is not None
                ):
                    columns[key] = Column(out)
        return columns

    def stacked(self, tensors: Any) -> torch.Tensor | None:
        """The batch, if `tensors` are exactly the rows of one column."""
        for column in (self._columns or {}).values():
            if list(map(id, tensors)) == list(map(id, column.rows)):
                return column.stacked
        return None


def _fields(sample: Any) -> dict[Any, Any]:
    kind = type(sample)
    if kind is tuple or kind is list:
        return dict(enumerate(sample))
    if kind is dict:
        return {} if None in sample else sample
    return {None: sample}


def _moved(sample: Any, key: Any, row: torch.Tensor, may: Callable[[torch.Tensor], bool]) -> Any:
    value = sample if key is None else sample[key]
    if type(value) is not torch.Tensor or not is_plain(value) or value.requires_grad:
        return sample
    if value.dtype != row.dtype or value.shape != row.shape or not may(value):
        return sample
    if value.is_contiguous() and not value.is_conj() and not value.is_neg():
        ctypes.memmove(row.data_ptr(), value.data_ptr(), row.nbytes)
    else:
        row.copy_(value)
    if key is None:
        return row
    if type(sample) is dict:
        return sample | {key: row}
    return type(sample)((*sample[:key], row, *sample[key + 1 :]))
