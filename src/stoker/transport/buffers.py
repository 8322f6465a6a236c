"""A worker's recycled shared buffers: its `BufferPool`, and the trainer's `MappedBuffers`.

A buffer is in one state at a time: free, leased to a tensor in the worker, or lent to the trainer.
"""

import ctypes
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from stoker.sizes import format_size
from stoker.system import forks, limits
from stoker.system.errors import explained
from stoker.system.memory import File, SharedMemory
from stoker.transport.channel import message
from stoker.transport.codec import (
    SMALL_BYTES,
    Blob,
    Place,
    Serialized,
    SerializedBatch,
    aligned,
    buffers_of,
    deserialize,
    release,
)
from stoker.transport.tensors import CPU, contiguous_over, lease

UNCACHED_BYTES = 1 << 20
"""A buffer of this size has left the processor's cache by the time it is reused."""

_MESSAGE_BYTES = 32 << 10  # a longer message could fill the socket and stall the worker
# smaller blobs share a buffer of about this size, so keeping one pins little
_BUNDLE_BYTES = 1 << 20
_ROOMY_BYTES = 8 << 20  # up to this size, a new buffer may be twice as large as needed
_CHECKED_BYTES = 256 << 20  # above this size, check free memory to avoid the OOM killer
# A buffer that has been unused for this many batches and this many seconds is freed.
_IDLE_BATCHES, _IDLE_SECONDS = 64, 2.0

MAX_LEASES = 20_000
"""Linux allows a process 65,530 mappings. Past this many, kept batches are copied to the heap."""

_SPARE_BATCHES = 4
_leased: set[int] = set()  # the addresses of leased buffers, over all workers


@message
class NewBuffer(NamedTuple):
    """Worker to trainer: map this buffer, which later batches will refer to."""

    buffer: int
    size: int
    file: File


@message
class DroppedBuffer(NamedTuple):
    """Worker to trainer: unmap this buffer, which no batch will refer to again."""

    buffer: int


@message
class Returned(NamedTuple):
    """Trainer to worker: the last view of each of these buffers has been dropped."""

    reusable: list[int]
    retired: list[int]
    """Buffers that must never be written again. The trainer has already unmapped them."""


