"""Proxies for the results of traced calls. Any process.

No code but traced calls can reach a tracked memory, so its key says what it holds. Materialising
any proxy of it ends that: the memory is offered to the cache, and all its proxies get their values.
"""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker.compiler.lazy.values import Proxy
from stoker.compiler.memo import records, results
from stoker.compiler.memo.calls import Call, Objects, object_of

if TYPE_CHECKING:
    from stoker.compiler.memo.keeping import Librarian

_ARRAY_FIELDS = frozenset({"shape", "ndim", "dtype"})
_FIELDS = {np.ndarray: _ARRAY_FIELDS, torch.Tensor: _ARRAY_FIELDS | {"device"}}


class Memory:
    """A root and its views."""

    is_read_only = False
    """Whether it has a view that may really be a copy, which a later write would not reach."""

    def __init__(self, root: Call, librarian: "Librarian", objects: Objects | None) -> None:
        self.root = self.version = root
        self.objects = objects
        """The objects at this version, or None while they are deferred."""
        self.proxies: list[weakref.ref[Tracked]] = []
        self.librarian = librarian

    def object_of(self, value: Call) -> Any:
        if self.objects is None:
            self.objects = self.librarian.fetch(self.root, self.version)
        return self.objects[value] if value in self.objects else object_of(value, self.objects)

    def has_live_array(self) -> bool:
        return any(
            (x := reference()) is not None and x.kind in _FIELDS for reference in self.proxies
        )

    def live_objects(self) -> "list[tuple[Tracked, Any]]":
        """Return each proxy that still exists, with its object."""
        live = [proxy for reference in self.proxies if (proxy := reference()) is not None]
        return [(proxy, self.object_of(proxy.call)) for proxy in live]

    def release(self, *, is_keyed: bool = True) -> None:
        """Materialise each proxy. `is_keyed` says that the memory still holds what its key says."""
        whole = self.object_of(self.root)
        if is_keyed and not (self.version.is_stored or self.root.is_handle):
            self.librarian.store(self.version, whole)
        for proxy, value in self.live_objects():
            proxy.value = value
        self.objects, self.proxies = None, []


class Tracked(Proxy):
    """Presents the result of a call, or a view of it."""

    device = torch.device("cpu")

    def __init__(self, memory: Memory, call: Call, kind: type) -> None:
        self.memory, self.call, self.kind = memory, call, kind
        memory.proxies.append(weakref.ref(self))

    @property
    def fields(self) -> frozenset[str]:  # type: ignore[override]
        return _FIELDS.get(self.kind, frozenset())

    @property
    def shape(self) -> Any:
        """The shape of an array or a tensor. That of a container has only its length."""
        return (torch.Size if self.kind is torch.Tensor else tuple)(self.call.entry[results.SHAPE])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        name = self.call.entry[results.DTYPE]
        return getattr(torch, name) if self.kind is torch.Tensor else np.dtype(name)

    def length(self) -> int | None:
        return self.shape[0] if self.shape else None

    @property
    def is_in_record(self) -> bool:
        """Whether it is a big contiguous tensor that is still to be fetched."""
        return self.call.entry[results.OFFSET] is not None and self.memory.objects is None

    def read_into(self, row: torch.Tensor) -> bool:
        """Fill a contiguous tensor of the same spec, and return whether there was a record."""
        memory, target = self.memory, records.bytes_at(row.data_ptr(), row.nbytes, row)
        return memory.librarian.read_into(memory.version, self.call.entry[results.OFFSET], target)

    def compute(self) -> Any:
        self.memory.release()
        return self.value
