"""A batch of a `TensorDataset` by one `index_select` a tensor. Any process."""

import struct
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from stoker.fetch.interface import Batch, Task, Traits
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.progress import Progress
from stoker.fetch.spec import FetchSpec, look_through
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.metrics import Meter, clock
from stoker.torch_internals import is_dense

TRAITS = Traits(stateless=True, draws_globally=False, thread_safe=True, vectorized=True)


class Columns(TensorDataset):
    """A table whose samples have a structure of their own, and that is gathered all the same."""

    def assemble(self, tensors: list[torch.Tensor]) -> Any:
        raise NotImplementedError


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


class GatherPipeline(MapPipeline):
    """What it cannot gather, it reads as the reference does. Nothing is drawn either way."""

    def __init__(self, spec: FetchSpec, progress: Progress, meter: Meter) -> None:
        super().__init__(spec, None, progress, meter)
        self._dataset, self._subsets = look_through(spec.dataset)
        self._off_cpu = not all(tensor.is_cpu for tensor in self._dataset.tensors)

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        started = clock()
        if (batch := self._gather(task.indices, allocator)) is None:
            return super().run(task, allocator)
        self._meter.count(clock() - started, len(task.indices), batches=1)
        return Batch(batch)

    def _gather(self, indices: Any, allocator: Allocator | None) -> Any:
        """None if the indices are unusual or wrong: reading them one by one then decides."""
        try:
            if (rows := self._rows(indices)) is None:
                return None
            try:
                return self._select(rows, allocator)
            except (IndexError, RuntimeError):
                return self._select(
                    torch.where(rows < 0, rows + len(self._dataset), rows), allocator
                )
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

    def _select(self, rows: torch.Tensor, allocator: Allocator | None) -> Any:
        selected = self._columns(rows, allocator)
        return self._dataset.assemble(selected) if isinstance(self._dataset, Columns) else selected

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
