"""Tensors and arrays over memory that stoker provides. Any process.

Each tensor has a storage of exactly its own size, or `torch.save` would write the whole buffer. No
tensor is a view, since a view refuses `detach_()`.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.system.memory import SharedMemory
from stoker.torch_internals import is_flat, is_plain

CPU = torch.device("cpu")

Layout = tuple[str, tuple[int, ...], tuple[int, ...], int | None, bool]
"""A tensor's dtype, shape, strides, storage offset and `requires_grad`.

The offset is None for a "common" tensor: a contiguous one that fills its storage and needs no
gradient.
"""

_DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
_NAMES = {kind: name for name, kind in _DTYPES.items()}
_IN_NUMPY = {
    f"torch.{name}": np.dtype(name)
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}


class _Lease:
    def __init__(self, interface: object, owner: object, on_end: Callable[[], object] | None):
        self.__array_interface__, self._owner, self._on_end = interface, owner, on_end

    def __del__(self) -> None:
        if self._on_end is not None:
            self._on_end()


def lease_at(
    address: int, size: int, owner: object, on_end: Callable[[], object] | None = None
) -> np.ndarray[Any, Any]:
    """Return memory as a byte array. `owner` stays alive until the last view of it is dropped.

    Storages made from the array refer to it, and slices, NumPy views, DLPack capsules and autograd
    all refer to their storage. `on_end` runs in whichever thread drops the last view.
    """
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(_Lease(interface, owner, on_end))


def lease(memory: SharedMemory, on_end: Callable[[], object] | None = None) -> np.ndarray[Any, Any]:
    return lease_at(memory.address, memory.size, memory, on_end)


def layout_of(tensor: torch.Tensor, offset: int, storage_size: int, grad: bool) -> Layout:
    common = tensor.nbytes == storage_size != 0 and not grad and tensor.is_contiguous()
    return _NAMES[tensor.dtype], (*tensor.shape,), tensor.stride(), None if common else offset, grad


def common_layout(tensor: torch.Tensor) -> Layout | None:
    if (
        is_plain(tensor)
        and is_flat(tensor)
        and tensor.untyped_storage().nbytes() == tensor.nbytes != 0
    ):
        return _NAMES[tensor.dtype], (*tensor.shape,), tensor.stride(), None, False
    return None


def storage_over(memory: Any, offset: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def laid_out(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    name, shape, strides, offset, grad = layout
    tensor = torch.empty(0, dtype=_DTYPES[name], device=CPU)
    return tensor.set_(storage, offset or 0, shape, strides).requires_grad_(grad)


def filling(memory: Any, start: int, layout: Layout) -> torch.Tensor | None:
    """Return a common tensor over `memory` in one call into torch, or None for other layouts."""
    name, shape, strides, offset, _ = layout
    if offset is not None or (dtype := _IN_NUMPY.get(name)) is None:
        return None
    steps = [stride * dtype.itemsize for stride in strides]
    return torch.from_numpy(np.ndarray(shape, dtype, memory, start, steps))


def copied_from(data: bytes, layout: Layout) -> torch.Tensor | None:
    """Return a common tensor that holds a copy of `data`, or None for other layouts."""
    name, shape, strides, offset, _ = layout
    if offset is not None:
        return None
    tensor = torch.empty_strided(shape, strides, dtype=_DTYPES[name], device=CPU)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def contiguous_over(
    memory: Any, size: int, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    if (in_numpy := _IN_NUMPY.get(_NAMES[dtype])) is not None:
        return torch.from_numpy(np.ndarray(shape, in_numpy, memory))
    return torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize).resize_(shape)
