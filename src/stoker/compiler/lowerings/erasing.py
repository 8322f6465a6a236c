"""Lowerings of writes to a rectangle of an image's tensor, as in random erasing. Any process."""

from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.graph.rendering import Patch
from stoker.compiler.lazy.operators import OPERATORS
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, is_pending, materialise
from stoker.compiler.lowerings.tensors import LazyTensor, bits_of

_BOUNDS = {int, np.int32, np.int64, type(None)}
_MAX_PATCHES = 64
_GUARD: Any = OPERATORS["setitem"].guard


def _is_range(part: Any) -> bool:
    if type(part) is not slice:
        return part is Ellipsis
    return part.step is None and type(part.start) in _BOUNDS and type(part.stop) in _BOUNDS


def _patch(tensor: Any, index: Any, value: Any) -> Patch | None:
    """Return the patch for `tensor[index] = value`, unless that could fail or warn."""
    if type(index) is not tuple or not all(map(_is_range, index)) or torch_internals.has_modes():
        return None
    if type(value) in (int, float):
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        if not (abs(value) < 1e6 if is_wide else type(value) is int and 0 <= value <= 127):
            return None
        value = torch.tensor(value, dtype=tensor.dtype)
    if type(value) is not torch.Tensor or not torch_internals.is_plain(value):
        return None
    if value.dtype is not tensor.dtype or value.requires_grad or value.is_neg():
        return None
    bits = bits_of(value.clone())
    try:
        np.broadcast_to(bits, np.broadcast_to(0, tensor.shape)[index].shape)
    except (ValueError, IndexError):
        return None
    return (index, bits) if len(tensor.patches) < _MAX_PATCHES else None


def assign(_run: LazyRun, _function: Any, tensor: Any, index: Any, value: Any) -> Prepared | None:
    if not is_pending(tensor, LazyTensor) or not _GUARD.holds():
        return None
    patch = _patch(tensor, index, materialise(value))  # which may be the tensor itself
    if patch is None or not (is_pending(tensor) and tensor.is_writable):
        return None
    tensor.patches += (patch,)
    return given(None)


def erase(
    run: LazyRun,
    function: Any,
    tensor: Any,
    i: Any,
    j: Any,
    h: Any,
    w: Any,
    v: Any,
    inplace: Any = False,
) -> Prepared | None:
    if not is_pending(tensor, LazyTensor) or {*map(type, (i, j, h, w))} != {int}:
        return None
    # In place, v2 returns another object over the memory of a subclass.
    if inplace is not False and (inplace is not True or tensor.kind is not torch.Tensor):
        return None
    result = tensor if inplace else LazyTensor(run, tensor.image, tensor.probe)
    result.patches = tensor.patches
    index = ..., slice(i, i + h), slice(j, j + w)
    return assign(run, function, result, index, v) and given(result)
