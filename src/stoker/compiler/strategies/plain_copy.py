"""torch's own datasets, which run none of the user's code. Any process.

Workers have a dataset as it was at `iter()`, so the trainer gathers from a copy.
"""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from torch.utils.data import StackDataset, Subset

from stoker import torch_internals
from stoker.compiler.errors import Unsupported
from stoker.compiler.strategies.snapshot import FrozenLookup
from stoker.fetch.spec import FetchSpec, look_through
from stoker.introspect.ownership import Ownership

_INDICES = list, tuple, range, np.ndarray, torch.Tensor


def reads_one_by_one(dataset: Any) -> bool:
    """Whether each `__getitems__` in a dataset is torch's own, which agrees with `__getitem__`."""
    if (kind := type(dataset)) is not Subset and kind is not StackDataset:
        return not getattr(dataset, "__getitems__", None)
    parts: Any = [dataset.dataset] if kind is Subset else dataset.datasets
    is_torchs = torch_internals.is_unpatched(kind) and "__getitems__" not in vars(dataset)
    return is_torchs and all(
        map(reads_one_by_one, parts.values() if type(parts) is dict else parts)
    )


def copy_table(spec: FetchSpec, room: int, ownership: Ownership) -> FetchSpec | None:
    """Return the spec with a copy of its gathered dataset, or None if that cannot be made."""
    table, subsets = look_through(spec.dataset)
    copied, lookup = copy.copy(table), FrozenLookup(room, ownership)
    try:
        copied.tensors = tuple(map(lookup.column, table.tensors))
        for subset in reversed(subsets):
            copied = Subset(copied, lookup.root(subset.indices))
            if type(copied.indices) not in _INDICES or not lookup.is_frozen(copied.indices):
                return None
    except Unsupported:
        return None
    is_plain = torch_internals.has_unpatched_collate()
    return dataclasses.replace(spec, dataset=copied, threads=1) if is_plain else None
