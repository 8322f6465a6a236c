"""Determines whether a worker has its own copy of an array's memory. Any process."""

import bisect
import functools
from typing import Any, Literal

import numpy as np
import torch

from stoker.introspect.columns import memmap_under
from stoker.system import host
from stoker.system.libc import Region

Sharing = Literal["private", "shared"] | None
"""A worker's view of memory: a copy from `iter()`, the memory itself, or None for unknown."""


class Ownership:
    """Classifies the memory of arrays and CPU tensors, for workers that are forked or spawned."""

    def __init__(self, *, forked: bool) -> None:
        self.forked = forked

    def sharing(self, value: np.ndarray[Any, Any] | torch.Tensor) -> Sharing:
        """Return "private" only if the library allocated the memory, or the system says so.

        Memory maps and torch's shared tensors are "shared", since every start method shares them.
        A spawned worker is sent a copy of everything else.
        """
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            is_owner = storage.resizable()
            if storage.is_shared():  # also true of a file that is mapped copy-on-write
                is_proved = is_owner or not self.forked or self.of_mapping(value) == "shared"
                return "shared" if is_proved else None
        elif memmap_under(value) is not None:
            return "shared"
        else:
            root = value
            while isinstance(root.base, np.ndarray):
                root = root.base
            is_owner = root.flags.owndata
        if is_owner or not self.forked or not value.nbytes or self.of_mapping(value) == "private":
            return "private"
        return None

    def of_mapping(self, value: np.ndarray[Any, Any] | torch.Tensor) -> Sharing:
        """Return how a fork treats the mapping that holds the value.

        A private map of a file is neither kind, since it still sees writes to the file.
        """
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data
        at = bisect.bisect(self._regions, address, key=lambda region: region.start)
        if not at or address >= (region := self._regions[at - 1]).end:
            return None
        if region.access.endswith("s"):
            return "shared"
        return None if region.is_file else "private"

    @functools.cached_property
    def _regions(self) -> list[Region]:
        """The memory mappings of this process. Only Linux lists them."""
        return getattr(host, "regions", list)()
