"""Roughly how many bytes a sample or an attribute holds. Any process."""

import itertools
import sys
from typing import Any

import numpy as np
import torch

from stoker.introspect import walk

_SAMPLED = 16


def weigh(value: Any, depth: int = 6) -> int:
    """A long container is judged by its first items."""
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
