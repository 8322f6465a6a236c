"""The strategy that loads a `TensorDataset` by one `index_select` a tensor. Any process."""

import struct
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from stoker.fetch.interface import Batch, Task, Traits
from stoker.fetch.runner import BatchStrategy, Declined
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.torch_internals import is_dense, is_unpatched

TRAITS = Traits(stateless=True, vectorized=True)

_SEQUENCES = list, tuple, range, np.ndarray
_INTEGERS = {int, *(np.dtype(code).type for code in "bBhHiIlLqQ")}


class Columns(TensorDataset):
    """A table whose samples have a structure of their own, and that is gathered all the same."""

    def assemble(self, tensors: list[torch.Tensor]) -> Any:
        raise NotImplementedError


def can_gather(spec: FetchSpec) -> bool:
    return _is_table(*look_through(spec.dataset)) and stacks_by_default(spec)


def _is_table(dataset: Any, subsets: list[Any]) -> bool:
    """Whether torch's own code reads the dataset, from tensors of one length."""
    return (
        (isinstance(dataset, Columns) or type(dataset) is TensorDataset)
        and is_unpatched(TensorDataset)
        and (not subsets or is_unpatched(Subset))
        and not any("__getitems__" in vars(one) for one in (dataset, *subsets))
        and all(map(_stacks_plainly, dataset.tensors))
        and len({tensor.shape[0] for tensor in dataset.tensors}) == 1
    )


def _stacks_plainly(tensor: Any) -> bool:
    """Whether gathering a tensor's rows gives the strides, types and errors of stacking them."""
    return (
        type(tensor) is torch.Tensor
        and is_dense(tensor)
        and not tensor.requires_grad
        and tensor.dim() > 0
        and tensor.numel() > 0  # without elements, `index_select` may not check an index
        and (tensor.dim() < 4 or tensor.is_contiguous())
    )


class GatherStrategy(BatchStrategy):
    """Replaces torch's own code, which is known to be unpatched, so it needs no verifying."""

    name = "gather"

    def __init__(self, spec: FetchSpec) -> None:
        self._spec = spec
        self._dataset, self._subsets = look_through(spec.dataset)
        self._tensors: Any = None
        self._is_table = self._off_cpu = False

    def _follow_changes(self) -> None:
        """Check the dataset again if it, or its tuple of tensors, was replaced."""
        dataset, self._subsets = look_through(self._spec.dataset)
        tensors = getattr(dataset, "tensors", ()) if isinstance(dataset, TensorDataset) else ()
        if dataset is not self._dataset or tensors is not self._tensors:
            self._dataset, self._tensors = dataset, tensors if type(tensors) is tuple else None
            self._is_table = _is_table(dataset, self._subsets)
            self._off_cpu = self._is_table and not all(tensor.is_cpu for tensor in tensors)

    def load(self, task: Task, allocator: Allocator | None) -> Batch:
        """Gather the batch, or decline if the indices are unusual or wrong."""
        self._follow_changes()
        try:
            if not self._is_table or (rows := self._rows(task.indices)) is None:
                raise Declined
            try:
                return self._select(rows, allocator)
            except (IndexError, RuntimeError):
                rows = torch.where(rows < 0, rows + len(self._dataset), rows)
                return self._select(rows, allocator)
        except (LookupError, RuntimeError, TypeError, struct.error):
            raise Declined from None

    def _rows(self, indices: Any) -> torch.Tensor | None:
        if type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1:
            if not self._subsets and indices.size and indices.flags.writeable:
                return torch.from_numpy(np.ascontiguousarray(indices))
            indices = indices.tolist()
        if type(indices) not in _SEQUENCES:
            return None
        for subset in self._subsets:
            inner = subset.indices
            indices = [inner[index] for index in indices]
        # A bool or a tensor of one element packs as an integer too, but does not index like one.
        if not len(indices) or not _INTEGERS.issuperset(map(type, indices)):
            return None
        packed = bytearray(struct.pack(f"{len(indices)}q", *indices))
        return torch.frombuffer(packed, dtype=torch.int64)

    def _select(self, rows: torch.Tensor, allocator: Allocator | None) -> Batch:
        dataset, selected = self._dataset, self._columns(rows, allocator)
        return Batch(dataset.assemble(selected) if isinstance(dataset, Columns) else selected)

    def _columns(self, rows: torch.Tensor, allocator: Allocator | None) -> list[torch.Tensor]:
        tensors = self._dataset.tensors
        if self._off_cpu:
            # A wrong index on a GPU would poison the whole context, so it is caught here.
            if rows.min() < 0 or rows.max() >= len(self._dataset):
                raise IndexError
            moved = {
                one: rows.to(one, non_blocking=one.type == "cuda")
                for one in {x.device for x in tensors}
            }
            return [tensor.index_select(0, moved[tensor.device]) for tensor in tensors]
        if allocator is None:
            return [tensor.index_select(0, rows) for tensor in tensors]
        outs = [allocator.empty((len(rows), *tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        return [
            torch.index_select(x, 0, rows, out=out) for x, out in zip(tensors, outs, strict=True)
        ]
