"""Copying each big sample into shared memory as it is read. Runs in a worker.

The sample is then still in the processor's cache, and the next one reuses its memory. The default
collate later finds its tensors already stacked, and one that only lists them finds them in place.
"""

import ctypes
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from stoker import torch_internals
from stoker.transport.buffers import UNCACHED_BYTES
from stoker.transport.tensors import is_flat, is_plain

LEAST_BYTES = 128 << 10

Allocator = Callable[[Sequence[int], torch.dtype], torch.Tensor | None]
"""Gives an empty tensor in a shared buffer, or None where an ordinary one will do."""

_is_alone = torch_internals.owns_storage_alone


def _references(samples: list[Any], key: Any) -> tuple[int, int]:
    """Those to the last sample, and to its field `key`."""
    whole = sys.getrefcount(samples[-1])
    return whole, whole if key is None else sys.getrefcount(samples[-1][key])


# What the counts are when nothing else holds either. They differ between Python versions.
_ALONE = _references([[object()]], 0)


def _is_free(samples: list[Any], key: Any) -> bool:
    """Under torch, a tensor that the dataset can still reach is collated as it is at the end."""
    return key in _fields(samples[-1]) and _references(samples, key) == _ALONE


class Column:
    def __init__(self, stacked: torch.Tensor) -> None:
        self.stacked, self.rows = stacked, stacked.unbind()
        self._form = stacked.dtype, stacked.shape[1:]
        self._address, self._size = stacked.data_ptr(), stacked.nbytes
        self._row_size = self.rows[0].nbytes

    def take(self, sample: Any, key: Any, position: int, *, shared: bool) -> Any:
        """The sample with that field in its row, if it fits. Others may reach a `shared` one."""
        value, row = sample if key is None else sample[key], self.rows[position]
        if type(value) is not torch.Tensor or not is_plain(value):
            return sample
        if (value.dtype, value.shape) != self._form or (shared and not _is_alone(value)):
            return sample
        if is_flat(value):
            target = self._address + position * self._row_size
            ctypes.memmove(target, value.data_ptr(), self._row_size)
        elif value.requires_grad:
            return sample
        else:
            row.copy_(value)
        return _with_field(sample, key, row)


class Rows:
    """Where one batch's big tensors go as they are read."""

    def place(self, samples: list[Any], position: int) -> bool:
        """Move the big tensors of the last sample. False if there will never be any."""
        raise NotImplementedError

    def place_relayed(self, samples: list[Any], start: int) -> list[Any]:
        """The same for another worker's samples, which no dataset can reach."""
        return samples

    def stacked(self, tensors: Any) -> torch.Tensor | None:
        """The batch, if `tensors` are exactly the rows of one column."""
        return None


class Stacked(Rows):
    """For the default collate."""

    def __init__(self, size: int, allocate: Allocator) -> None:
        self._size, self._allocate = size, allocate
        self._columns: dict[Any, Column] | None = None

    def place(self, samples: list[Any], position: int) -> bool:
        if self._columns is None:
            self._columns = self._plan(samples[-1])
        for key, column in self._columns.items():
            if _is_free(samples, key):
                samples[-1] = column.take(samples[-1], key, position, shared=True)
        return bool(self._columns)

    def place_relayed(self, samples: list[Any], start: int) -> list[Any]:
        for key, column in (self._columns or {}).items():
            for at, sample in enumerate(samples):
                if key in _fields(sample):
                    samples[at] = column.take(sample, key, start + at, shared=False)
        return samples

    def _plan(self, sample: Any) -> dict[Any, Column]:
        columns = {}
        for key, value in _fields(sample).items():
            if _is_big(value, LEAST_BYTES) and _is_alone(value):
                out = self._allocate((self._size, *value.shape), value.dtype)
                if out is not None:
                    columns[key] = Column(out)
        return columns

    def stacked(self, tensors: Any) -> torch.Tensor | None:
        for column in (self._columns or {}).values():
            if list(map(id, tensors)) == list(map(id, column.rows)):
                return column.stacked
        return None


class Unstacked(Rows):
    """For the fields that the user's collate passed on as they were, in the batch before."""

    def __init__(self, keys: Collection[Any], allocate: Allocator) -> None:
        self._keys, self._allocate = keys, allocate
        self.addresses: set[int] = set()

    def place(self, samples: list[Any], position: int) -> bool:
        for key in self._keys:
            if _is_free(samples, key):
                samples[-1] = self._moved(samples[-1], key)
        return True

    def _moved(self, sample: Any, key: Any) -> Any:
        value = _fields(sample)[key]
        if not _is_big(value, UNCACHED_BYTES) or not is_flat(value) or vars(value):
            return sample
        if value.untyped_storage().nbytes() != value.nbytes or not _is_alone(value):
            return sample
        out = self._allocate(value.shape, value.dtype)
        if out is None or out.stride() != value.stride():
            return sample
        ctypes.memmove(out.data_ptr(), value.data_ptr(), value.nbytes)
        self.addresses.add(out.data_ptr())
        return _with_field(sample, key, out)


def big_fields(sample: Any) -> dict[int, Any]:
    """By address, the keys of the tensors that would each get a buffer of their own."""
    fields = _fields(sample).items()
    return {value.data_ptr(): key for key, value in fields if _is_big(value, UNCACHED_BYTES)}


def _is_big(value: Any, least: int) -> bool:
    return type(value) is torch.Tensor and is_plain(value) and value.nbytes >= least


def _fields(sample: Any) -> dict[Any, Any]:
    kind = type(sample)
    if kind is tuple or kind is list:
        return dict(enumerate(sample))
    if kind is dict:
        return {} if None in sample else sample
    return {None: sample}


def _with_field(sample: Any, key: Any, value: torch.Tensor) -> Any:
    if key is None:
        return value
    if type(sample) is dict:
        return sample | {key: value}
    return type(sample)((*sample[:key], value, *sample[key + 1 :]))
