"""The functions of NumPy and torch that may be deferred on floats made from bytes. Any process."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.compiler.lazy.operators import OPERATORS
from stoker.compiler.lowerings import mapping
from stoker.compiler.registry import add_lowering

_add = functools.partial(add_lowering, role="tabulate")

_add(np, "array asarray", mapping.to_array)
_add(np, "ascontiguousarray", mapping.to_contiguous)
_add(np, "transpose moveaxis", mapping.onward)
_add(np, "flip fliplr flipud", mapping.flip)
_add(np.ndarray, "astype", mapping.convert)
_add(np.ndarray, "copy", mapping.to_contiguous)
_add(np.ndarray, "transpose swapaxes", mapping.onward)

_add(torch, "from_numpy", mapping.onward)
_add(torch, "as_tensor tensor", mapping.from_array)
_add(Tensor, "float double to type", mapping.convert)
_add(Tensor, "add sub mul div add_ sub_ mul_ div_", mapping.arithmetic)
_add(Tensor, "clone contiguous permute transpose movedim", mapping.onward)
_add(Tensor, "size", mapping.size)
_add(Tensor, "flip", mapping.flip)
_add(torch, "flip", mapping.flip)
_add(torch.nn.Module, "__call__", mapping.call_module)


def _add_operators(names: str, lower: Any) -> None:
    for name in names.split():
        guard: Any = OPERATORS[name].guard
        OPERATORS[name].tabulate = functools.partial(_if_unpatched, guard, lower)


def _if_unpatched(guard: Any, lower: Any, *arguments: Any) -> Any:
    return lower(*arguments) if guard.holds() else None


_add_operators("add sub mul truediv iadd isub imul itruediv", mapping.arithmetic)
_add_operators("getitem", mapping.index)
