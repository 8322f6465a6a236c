"""A batch of a `TensorDataset` by one `index_select` a tensor. Any process."""

import struct
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker import torch_internals
from stoker.fetch.job import Job
from stoker.fetch.stacking import Allocator, Stacker
from stoker.transport.tensors import is_plain


def look_through(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset inside any exact `Subset`s, and those subsets from the outside in."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets


def can_gather(job: Job) -> bool:
    dataset, _ = look_through(job.dataset)
    stack = torch_internals.collate_registry.get(torch.Tensor)
    return (
        job.batched
        and type(dataset) is TensorDataset
        and job.collate_fn is default_collate
        and (stack is torch_internals.collate_tensors or isinstance(stack, Stacker))
        and tuple not in torch_internals.collate_registry
        and all(map(_stacks_plainly, dataset.tensors))
    )


def _stacks_plainly(tensor: Any) -> bool:
    """Stacking the rows of anything else can give other strides, types or errors."""
    return (
        type(tensor) is torch.Tensor
        and is_plain(tensor)
        and not tensor.requires_grad
        and (tensor.dim() < 4 or tensor.is_contiguous())
    )


def gather(
    dataset: TensorDataset, indices: Any, allocate: Allocator | None
) -> list[torch.Tensor] | None:
    """The batch, or None if the indices are unusual or wrong: reading one by one then decides."""
    try:
        first = indices[0]
        if type(first) is not int and not isinstance(first, np.integer):
            return None
        rows = torch.frombuffer(
            bytearray(struct.pack(f"{len(indices)}q", *indices)), dtype=torch.int64
        )
        try:
            return [_select(tensor, rows, allocate) for tensor in dataset.tensors]
        except (IndexError, RuntimeError):
            wrapped = torch.where(rows < 0, rows + len(dataset), rows)
            return [_select(tensor, wrapped, allocate) for tensor in dataset.tensors]
    except (LookupError, RuntimeError, TypeError, struct.error):
        return None


def _select(tensor: torch.Tensor, rows: torch.Tensor, allocate: Allocator | None) -> torch.Tensor:
    if allocate is None:
        return tensor.index_select(0, rows)
    out = allocate((len(rows), *tensor.shape[1:]), tensor.dtype)
    return torch.index_select(tensor, 0, rows, out=out)