def size_class(size: int) -> int:
    """Round up to one of four sizes for each doubling, so that ragged batches reuse buffers."""
    step = max(SMALL_BYTES, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step


def room_for_batch(size: int) -> AbstractContextManager[None]:
    return explained(
        f"get {format_size(size)} of shared memory for a batch",
        "Or keep fewer batches, or lower the batch size or prefetch_factor.",
    )


class BufferPool:
    """A worker's buffers. The pool grows as needed, so keeping batches never blocks a worker."""

    def __init__(self, tell: Callable[[NewBuffer | DroppedBuffer], None]) -> None:
        self._tell = tell
        self._thread = threading.get_ident()
        self._mappings: dict[int, SharedMemory] = {}
        self._free: dict[int, int] = {}  # buffer: the batch count when it was freed
        self._leased: dict[int, int] = {}  # address: buffer
        self._unleased: deque[int] = deque()  # addresses, from finalizers in any thread
        self._made = 0
        self._batches = self._trimmed_after = 0
        self._trimmed_at = time.monotonic()

    @property
    def has_idle(self) -> bool:
        return bool(self._free)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """Return a tensor that reaches the trainer without a copy, or None if that does not pay."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL_BYTES or threading.get_ident() != self._thread:
            return None
        self._collect()
        buffer = self._take(size)
        mapping = self._mappings[buffer]
        self._leased[mapping.address] = buffer
        memory = lease(mapping, functools.partial(self._unleased.append, mapping.address))
        return contiguous_over(memory, size, dtype, shape)

    def lend(self, serialized: Serialized) -> SerializedBatch:
        """Place every blob in a buffer or in the message, and return the batch to send.

        The caller must have dropped its references to the batch. `serialized` cannot be used again.
        """
        blobs = serialized.blobs
        places: dict[int, Place] = {}
        # Each buffer carries one blob. A second blob over the same bytes keeps the lease alive, and
        # so is copied.
        ours = {x.address: at for at, x in enumerate(blobs) if x.address in self._leased}.values()
        for at in ours:
            blobs[at] = blobs[at]._replace(owner=None)
        # Dropping those owners has ended each lease, unless the user's code kept the tensor. Such
        # code may write to it again, so a kept one is copied like any other blob.
        buffers = [self._leased[blobs[at].address] for at in ours]
        self._collect()
        for at, buffer in zip(ours, buffers, strict=True):
            if blobs[at].address not in self._leased:
                self._free.pop(buffer, None)
                places[at] = (buffer, 0, blobs[at].size)

        payload_at = len(blobs)
        if len(serialized.payload) < _MESSAGE_BYTES:
            places[payload_at] = serialized.payload
        else:
            blobs.append(Blob.of(serialized.payload))
        self._copy(blobs, places)
        blobs.clear()
        self._batches += 1
        if (
            self._batches % _IDLE_BATCHES == 0
            and time.monotonic() > self._trimmed_at + _IDLE_SECONDS
        ):
            self.trim(self._batches - self._trimmed_after)
            self._trimmed_after, self._trimmed_at = self._batches, time.monotonic()
        placed = [places[at] for at in range(payload_at)]
        return places[payload_at], placed, serialized.items, serialized.uses

    def _copy(self, blobs: list[Blob], places: dict[int, Place]) -> None:
        room, bundle, bundled = _MESSAGE_BYTES, [], 0
        for at, blob in enumerate(blobs):
            if at in places:
                continue
            if blob.size < SMALL_BYTES and blob.size <= room:
                places[at], room = blob.read(), room - blob.size
            elif blob.size >= _BUNDLE_BYTES:
                self._fill([(at, blob)], blob.size, places)
            else:
                bundle.append((at, blob))
                bundled += aligned(blob.size)
                if bundled >= _BUNDLE_BYTES:
                    self._fill(bundle, bundled, places)
                    bundle, bundled = [], 0
        if bundle:
            self._fill(bundle, bundled, places)

    def _fill(self, blobs: list[tuple[int, Blob]], size: int, places: dict[int, Place]) -> None:
        buffer, offset = self._take(size), 0
        start = self._mappings[buffer].address
        for at, blob in blobs:
            ctypes.memmove(start + offset, blob.address, blob.size)
            places[at] = (buffer, offset, blob.size)
            offset += aligned(blob.size)

    def _take(self, size: int) -> int:
        """Return a free buffer that wastes at most half its size, or else a new one.

        Small requests get the most recently used buffer, and large ones get the tightest fit.
        """
        wanted, mappings = size_class(size), self._mappings
        fitting = (x for x in reversed(self._free) if size <= mappings[x].size <= 2 * wanted)
        if size >= UNCACHED_BYTES:
            fitting = (x for x in sorted(fitting, key=lambda one: mappings[one].size))
        for buffer in fitting:
            del self._free[buffer]
            return buffer
        if size > _CHECKED_BYTES and size > (free := limits.free_memory()):
            raise MemoryError(
                f"A batch needs {format_size(size)} for one tensor, and {format_size(free)} of "
                "memory are free. Lower the batch size, num_workers or prefetch_factor."
            )
        if UNCACHED_BYTES <= size <= _ROOMY_BYTES:
            # Samples of many sizes then share one size of buffer, so the pool stops growing.
            roomy = min(2 * wanted, _ROOMY_BYTES)
            size = wanted = max([wanted, *(x.size for x in mappings.values() if x.size <= roomy)])
        with room_for_batch(wanted):
            file = File.unnamed(wanted)
            mapping = SharedMemory(file, wanted)
        mapping.populate(size)
        self._made += 1
        self._mappings[self._made] = mapping
        self._tell(NewBuffer(self._made, wanted, file))
        return self._made

    def _collect(self) -> None:
        while self._unleased:
            self._free[self._leased.pop(self._unleased.popleft())] = self._batches

    def take_back(self, reusable: Iterable[int], retired: Iterable[int]) -> None:
        for buffer in reusable:
            self._free[buffer] = self._batches
        for buffer in retired:
            del self._mappings[buffer]

    def trim(self, idle_batches: int = 0) -> None:
        """Free the buffers that have been unused for `idle_batches` batches."""
        for buffer, since in list(self._free.items()):
            if self._batches - since >= idle_batches:
                del self._free[buffer]
                self._mappings.pop(buffer).discard_pages()
                self._tell(DroppedBuffer(buffer))


class MappedBuffers:
    def __init__(self) -> None:
        self._mappings: dict[int, SharedMemory] = {}
        # Finalizers append to these from any thread, and at any point of `returns()`.
        self._reusable: deque[int] = deque()
        self._retired: deque[int] = deque()
        self._max_spare = 0
        forks.register(self)

    def add(self, new: NewBuffer) -> None:
        with room_for_batch(new.size):
            self._mappings[new.buffer] = SharedMemory(new.file, new.size)
        new.file.close()

    def drop(self, buffer: int) -> None:
        del self._mappings[buffer]

    def hold(self, batch: SerializedBatch, at_once: int = 0) -> dict[int, SharedMemory]:
        """Return the batch's buffers. Holding them keeps them valid even if the worker exits."""
        held = {buffer: self._mappings[buffer] for buffer in buffers_of(batch)}
        self._max_spare = max(self._max_spare, (_SPARE_BATCHES + at_once) * len(held))
        return held

    def open(self, batch: SerializedBatch, held: dict[int, SharedMemory]) -> Any:
        """Rebuild the batch. Each buffer returns to the worker when its last view is dropped."""
        return deserialize(batch, self.lease(held), shared=True)

    def lease(self, held: dict[int, SharedMemory]) -> dict[int, Any]:
        return {buffer: self._memory(buffer, held.pop(buffer)) for buffer in [*held]}

    def discard(self, batch: SerializedBatch) -> None:
        release(batch)
        self._reusable.extend(buffers_of(batch))

    def _memory(self, buffer: int, mapping: SharedMemory) -> Any:
        if len(_leased) >= MAX_LEASES:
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
        elif len(self._reusable) < self._max_spare:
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
        """Unmap the idle buffers. A leased buffer stays mapped until its lease ends."""
        self._mappings.clear()

    disown = close
