"""Reading lists of Python's numbers several times as fast as `torch.tensor` does. Any process."""

import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

_CODES = {int: "q", float: "d", bool: "?"}
_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_}


def numbers_in(items: Sequence[Any]) -> np.ndarray[Any, Any] | None:
    """Return the items as an array, if all are of class `int`, or all `float`, or all `bool`."""
    kind = type(items[0]) if items else None
    if kind not in _CODES or operator.countOf(map(type, items), kind) != len(items):
        return None
    numbers: np.ndarray[Any, Any] = np.empty(len(items), _DTYPES[kind])
    try:
        struct.Struct(f"{len(items)}{_CODES[kind]}").pack_into(numbers.data, 0, *items)
    except struct.error:  # an integer needs more than 64 bits
        return None
    return numbers
