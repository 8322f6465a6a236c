"""A batch's columns of numbers, read from samples and padded into tensors. Any process."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.collate.lists import Array, numbers_in
from stoker.fetch.runner import Declined
from stoker.torch_internals import is_plain

DTYPES = {"i": torch.int64, "u": torch.int64, "f": torch.float32, "b": torch.bool}
"""The dtype of a tensor that is made from Python's numbers, for each kind of NumPy's."""
_TENSOR_DTYPES = torch.int64, torch.int32, torch.uint8, torch.float32, torch.float64, torch.bool


class Cells(NamedTuple):
    """A column of a batch: a number for each sample, or a list of numbers that is not empty."""

    values: Array
    """All the numbers, one sample after another."""
    lengths: list[int] | None
    """The length of each sample's list, or None if the samples are single numbers."""
    are_tensors: bool = False
    """Whether the samples hold them as tensors, in a dtype that `values` has too."""

    def stacked(self) -> Array:
        """Return a row for each sample, or decline if their lengths differ."""
        if self.lengths is None:
            return self.values
        if len(set(self.lengths)) > 1:
            raise Declined
        return self.values.reshape(len(self.lengths), -1)

    def longest(self) -> int:
        if self.lengths is None:
            raise Declined
        return max(self.lengths)

    def padded(self, width: int, filler: Any, side: str) -> torch.Tensor:
        """Return lists of integers as rows of that width, filled up on that side."""
        return self.spread(self.places(width, side), filler)

    def places(self, width: int, side: str) -> Array:
        """Return a mask of where the lists go in rows of that width, or decline if they cannot."""
        if self.lengths is None or self.longest() > width:
            raise Declined
        columns = np.arange(width) if side == "right" else np.arange(width - 1, -1, -1)
        return columns < np.array(self.lengths)[:, None]

    def spread(self, places: Array, filler: Any) -> torch.Tensor:
        """Return a tensor with the integers in those places, and the filler in the others."""
        if self.values.dtype.kind not in "iu" or type(filler) is not int:
            raise Declined
        rows = np.full(places.shape, filler, np.int64)
        rows[places] = self.values
        return tensor_of(rows)


class Table(NamedTuple):
    """A batch of samples that are mappings with the same keys."""

    names: list[str]
    read: Callable[[str], Cells]
    """Returns a column, or declines if it holds anything but numbers."""
    is_text: Callable[[str], bool]
    """Tells whether the first sample has a string in a column."""
    are_dicts: bool = True
    """Whether the samples are of class `dict`."""


def tensor_of(numbers: Array) -> torch.Tensor:
    """Return what `torch.tensor(numbers.tolist())` does, in memory that torch owns."""
    dtype = DTYPES[numbers.dtype.kind]
    return torch.from_numpy(numbers).to(dtype, copy=True, memory_format=torch.contiguous_format)


def table_of(samples: Sequence[Any], kinds: tuple[type, ...]) -> Table:
    """Return a table over samples of one of those classes, or decline if their keys differ."""
    first = samples[0]
    if type(first) not in kinds or not _are_all(samples, type(first)):
        raise Declined
    names = list(first)
    if not _are_all(names, str) or any(list(sample) != names for sample in samples):
        raise Declined
    return Table(
        names,
        lambda name: _cells_of([sample[name] for sample in samples]),
        lambda name: type(first[name]) is str,
        type(first) is dict,
    )


def _are_all(values: Sequence[Any], kind: type) -> bool:
    return operator.countOf(map(type, values), kind) == len(values)


def _cells_of(column: list[Any]) -> Cells:
    if _are_all(column, torch.Tensor):
        return _cells_of_tensors(column)
    lengths = None
    if _are_all(column, list):
        if 0 in (lengths := list(map(len, column))):
            raise Declined
        column = functools.reduce(operator.iadd, column, [])
    if (values := numbers_in(column)) is None:
        raise Declined
    return Cells(values, lengths)


def _cells_of_tensors(column: list[torch.Tensor]) -> Cells:
    dtype, ndim = column[0].dtype, column[0].ndim
    if dtype not in _TENSOR_DTYPES or ndim > 1:
        raise Declined
    if not all(x.dtype is dtype and x.ndim == ndim and is_plain(x) for x in column):
        raise Declined
    joined = torch.cat(column) if ndim else torch.stack(column)
    lengths = [x.numel() for x in column] if ndim else None
    if lengths is not None and 0 in lengths:
        raise Declined
    return Cells(joined.detach().numpy(), lengths, are_tensors=True)
