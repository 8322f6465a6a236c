"""The `Tensor` entry of torch's collate registry, as stoker has it. Any process."""

import copy
import ctypes
from typing import Any

import torch

from stoker import torch_internals
from stoker.fetch.rows import LEAST_BYTES, Allocator, Rows
from stoker.transport.tensors import is_flat, is_plain


class Stacker:
    """Stacks contiguously, straight into a shared buffer where there is one.

    Mixed dtypes are cast to the first sample's, as in torch's workers, or with `promotes` promoted,
    as in torch's trainer.
    """

    def __init__(self, allocate: Allocator, *, promotes: bool) -> None:
        self.allocate, self._promotes = allocate, promotes
        self.rows: Rows | None = None
        """Those of the batch that is being collated."""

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
        """A worker that starts workers of its own passes on torch's entry."""
        return copy.copy, (torch_internals.collate_tensors,)

    def __call__(self, batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
        if self.rows is not None and (stacked := self.rows.stacked(batch)) is not None:
            return stacked
        first = batch[0]
        if not is_plain(first):
            return torch_internals.collate_tensors(batch, collate_fn_map=collate_fn_map)
        if self._promotes and (
            type(first) is not torch.Tensor
            or first.requires_grad
            or len({sample.dtype for sample in batch}) > 1
        ):
            return torch.stack(batch).contiguous()
        shape = (len(batch), *first.shape)
        out = self.allocate(shape, first.dtype)
        if out is None:
            out = first.new_empty(shape)
        elif type(first) is not torch.Tensor:
            # The subclass decides what `new` returns, and with it the type of the batch.
            out = first.new(out.untyped_storage()).resize_(shape)
        elif (size := first.nbytes) >= LEAST_BYTES and all(_is_like(x, first) for x in batch):
            for at, sample in enumerate(batch):
                ctypes.memmove(out.data_ptr() + at * size, sample.data_ptr(), size)
            return out
        return torch.stack(batch, out=out)


def _is_like(sample: Any, first: torch.Tensor) -> bool:
    plain = type(sample) is torch.Tensor and is_plain(sample) and is_flat(sample)
    return plain and sample.dtype == first.dtype and sample.shape == first.shape
