"""Stacking samples straight into the batch's memory. Any process.

In a worker, each big tensor is copied to its row as soon as it is read. It is then still in the
processor's cache, and the next one reuses its memory. The default collate finds it stacked.
"""

import copy
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec
from stoker.torch_internals import is_flat, is_plain, is_unreferenced, owns_storage_alone

_BIG_BYTES = 128 << 10

Empty = Callable[[Sequence[int], torch.dtype], torch.Tensor | None]
"""A function that returns an empty tensor in a recycled buffer, or None if there is none."""


def stacks_by_default(spec: FetchSpec) -> bool:
    """Whether the tensors in a sample's tuple, list or dict are stacked and nothing else."""
    return spec.batched and spec.collate_fn is default_collate and has_usual_registry()


def has_usual_registry() -> bool:
    """Whether the default collate stacks tensors, and takes tuples, lists and dicts apart."""
    registry = torch_internals.collate_registry
    stack = registry.get(torch.Tensor)
    is_usual = stack is torch_internals.collate_tensors or isinstance(stack, Stacker)
    return is_usual and registry.keys().isdisjoint((tuple, list, dict))


class Stacker:
    """The `Tensor` entry of torch's collate registry. It stacks contiguously, into `empty`.

    Mixed dtypes are cast to the first sample's, as in torch's workers, or with `promotes` promoted,
    as in torch's trainer.
    """

    def __init__(self, empty: Empty, *, promotes: bool) -> None:
        self.empty, self._promotes = empty, promotes
        self.columns: Sequence[_Column] = ()
        """The columns of the batch that is being collated."""

    def install(self) -> None:
        """Take the place of torch's entry. One that the user put there stays."""
        registry = torch_internals.collate_registry
        entry = registry.get(torch.Tensor)
        if entry is torch_internals.collate_tensors or isinstance(entry, Stacker):
            registry[torch.Tensor] = self

    __enter__ = install

    def __exit__(self, *_exception: object) -> None:
        registry = torch_internals.collate_registry
        if registry.get(torch.Tensor) is self:
            registry[torch.Tensor] = torch_internals.collate_tensors

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as torch's entry, for a worker that starts workers of its own."""
        return copy.copy, (torch_internals.collate_tensors,)

    def __call__(self, batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
        for column in self.columns:
            if column.complete(batch):
                return column.stacked
        first = batch[0]
        if not is_plain(first):
            if first.is_quantized:  # torch's entry cannot make one in shared memory
                return torch.stack(batch)
            return torch_internals.collate_tensors(batch, collate_fn_map=collate_fn_map)
        if self._promotes and (
            type(first) is not torch.Tensor
            or first.requires_grad
            or len({sample.dtype for sample in batch}) > 1
        ):
            return torch.stack(batch).contiguous()
        shape = (len(batch), *first.shape)
        out = self.empty(shape, first.dtype)
        if out is None:
            out = first.new_empty(shape)
        elif type(first) is not torch.Tensor:
            # The subclass decides what `new` returns, and with it the type of the batch.
            out = first.new(out.untyped_storage()).resize_(shape)
        elif (size := first.nbytes) >= _BIG_BYTES and all(_is_like(x, first) for x in batch):
            for at, sample in enumerate(batch):
                ctypes.memmove(out.data_ptr() + at * size, sample.data_ptr(), size)
            return out
        return torch.stack(batch, out=out)


def _is_like(sample: Any, first: torch.Tensor) -> bool:
    plain = type(sample) is torch.Tensor and is_plain(sample) and is_flat(sample)
    return plain and sample.dtype == first.dtype and sample.shape == first.shape


class _Column:
    def __init__(self, stacked: torch.Tensor) -> None:
        self.stacked, self.rows = stacked, stacked.unbind()
        self._row_spec = stacked.dtype, stacked.shape[1:]
        self._address, self._row_size = stacked.data_ptr(), self.rows[0].nbytes
        self.kinds: set[type] = {torch.Tensor}
        """The sample types that are known to stack into a plain tensor."""

    def fits(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        return (dtype, shape) == self._row_spec

    def complete(self, batch: Sequence[Any]) -> bool:
        """Copy the samples that are not yet rows, and return whether this holds the batch."""
        others = [(x, row) for x, row in zip(batch, self.rows, strict=False) if x is not row]
        if len(batch) != len(self.rows) or len(others) == len(batch):
            return False
        for value, _ in others:
            if type(value) not in self.kinds or not is_plain(value) or value.requires_grad:
                return False
            if not self.fits(value.shape, value.dtype):
                return False
        for value, row in others:
            row.copy_(value)
        return True

    def take(self, sample: Any, key: Any, position: int, *, shared: bool) -> Any:
        """Return the sample with that field in its row. `shared` says others may reach it."""
        value, row = sample if key is None else sample[key], self.rows[position]
        if type(value) is not torch.Tensor or not is_plain(value):
            return sample
        if not self.fits(value.shape, value.dtype) or (shared and not owns_storage_alone(value)):
            return sample
        if is_flat(value):
            target = self._address + position * self._row_size
            ctypes.memmove(target, value.data_ptr(), self._row_size)
        elif value.requires_grad:
            return sample
        else:
            row.copy_(value)
        return _with_field(sample, key, row)


class Allocator:
    """The memory of one batch."""

    def __init__(self, stacker: Stacker) -> None:
        self.empty, self._stacker = stacker.empty, stacker
        self._columns: dict[Any, _Column] = {}
        self._is_planned = False

    def row(
        self, key: Any, like: torch.Tensor, shape: Sequence[int], position: int, size: int
    ) -> torch.Tensor | None:
        """Return the row for that field of a sample, in the dtype of `like`, if there is one."""
        if key not in self._columns:
            if (out := self.empty((size, *shape), like.dtype)) is None:
                return None
            self._columns[key] = _Column(out)
        column = self._columns[key]
        column.kinds.add(type(like))
        return column.rows[position] if column.fits(shape, like.dtype) else None

    def place(self, samples: list[Any], position: int, size: int) -> bool:
        """Move the big tensors of the last sample to their rows. False if there are none."""
        if not self._is_planned:
            self._plan(samples[-1], size)
        for key, column in self._columns.items():
            # Under torch, a tensor that the dataset can still reach is collated as it ends up.
            if key in _fields(samples[-1]) and is_unreferenced(samples, key):
                samples[-1] = column.take(samples[-1], key, position, shared=True)
        return bool(self._columns)

    def place_stolen(self, samples: list[Any], start: int) -> None:
        """Move the big tensors of another worker's samples, which no dataset can reach."""
        for key, column in self._columns.items():
            for at, sample in enumerate(samples):
                if key in _fields(sample):
                    samples[at] = column.take(sample, key, start + at, shared=False)

    def _plan(self, sample: Any, size: int) -> None:
        self._is_planned = True
        for key, value in _fields(sample).items():
            is_big = type(value) is torch.Tensor and is_plain(value) and value.nbytes >= _BIG_BYTES
            if is_big and key not in self._columns and owns_storage_alone(value):
                out = self.empty((size, *value.shape), value.dtype)
                if out is not None:
                    self._columns[key] = _Column(out)

    def collate(self, collate_fn: Callable[[Any], Any], samples: list[Any]) -> Any:
        self._stacker.columns, self._columns = [*self._columns.values()], {}
        try:
            return collate_fn(samples)
        finally:
            self._stacker.columns = ()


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
