"""A batch of a `TensorDataset` by one `index_select` a tensor. Any process."""

import struct
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from stoker import torch_internals
from stoker.fetch.rows import Allocator
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import Stacker
from stoker.transport.tensors import is_dense


class Columns(TensorDataset):
    """A table whose samples have a structure of their own, and that is gathered all the same."""

    def assemble(self, tensors: list[torch.Tensor]) -> Any:
        raise NotImplementedError


def stacks_by_default(spec: FetchSpec) -> bool:
    """Whether the tensors in a sample's tuple, list or dict are stacked and nothing else."""
    registry = torch_internals.collate_registry
    stack = registry.get(torch.Tensor)
    return (
        spec.batched
        and spec.collate_fn is default_collate
        and (stack is torch_internals.collate_tensors or isinstance(stack, Stacker))
        and not any(kind in registry for kind in (tuple, list, dict))
    )


def can_gather(spec: FetchSpec) -> bool:
    dataset, _ = look_through(spec.dataset)
    return (
        (type(dataset) is TensorDataset or isinstance(dataset, Columns))
        and stacks_by_default(spec)
        and all(map(_stacks_plainly, dataset.tensors))
    )


def _stacks_plainly(tensor: Any) -> bool:
    """Stacking the rows of anything else can give other strides, types or errors."""
    return (
        type(tensor) is torch.Tensor
        and is_dense(tensor)
        and not tensor.requires_grad
        and (tensor.dim() < 4 or tensor.is_contiguous())
    )


class Gatherer:
    def __init__(self, dataset: Any, allocate: Allocator | None) -> None:
        self._dataset, self._subsets = look_through(dataset)
        self._allocate = allocate
        self._off_cpu = not all(tensor.is_cpu for tensor in self._dataset.tensors)

    def gather(self, indices: Any) -> Any:
        """None if the indices are unusual or wrong: reading them one by one then decides."""
        try:
            if (rows := self._rows(indices)) is None:
                return None
            try:
                return self._select(rows)
            except (IndexError, RuntimeError):
                return self._select(torch.where(rows < 0, rows + len(self._dataset), rows))
        except (LookupError, RuntimeError, TypeError, struct.error):
            return None

    def _rows(self, indices: Any) -> torch.Tensor | None:
        if type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1:
            if not self._subsets and indices.size and indices.flags.writeable:
                return torch.from_numpy(np.ascontiguousarray(indices))
            indices = indices.tolist()
        for subset in self._subsets:
            inner = subset.indices
            indices = [inner[index] for index in indices]
        first = indices[0]
        if type(first) is not int and not isinstance(first, np.integer):
            return None
        packed = bytearray(struct.pack(f"{len(indices)}q", *indices))
        return torch.frombuffer(packed, dtype=torch.int64)

    def _select(self, rows: torch.Tensor) -> Any:
        selected = self._columns(rows)
        return self._dataset.assemble(selected) if isinstance(self._dataset, Columns) else selected

    def _columns(self, rows: torch.Tensor) -> list[torch.Tensor]:
        tensors, allocate = self._dataset.tensors, self._allocate
        if self._off_cpu:
            # A wrong index on a GPU would poison the whole context, so it is caught here.
            if rows.min() < 0 or rows.max() >= len(self._dataset):
                raise IndexError
            moved = {
                one: rows.to(one, non_blocking=one.type == "cuda")
                for one in {x.device for x in tensors}
            }
            return [tensor.index_select(0, moved[tensor.device]) for tensor in tensors]
        if allocate is None:
            return [tensor.index_select(0, rows) for tensor in tensors]
        outs = [allocate((len(rows), *tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        return [
            torch.index_select(x, 0, rows, out=out) for x, out in zip(tensors, outs, strict=True)
        ]
