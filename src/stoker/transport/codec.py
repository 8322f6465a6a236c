"""Pickling that keeps the bytes of tensors and arrays out of the pickle. Any process.

`serialize` returns a pickle and a list of blobs. The code that moves the blobs records where they
went in a `SerializedBatch`, and `deserialize` rebuilds the object over that memory. A
`SerializedBatch` is a plain tuple, because looking up a class is most of the cost of pickling
something small.

Aliasing is preserved exactly as by torch's pickling: tensors of one storage still share memory, and
nothing else does. Two arrays, or two storages, over the same bytes arrive as separate copies.
"""

import contextlib
import ctypes
import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.torch_internals import is_plain
from stoker.transport import slivers, tensors, tokens
from stoker.transport.tensors import CPU, Layout

SMALL_BYTES = 16 << 10
"""Data smaller than this is cheaper to copy through the message than to put in a shared buffer."""

ALIGNMENT = 64
"""The alignment of torch's allocator. Some kernels round differently at other alignments."""


class Blob(NamedTuple):
    """Bytes to be moved, and the object that keeps them alive."""

    address: int
    size: int
    owner: object

    @classmethod
    def of(cls, data: bytes) -> "Blob":
        return cls(np.frombuffer(data, np.uint8).ctypes.data, len(data), data)

    def read(self) -> bytes:
        return ctypes.string_at(self.address, self.size)


Item = tuple[int, Layout | Literal["storage", "array"] | bytes]
"""A blob's number, and what the blob holds: a tensor, a bare storage, or an array's bytes.

A tensor on a device has no blob. Its item holds torch's handle to the sender's memory, pickled.
"""

_NO_BLOB = -1


class Serialized(NamedTuple):
    payload: bytes
    blobs: list[Blob]
    items: list[Item]
    uses: list[int]
    """The items, in the order in which the pickle asks for them."""


Place = bytes | tuple[int, int, int]
"""The bytes themselves, or (buffer, offset, size)."""

SerializedBatch = tuple[Place, list[Place], list[Item], list[int]]
"""A `Serialized` whose payload and blobs have each been put in a buffer or in the message."""

