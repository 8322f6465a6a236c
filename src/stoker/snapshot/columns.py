"""Marks for a long list of arrays, tensors or rows, with no Python call for each. Any process."""

import marshal
import operator
from typing import Any

import numpy as np
import torch
import xxhash

from stoker.transport.memory import bytes_at

LOOK_UP_BYTES = 256 << 20  # from this size on, it pays to ask whether the memory is a file
_DTYPE, _BASE, _SIZE, _SHAPE = map(operator.attrgetter, ("dtype", "base", "nbytes", "shape"))
_MAKE = operator.attrgetter("is_cpu", "layout", "is_nested", "is_quantized")
_MOST_COLUMNS = 16


def columns_of(rows: list[Any], kind: type) -> dict[Any, list[Any]] | None:
    """By key, if they are short rows of one form, such as (image, label) pairs."""
    keys: Any
    if kind not in (tuple, list, dict) or not 0 < len(rows[0]) <= _MOST_COLUMNS:
        return None
    if kind is dict:
        keys, *others = set(map(tuple, rows))
        if others or set(map(type, keys)) != {str}:
            return None
    elif len(set(map(len, rows))) == 1:
        keys = range(len(rows[0]))
    else:
        return None
    return {key: list(map(operator.itemgetter(key), rows)) for key in keys}


def arrays_mark(items: list[Any]) -> object:
    """For arrays of one dtype in memory, such as token sequences. Otherwise None."""
    dtypes, owners = set(map(_DTYPE, items)), {id(base): base for base in map(_BASE, items)}
    if len(dtypes) > 1 or items[0].dtype.hasobject or max(map(_SIZE, items)) >= LOOK_UP_BYTES:
        return None
    if any(isinstance(x, np.ndarray) and memmap_under(x) is not None for x in owners.values()):
        return None
    try:
        contents = b"".join(map(xxhash.xxh3_128_digest, items))
    except (BufferError, TypeError, ValueError):  # one has gaps, or a dtype that no buffer has
        return None
    shapes = marshal.dumps(list(map(_SHAPE, items)), 2)
    return items[0].dtype, xxhash.xxh3_128_intdigest(contents + shapes)


def tensors_mark(items: list[Any]) -> object:
    """The same for contiguous tensors in this process's own memory."""
    dtypes, tensor = set(map(_DTYPE, items)), torch.Tensor
    if len(dtypes) > 1 or set(map(_MAKE, items)) != {(True, torch.strided, False, False)}:
        return None
    sizes, starts = list(map(_SIZE, items)), list(map(tensor.data_ptr, items))
    if (
        max(sizes) >= LOOK_UP_BYTES
        or not all(map(tensor.is_contiguous, items))
        or any(map(tensor.is_conj, items))
        or any(map(torch.UntypedStorage.is_shared, map(tensor.untyped_storage, items)))
    ):
        return None
    memory = bytes_at(1, max(starts) + max(sizes))  # only its slices are read
    digest = xxhash.xxh3_128_digest
    contents = [digest(memory[at - 1 : at - 1 + n]) for at, n in zip(starts, sizes, strict=True)]
    shapes = marshal.dumps(list(map(tuple, map(_SHAPE, items))), 2)
    return items[0].dtype, xxhash.xxh3_128_intdigest(b"".join(contents) + shapes)


def memmap_under(array: Any) -> np.memmap[Any, Any] | None:
    """The memmap whose file holds this array's values, if one does."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    mapped = isinstance(array, np.memmap) and array.base is not None and array.mode != "c"
    return array if mapped else None
