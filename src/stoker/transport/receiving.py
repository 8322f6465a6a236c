"""Recycled private memory for batches that come from another machine. Runs in the trainer.

What arrives is read-only and lies in a store of fixed size, so it is copied out at once.
"""

from collections import deque
from typing import Any

import numpy as np

from stoker.transport.buffers import size_class
from stoker.transport.codec import Parcel, aligned_bytes, buffers_of, thaw

Bytes = np.ndarray[Any, Any]

_MOST_IDLE = 16


class _Lease:
    """Every view of a batch refers to this, so its block comes free only with the last of them."""

    def __init__(self, block: Bytes, size: int, idle: deque[Bytes]) -> None:
        self.__array_interface__ = block[:size].__array_interface__
        self._block, self._idle = block, idle

    def __del__(self) -> None:
        self._idle.append(self._block)


class Landing:
    """Keeps a few blocks warm, because fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._idle: deque[Bytes] = deque(maxlen=_MOST_IDLE)  # leases append from any thread

    def copy(self, source: Bytes) -> Bytes:
        memory = np.asarray(_Lease(self._take(len(source)), len(source), self._idle))
        memory[:] = source
        return memory

    def _take(self, size: int) -> Bytes:
        wanted = size_class(size)
        for _ in range(len(self._idle)):
            block = self._idle.pop()
            if size <= len(block) <= 2 * wanted:
                return block
            self._idle.appendleft(block)
        return aligned_bytes(wanted)

    def close(self) -> None:
        """Free the idle blocks. Leased ones go when the last lease has ended."""
        self._idle.clear()
        self._idle = deque(maxlen=0)


class Landed:
    """One remote worker's batches, between their arrival and the engine's look at them."""

    def __init__(self) -> None:
        self._memory: dict[int, dict[int, Bytes]] = {}

    def add(self, parcel: Parcel, memory: dict[int, Bytes]) -> None:
        # Not by buffer number: the worker may have filled the same buffer again already.
        if buffers_of(parcel):
            self._memory[id(parcel)] = memory

    def hold(self, parcel: Parcel, at_once: int = 0) -> dict[int, Bytes]:
        return self._memory.pop(id(parcel), {})

    def open(self, parcel: Parcel, held: dict[int, Bytes]) -> Any:
        return thaw(parcel, {buffer: held.pop(buffer) for buffer in [*held]})

    def discard(self, parcel: Parcel) -> None:
        self.hold(parcel)