_NO_BYTES = bytearray()


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    """Allocate private memory, aligned as torch aligns a tensor."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def _itself(item: object) -> object:
    return item


class _Placeholders:
    """Empty out-of-band buffers that take the place of tensors and storages in a pickle.

    When loading, pickle fetches each out-of-band buffer from a given list, and passes on whatever
    object it finds there.
    """

    def __init__(self) -> None:
        self.uses: list[int] = []
        self._made: dict[int, tuple[int, pickle.PickleBuffer]] = {}

    def make(self, item: int) -> pickle.PickleBuffer:
        placeholder = pickle.PickleBuffer(_NO_BYTES)
        self._made[id(placeholder)] = item, placeholder
        return placeholder

    def is_foreign(self, buffer: pickle.PickleBuffer) -> bool:
        if made := self._made.get(id(buffer)):
            self.uses.append(made[0])
        return made is None


class Serializer(pickle.Pickler):
    """Pickles what multiprocessing can, without moving any tensor into torch's shared memory."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._blobs: list[Blob] = []
        self._items: list[Any] = []
        self._blob_of: dict[torch.UntypedStorage, int] = {}
        self._slivers: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}  # keyed by item
        self._seen: dict[int, tuple[Any, torch.Tensor]] = {}
        self._placeholders = _Placeholders()
        super().__init__(self._file, 5, buffer_callback=self._placeholders.is_foreign)

    def serialize(self, value: Any) -> Serialized:
        self.dump(value)
        for storage, views in self._slivers.items():
            self._place_slivers(storage, views)
        return Serialized(self._file.getvalue(), self._blobs, self._items, self._placeholders.uses)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            if value.is_conj() and not value.requires_grad:
                return torch.conj, (value.conj(),)
            if (placeholder := self._swap(value)) is not value:
                return _itself, (placeholder,)
            if value.is_quantized:
                return NotImplemented
        elif kind is np.ndarray:
            return self._reduce_array(value)
        elif kind is torch.UntypedStorage and value.device == CPU:
            return _itself, (self._placeholder((self._whole(value), "storage")),)
        elif kind is torch.TypedStorage:
            return torch_internals.typed, (torch_internals.untyped(value), value.dtype)
        elif id(value) in tokens.adopted:
            return tokens.redeem, (tokens.adopted[id(value)][0],)
        reducer = torch_internals.process_reducers.get(kind)
        if reducer is None:
            return NotImplemented
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return _itself, (self._placeholder((_NO_BLOB, pickle.dumps(reducer(value)))),)
        return reducer(value)

    def _swap(self, tensor: torch.Tensor) -> Any:
        """Return a placeholder for the tensor, or the tensor itself if torch has to reduce it."""
        if (seen := self._seen.get(id(tensor))) is None:
            plain = is_plain(tensor) and tensor.is_leaf and self.moves(tensor)
            seen = self._seen[id(tensor)] = self._take_apart(tensor) if plain else tensor, tensor
        return seen[0]

    def moves(self, tensor: torch.Tensor) -> bool:
        """Return whether to copy the tensor's bytes. A subclass may share some tensors instead."""
        return True

    def _take_apart(self, tensor: torch.Tensor) -> pickle.PickleBuffer:
        if tensor.is_conj() or tensor.is_neg():
            grad = tensor.requires_grad
            tensor = tensor.detach().resolve_conj().resolve_neg().requires_grad_(grad)
        storage = tensor.untyped_storage()
        if self.is_sliver(tensor.nbytes, storage.nbytes()):
            self._slivers.setdefault(storage, {})[len(self._items)] = tensor
            return self._placeholder(None)  # filled in once all views of the storage are known
        return self._placeholder(self._in_storage(tensor, storage))

    def _in_storage(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> Item:
        offset, grad = int(tensor.storage_offset()), tensor.requires_grad
        return self._whole(storage), tensors.layout_of(tensor, offset, storage.nbytes(), grad)

    def _whole(self, storage: torch.UntypedStorage) -> int:
        if storage not in self._blob_of:
            self._blob_of[storage] = self._blob(storage.data_ptr(), storage.nbytes(), storage)
        return self._blob_of[storage]

    def _place_slivers(self, storage: torch.UntypedStorage, views: dict[int, torch.Tensor]) -> None:
        """Send only these small views' elements, and whatever else preserves their aliasing."""
        if storage in self._blob_of:
            for at, view in views.items():
                self._items[at] = self._in_storage(view, storage)
            return
        for group in slivers.overlapping(views):
            members = slivers.compacted([views[at] for at in group])
            starts, ends = zip(*map(slivers.span, members), strict=True)
            start = min(starts)
            if members[0].untyped_storage() is storage:
                # Each view's offset must be a whole number of its own elements.
                start -= (start - storage.data_ptr()) % max(x.itemsize for x in members)
            size = max(ends) - start
            blob = self._blob(start, size, members)
            for at, view, address in zip(group, members, starts, strict=True):
                offset = (address - start) // view.itemsize
                self._items[at] = (
                    blob,
                    tensors.layout_of(view, offset, size, views[at].requires_grad),
                )

    def is_sliver(self, size: int, storage_size: int) -> bool:
        return storage_size > 4 * size + 4096

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if array.nbytes < SMALL_BYTES or array.dtype.hasobject or not array.dtype.isnative:
            return array.__reduce__()  # the older protocol, whose arrays arrive writable
        if not array.flags.forc:
            array = np.ascontiguousarray(array)
        flat = self._placeholder((self._blob(array.ctypes.data, array.nbytes, array), "array"))
        order = "C" if array.flags.c_contiguous else "F"
        return np.ndarray, (array.shape, array.dtype, flat, 0, None, order)

    def _blob(self, address: int, size: int, owner: object) -> int:
        self._blobs.append(Blob(address, size, owner))
        return len(self._blobs) - 1

    def _placeholder(self, item: Item | None) -> pickle.PickleBuffer:
        self._items.append(item)
        return self._placeholders.make(len(self._items) - 1)


def serialize(value: object) -> Serialized:
    return _serialize_columns(value) or Serializer().serialize(value)


def _serialize_columns(batch: Any) -> Serialized | None:
    """Serialize a flat batch of tensors that each fill a storage, or return None for any other.

    Most batches are of this kind, and they can share one cached pickle.
    """
    kind: Any = type(batch)
    if kind is dict and set(map(type, batch)) == {str}:
        keys, columns = tuple(batch), batch.values()
    elif kind is list or kind is tuple:
        keys, columns = None, batch
    else:
        return None
    blobs: list[Blob] = []
    items: list[Item] = []
    for at, tensor in enumerate(columns):
        if type(tensor) is not torch.Tensor or (layout := tensors.common_layout(tensor)) is None:
            return None
        blobs.append(Blob(tensor.data_ptr(), tensor.nbytes, tensor))
        items.append((at, layout))
    if len({blob.address for blob in blobs}) < len(blobs):
        return None
    return Serialized(_skeleton(kind, keys, len(blobs)), blobs, items, list(range(len(blobs))))


@functools.lru_cache(64)
def _skeleton(kind: type, keys: tuple[str, ...] | None, count: int) -> bytes:
    placeholders = [pickle.PickleBuffer(_NO_BYTES) for _ in range(count)]
    batch = kind(placeholders if keys is None else zip(keys, placeholders, strict=True))
    return pickle.dumps(batch, 5, buffer_callback=lambda _buffer: False)


def size_of(serialized: Serialized) -> int:
    return len(serialized.payload) + sum([blob.size for blob in serialized.blobs])


def inline(serialized: Serialized) -> SerializedBatch:
    """Return a batch that carries all its bytes in the message."""
    return (
        serialized.payload,
        [blob.read() for blob in serialized.blobs],
        serialized.items,
        serialized.uses,
    )


def buffers_of(batch: SerializedBatch) -> set[int]:
    return {place[0] for place in (batch[0], *batch[1]) if not isinstance(place, bytes)}


def deserialize(batch: SerializedBatch, memory: Mapping[int, Any], *, shared: bool = False) -> Any:
    """Rebuild the object. `memory` holds each buffer that the batch names.

    Arrays are copied out of `shared` memory, or a process forked later could write to them.
    Tensors stay there, as torch's do.
    """
    payload, places, items, uses = batch
    aliases = len(items) > len(places)
    storages: dict[int, torch.UntypedStorage] = {}
    built: list[Any] = []
    for blob, layout in items:
        if isinstance(layout, bytes):
            built.append(_open_handle(layout))
            continue
        place = places[blob]
        if layout == "array":
            built.append(_array_bytes(place, memory, shared))
            continue
        tensor = None if layout == "storage" or aliases else _whole_tensor(place, layout, memory)
        if tensor is not None:
            built.append(tensor)
            continue
        if blob not in storages:
            storages[blob] = _storage(place, memory)
        storage = storages[blob]
        built.append(storage if layout == "storage" else tensors.laid_out(storage, layout))
    pickled: Any = payload
    if not isinstance(payload, bytes):
        buffer, offset, size = payload
        pickled = memoryview(memory[buffer])[offset : offset + size]
    return pickle.loads(pickled, buffers=[built[use] for use in uses])


def _open_handle(handle: bytes) -> Any:
    rebuild, arguments = pickle.loads(handle)
    return rebuild(*arguments)


def release(batch: SerializedBatch) -> None:
    """Let the sender free the device memory of a batch that will never be deserialized.

    torch keeps a shared CUDA tensor's memory until the receiver has opened its handle and dropped
    the tensor.
    """
    for _, layout in batch[2]:
        if isinstance(layout, bytes):
            with contextlib.suppress(RuntimeError):  # the sender has ended, and its memory with it
                _open_handle(layout)


def _array_bytes(place: Place, memory: Mapping[int, Any], shared: bool) -> np.ndarray[Any, Any]:
    if isinstance(place, bytes):
        return np.frombuffer(place, np.uint8).copy()
    flat = np.frombuffer(memory[place[0]], np.uint8, place[2], place[1])
    return flat.copy() if shared else flat


def _whole_tensor(place: Place, layout: Layout, memory: Mapping[int, Any]) -> torch.Tensor | None:
    if isinstance(place, bytes):
        return tensors.copied_from(place, layout)
    return tensors.filling(memory[place[0]], place[1], layout)


def _storage(place: Place, memory: Mapping[int, Any]) -> torch.UntypedStorage:
    if isinstance(place, bytes):
        storage = torch.UntypedStorage(len(place), device=CPU)
        ctypes.memmove(storage.data_ptr(), place, len(place))
        return storage
    return tensors.storage_over(memory[place[0]], place[1], place[2])


Indices = list[int] | SerializedBatch
"""A sampler's indices, in the form in which they are sent to a worker."""


def pack_indices(indices: Any, serialize: Callable[[object], Serialized]) -> Indices:
    if type(indices) is list and set(map(type, indices)) == {int}:
        return indices.copy()
    return inline(serialize(indices))


def unpack_indices(indices: Indices) -> Any:
    return indices if isinstance(indices, list) else deserialize(indices, {})
