"""Tensors and arrays over memory that stoker provides. Any process."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage, an offset, a shape and strides say all there is about its values."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_quantized
    )


def storage_over(memory: Any, offset: int, size: int) -> torch.UntypedStorage:
    """A storage of exactly `size` bytes, or `torch.save` would write the whole buffer."""
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def tensor_over(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int] = (),
    requires_grad: bool = False,
) -> torch.Tensor:
    """A tensor that is not a view, since a view refuses `detach_()`."""
    tensor = torch.empty(0, dtype=dtype, device=CPU).set_(storage, offset, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


def array_over(
    storage: torch.UntypedStorage, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool
) -> np.ndarray[Any, Any]:
    flat = tensor_over(storage, torch.uint8, 0, (storage.nbytes(),)).numpy()
    return np.ndarray(shape, dtype, flat, order="F" if fortran else "C")
