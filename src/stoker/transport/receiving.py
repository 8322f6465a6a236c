"""Recycled private memory for batches that come from another machine. Runs in the trainer.

Received data is read-only and lies in an object store of fixed size, so it is copied out at once.
"""

import functools
from collections import deque
from typing import Any

import numpy as np

from stoker.transport.buffers import size_class
from stoker.transport.codec import SerializedBatch, aligned_bytes, buffers_of, deserialize
from stoker.transport.tensors import lease_at

Bytes = np.ndarray[Any, Any]

_MAX_IDLE = 16


class ReceiveBuffers:
    """Reuses a few blocks of memory, because faulting in fresh pages costs more than the copy."""

    def __init__(self) -> None:
        self._idle: deque[Bytes] = deque(maxlen=_MAX_IDLE)  # leases append from any thread

    def copy(self, source: Bytes) -> Bytes:
        block = self._take(len(source))
        on_end = functools.partial(self._idle.append, block)
        memory = lease_at(block.ctypes.data, len(source), block, on_end)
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
        """Free the idle blocks. Leased blocks are freed when their leases end."""
        self._idle.clear()
        self._idle = deque(maxlen=0)


class ReceivedMemory:
    """Holds one remote worker's batches from their arrival until the engine takes them."""

    def __init__(self) -> None:
        self._memory: dict[int, dict[int, Bytes]] = {}

    def add(self, batch: SerializedBatch, memory: dict[int, Bytes]) -> None:
        # Key by batch, not by buffer number, since the worker may have refilled the same buffer.
        if buffers_of(batch):
            self._memory[id(batch)] = memory

    def hold(self, batch: SerializedBatch, at_once: int = 0) -> dict[int, Bytes]:
        return self._memory.pop(id(batch), {})

    def open(self, batch: SerializedBatch, held: dict[int, Bytes]) -> Any:
        return deserialize(batch, {buffer: held.pop(buffer) for buffer in [*held]})

    def discard(self, batch: SerializedBatch) -> None:
        self.hold(batch)
