"""Datasets that are proved to give in the trainer what workers would give. Runs in the trainer.

They are torch's own classes, and plain containers of tensors, under the default collate. None of
the user's code runs, nothing is drawn, and each batch is new memory. What is left to imitate is
that workers have the dataset as it was at `iter()`, so the trainer reads a copy.
"""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, default_collate

from stoker import torch_internals
from stoker.compiler.strategies.gather import Columns
from stoker.fetch.spec import FetchSpec
from stoker.introspect.ownership import Ownership
from stoker.torch_internals import is_dense

MAX_BYTES = 256 << 20
"""Copying more would delay an epoch by longer than starting workers does."""

_OBJECT_BYTES = 1000  # what could be copied in the time that one object takes
_ATOMS = {bool, int, float, str, bytes, range}
_PARTS = {
    TensorDataset: ["tensors"],
    Subset: ["dataset", "indices"],
    ConcatDataset: ["datasets", "cumulative_sizes"],
    StackDataset: ["datasets"],
}


class _NotPlain(Exception):
    pass


class _PlainCopier:
    """Copies a plain dataset. Without `copies` it only inspects, and samples a long list."""

    def __init__(self, room: int, ownership: Ownership, *, copies: bool) -> None:
        self._room, self._ownership, self._copies = room, ownership, copies
        self._seen: dict[int, Any] = {}

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise _NotPlain

    def dataset(self, value: Any) -> Any:
        kind = type(value)
        if kind not in _PARTS and not isinstance(value, Columns):
            return self._data(value)
        names = _PARTS.get(kind, ["tensors"])
        replaced = any(name in vars(value) for name in ("__getitem__", "__getitems__"))
        if replaced or not torch_internals.is_unpatched(kind if kind in _PARTS else TensorDataset):
            raise _NotPlain
        copied = copy.copy(value)
        for name in names:
            part = vars(value)[name]
            if name == "datasets":
                vars(copied)[name] = self._each(part, self.dataset)
            else:
                vars(copied)[name] = self.dataset(part) if name == "dataset" else self._data(part)
        return copied

    def _each(self, container: Any, function: Any) -> Any:
        kind = type(container)
        if kind is dict and set(map(type, container)) <= _ATOMS:
            return dict(zip(container, self._each([*container.values()], function), strict=True))
        if kind is not list and kind is not tuple:
            raise _NotPlain
        if not self._copies and len(container) > 64:
            before = self._room
            function(container[0])
            self._take((before - self._room + 8) * len(container))
            return container
        items = list(container)
        self._take(8 * len(items))
        return kind(items if set(map(type, items)) <= _ATOMS else map(function, items))

    def _data(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS or (
            kind.__module__ == "numpy" and isinstance(value, (np.number, np.bool_))
        ):
            return value
        if (seen := self._seen.get(id(value))) is None:
            self._take(_OBJECT_BYTES)
            if kind is torch.Tensor:
                copied: Any = self._tensor(value)
            else:
                copied = self._array(value) if kind is np.ndarray else self._each(value, self._data)
            seen = self._seen[id(value)] = copied, value
        return seen[0]

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor) or tensor.requires_grad:
            raise _NotPlain
        if not tensor.is_cpu or self._is_shared(tensor, tensor.is_contiguous()):
            return tensor
        self._take(tensor.nbytes)
        return tensor.clone(memory_format=torch.contiguous_format) if self._copies else tensor

    def _array(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        # The collate refuses negative strides, and a copy would hide them.
        if array.dtype.kind not in "biufc" or min(array.strides, default=0) < 0:
            raise _NotPlain
        if self._is_shared(array, array.flags.c_contiguous):
            return array
        self._take(array.nbytes)
        return array.copy() if self._copies else array

    def _is_shared(self, value: Any, is_contiguous: bool) -> bool:
        """Whether workers would share its memory, so that the trainer reads it in place too."""
        sharing = self._ownership.sharing(value)
        # Rows with gaps would stack with other strides than a worker gives them.
        if sharing is None or (sharing == "shared" and not is_contiguous):
            raise _NotPlain
        return sharing == "shared"


def _copied(spec: FetchSpec, room: int, ownership: Ownership, *, copies: bool) -> FetchSpec | None:
    if (
        spec.batched
        and spec.collate_fn is default_collate
        and torch_internals.has_unpatched_collate()
    ):
        try:
            dataset = _PlainCopier(room, ownership, copies=copies).dataset(spec.dataset)
        except (_NotPlain, KeyError, RecursionError):
            return None
        return dataclasses.replace(spec, dataset=dataset, threads=1)
    return None


def reads_one_by_one(dataset: Any) -> bool:
    """Whether each `__getitems__` in a dataset is torch's own, which agrees with `__getitem__`."""
    if (kind := type(dataset)) is not Subset and kind is not StackDataset:
        return not getattr(dataset, "__getitems__", None)
    parts: Any = [dataset.dataset] if kind is Subset else dataset.datasets
    is_torchs = torch_internals.is_unpatched(kind) and "__getitems__" not in vars(dataset)
    return is_torchs and all(
        map(reads_one_by_one, parts.values() if type(parts) is dict else parts)
    )


def looks_provable(spec: FetchSpec) -> bool:
    """Guess quickly whether `private_copy` would succeed."""
    return _copied(spec, MAX_BYTES, Ownership(forked=False), copies=False) is not None


def private_copy(spec: FetchSpec, room: int, ownership: Ownership) -> FetchSpec | None:
    """Return the spec with a copy of its dataset, if that is plain and small enough."""
    return _copied(spec, min(MAX_BYTES, room), ownership, copies=True)
