"""Estimates how many bytes a sample or an attribute holds. Any process."""

import itertools
import sys
from typing import Any

import numpy as np
import torch

from stoker.introspect import walk
from stoker.introspect.columns import is_pandas

_SAMPLED = 16
_LONG = 10_000


def weigh(value: Any, depth: int = 6) -> int:
    """Estimate a value's size in bytes. A long container is judged by its first items."""
    if isinstance(value, np.ndarray) or (
        isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    ):
        return int(value.nbytes)
    size = sys.getsizeof(value, 0)
    if depth:
        size += sum(weigh(part, depth - 1) for part in walk.attributes(value).values())
        if (base := walk.container_type(value)) is not None and (length := base.__len__(value)):
            items = dict.items(value) if base is dict else base.__iter__(value)
            some = [weigh(item, depth - 1) for item in itertools.islice(items, _SAMPLED)]
            size += sum(some) * length // len(some)
    return size


def holds_objects(dtype: Any) -> bool:
    """Return whether a pandas column of that dtype has a Python object for each cell."""
    is_text = str(getattr(dtype, "storage", "")) == "python"
    return is_text or (isinstance(dtype, np.dtype) and dtype.hasobject)


def _objects_in(value: Any) -> int:
    if (base := walk.container_type(value)) is not None:
        return weigh(value) if base.__len__(value) >= _LONG else 0
    if not (is_pandas(type(value)) and hasattr(type(value), "iloc")) or len(value) < _LONG:
        return 0
    first = value.iloc[:_SAMPLED]
    columns = [first] if first.ndim == 1 else [column for _, column in first.items()]
    cells = [cell for column in columns if holds_objects(column.dtype) for cell in column]
    return sum(map(weigh, cells)) * len(value) // _SAMPLED


def biggest_collection(dataset: Any) -> tuple[str, int] | None:
    """Return the path and size of the list or frame that a worker would copy most of."""
    sizes = [(walk.spell(path), _objects_in(x)) for path, x in walk.walk({"dataset": dataset})]
    return max((pair for pair in sizes if pair[1]), key=lambda pair: pair[1], default=None)
