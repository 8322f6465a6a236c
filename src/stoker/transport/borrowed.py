"""One worker's buffers, as the trainer sees them. Runs in the trainer."""

import functools
from collections import deque
from typing import Any

import torch

from stoker.system import forks
from stoker.system.memory import SharedMemory
from stoker.transport.buffers import NewBuffer, Returned, room_for_batch
from stoker.transport.codec import SerializedBatch, buffers_of, deserialize
from stoker.transport.tensors import CPU, lease

MOST_LEASES = 20_000
"""Linux allows a process 65,530 mappings. Past this many, kept batches are copied to the heap."""

_SPARE_BATCHES = 4
_leased: set[int] = set()  # addresses, over all workers


class MappedBuffers:
    def __init__(self) -> None:
        self._mappings: dict[int, SharedMemory] = {}
        # Finalizers append to these from any thread, and at any point of `returns()`.
        self._reusable: deque[int] = deque()
        self._retired: deque[int] = deque()
        self._most_spare = 0
        forks.register(self)

    def add(self, new: NewBuffer) -> None:
        with room_for_batch(new.size):
            self._mappings[new.buffer] = SharedMemory(new.file, new.size)
        new.file.close()

    def drop(self, buffer: int) -> None:
        del self._mappings[buffer]

    def hold(self, batch: SerializedBatch, at_once: int = 0) -> dict[int, SharedMemory]:
        """The batch's buffers, which then outlast their worker until the batch's turn."""
        held = {buffer: self._mappings[buffer] for buffer in buffers_of(batch)}
        self._most_spare = max(self._most_spare, (_SPARE_BATCHES + at_once) * len(held))
        return held

    def open(self, batch: SerializedBatch, held: dict[int, SharedMemory]) -> Any:
        """Each buffer goes back when the last view of it has gone."""
        return deserialize(batch, self.lease(held), shared=True)

    def lease(self, held: dict[int, SharedMemory]) -> dict[int, Any]:
        return {buffer: self._memory(buffer, held.pop(buffer)) for buffer in [*held]}

    def discard(self, batch: SerializedBatch) -> None:
        self._reusable.extend(buffers_of(batch))

    def _memory(self, buffer: int, mapping: SharedMemory) -> Any:
        if len(_leased) >= MOST_LEASES:
            copy = torch.empty(mapping.size, dtype=torch.uint8, device=CPU).numpy()
            copy.data[:] = mapping.view
            self._reusable.append(buffer)
            return copy
        _leased.add(mapping.address)
        return lease(
            mapping, functools.partial(self._release, buffer, mapping.address, forks.count)
        )

    def _release(self, buffer: int, address: int, forks_before: int) -> None:
        if _leased is None:  # the interpreter is shutting down
            return
        _leased.discard(address)
        if forks.count != forks_before:
            # A child forked meanwhile shares these pages and may still be reading the batch.
            self._mappings.pop(buffer, None)
            self._retired.append(buffer)
        elif len(self._reusable) < self._most_spare:
            self._reusable.append(buffer)
        elif (mapping := self._mappings.pop(buffer, None)) is not None:
            # Many kept batches are being dropped, and the next message may be an epoch away.
            mapping.discard_pages()
            self._retired.append(buffer)

    def returns(self) -> Returned | None:
        reusable, retired = self._reusable, self._retired
        if not reusable and not retired:
            return None
        return Returned(
            [reusable.popleft() for _ in range(len(reusable))],
            [retired.popleft() for _ in range(len(retired))],
        )

    def close(self) -> None:
        """Unmap what is idle. A leased buffer lasts as long as its lease."""
        self._mappings.clear()

    disown = close
