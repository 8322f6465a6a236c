"""Letting a collate grow samples that are already in shared buffers. Runs in a worker.

torch has no way to make a resizable storage over foreign memory. So for as long as the collate
runs, a resize that fails on such a sample is repeated on a copy of its memory.
"""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

_METHODS = ("resize_", "resize_as_")


def _on_a_copy(method: Callable[..., Any], addresses: Container[int]) -> Callable[..., Any]:
    def resize(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return method(tensor, *args, **kwargs)
        form = tensor.storage_offset(), tensor.shape, tensor.stride()
        try:
            return method(tensor, *args, **kwargs)
        except RuntimeError:
            if tensor.untyped_storage().data_ptr() not in addresses:
                raise
        return method(tensor.set_(tensor.untyped_storage().clone(), *form), *args, **kwargs)

    return resize


@contextlib.contextmanager
def resizable(addresses: Container[int]) -> Iterator[None]:
    """For the storages that start at those addresses."""
    before = {name: vars(torch.Tensor).get(name) for name in _METHODS}
    for name in _METHODS:
        setattr(torch.Tensor, name, _on_a_copy(getattr(torch.Tensor, name), addresses))
    try:
        yield
    finally:
        for name, method in before.items():
            delattr(torch.Tensor, name) if method is None else setattr(torch.Tensor, name, method)
