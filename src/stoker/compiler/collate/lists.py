"""Reading lists of Python's numbers several times as fast as `torch.tensor` does. Any process."""

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.torch_internals import has_modes

Array = np.ndarray[Any, Any]

_MIN_ITEMS = 64  # torch is as quick with fewer
_CODES = {int: "q", float: "d", bool: "?"}
_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_}
_INFERRED = {"i": torch.int64, "b": torch.bool}
_RANGES = {
    torch.uint8: (0, 255),
    torch.int16: (-(2**15), 2**15 - 1),
    torch.int32: (-(2**31), 2**31 - 1),
    torch.float32: (-(2**24), 2**24),
    torch.float64: (-(2**24), 2**24),
}
"""The bounds of some integers that each dtype holds exactly."""


def numbers_in(items: Sequence[Any]) -> Array | None:
    """Return the items as an array, if all are of class `int`, or all `float`, or all `bool`."""
    kind = type(items[0]) if items else None
    if kind not in _CODES or operator.countOf(map(type, items), kind) != len(items):
        return None
    numbers: Array = np.empty(len(items), _DTYPES[kind])
    try:
        struct.Struct(f"{len(items)}{_CODES[kind]}").pack_into(numbers.data, 0, *items)
    except struct.error:  # an integer needs more than 64 bits
        return None
    return numbers


def _array_of(data: Any) -> Array | None:
    """Return a long list of numbers, or a list of such lists of one length, as an array."""
    if type(data) is not list or not data:
        return None
    if type(data[0]) is not list:
        return numbers_in(data) if len(data) >= _MIN_ITEMS else None
    if len(data) * len(data[0]) < _MIN_ITEMS or set(map(type, data)) != {list}:
        return None
    if len(set(map(len, data))) > 1:
        return None
    numbers = numbers_in(functools.reduce(operator.iadd, data, []))
    return None if numbers is None else numbers.reshape(len(data), -1)


def _converts_exactly(numbers: Array, dtype: torch.dtype) -> bool:
    """Return whether a cast gives what torch stores for each number, with no error."""
    if numbers.dtype.kind == "f":
        return dtype in (torch.float32, torch.float64)
    if dtype is torch.int64 or dtype is torch.bool:
        return True
    low, high = _RANGES.get(dtype, (1, 0))
    return bool(low <= numbers.min() and numbers.max() <= high)


def tensor_from(data: Any, dtype: Any) -> torch.Tensor | None:
    """Return `torch.tensor(data, dtype=dtype)`, or None if that is left to torch."""
    if type(dtype) not in (torch.dtype, type(None)) or (numbers := _array_of(data)) is None:
        return None
    if dtype is None:
        dtype = _INFERRED.get(numbers.dtype.kind) or torch.get_default_dtype()
    if has_modes() or not _converts_exactly(numbers, dtype):
        return None
    return torch.from_numpy(numbers).to(dtype, copy=True, memory_format=torch.contiguous_format)
