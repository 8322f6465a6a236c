"""Pickling that sets the bytes of tensors and arrays aside. Any process.

`freeze` gives a pickle and a list of blobs. Whoever moves the blobs records where they went in a
`Parcel`, and `thaw` rebuilds the object over that memory.
"""

import ctypes
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.transport.tensors import CPU, array_over, is_plain, storage_over, tensor_over

SMALL_BYTES = 16 << 10
"""Below this, a copy through the message is cheaper than a shared buffer."""

ALIGNMENT = 64
"""As torch's allocator aligns. Some kernels round differently at other alignments."""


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


class Frozen(NamedTuple):
    payload: bytes
    blobs: list[Blob]
    uses: list[int]
    """For each storage that the pickle asks for in turn, its place in `blobs`."""


Place = bytes | tuple[int, int, int]
"""The bytes themselves, or (buffer, offset, size)."""

Parcel = tuple[Place, list[Place], list[int]]
"""A `Frozen` whose payload and blobs have been given places."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _itself(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage


# Pickle fetches each out-of-band buffer from a list given at loading, and passes on whatever
# object it finds there. So this stands for a storage, and `thaw` supplies the real one.
_STORAGE = pickle.PickleBuffer(bytearray())


class Freezer(pickle.Pickler):
    """Pickles what multiprocessing can, without moving any tensor into torch's shared memory."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._blobs: list[Blob] = []
        self._uses: list[int] = []
        self._known: dict[tuple[int, int], int] = {}
        super().__init__(self._file, 5, buffer_callback=_is_foreign)

    def freeze(self, value: object) -> Frozen:
        self.dump(value)
        return Frozen(self._file.getvalue(), self._blobs, self._uses)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            return self.reduce_tensor(value)
        if kind is np.ndarray:
            return self.reduce_array(value)
        if kind is torch.UntypedStorage and value.device == CPU:
            return self.reduce_storage(value)
        if kind is torch.TypedStorage:
            return torch_internals.typed, (torch_internals.untyped(value), value.dtype)
        reducer = torch_internals.process_reducers.get(kind)
        return NotImplemented if reducer is None else reducer(value)

    def _set_aside(self, address: int, size: int, owner: object) -> pickle.PickleBuffer:
        place = self._known.setdefault((address, size), len(self._blobs))
        if place == len(self._blobs):
            self._blobs.append(Blob(address, size, owner))
        self._uses.append(place)
        return _STORAGE

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        return _itself, (self._set_aside(storage.data_ptr(), storage.nbytes(), storage),)

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_quantized:
            return NotImplemented
        grad = tensor.requires_grad
        if not is_plain(tensor) or (grad and not tensor.is_leaf):
            return torch_internals.reduce_for_process(tensor)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        address, size, offset = storage.data_ptr(), storage.nbytes(), tensor.storage_offset()
        # A view keeps its storage, strides and aliases, unless it is a small part of something
        # big, such as one row of the dataset. Then only its own elements travel.
        if size > 4 * tensor.nbytes + 4096 and (address, size) not in self._known:
            if not tensor.is_contiguous():
                tensor = tensor.detach().clone()
            address, size, offset = tensor.data_ptr(), tensor.nbytes, 0
        stand_in = self._set_aside(address, size, tensor)
        shape = tuple(tensor.shape)
        return tensor_over, (stand_in, tensor.dtype, offset, shape, tensor.stride(), grad)

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if array.nbytes < SMALL_BYTES or array.dtype.hasobject or not array.dtype.isnative:
            return array.__reduce__()  # the older protocol, whose arrays arrive writable
        if not array.flags.forc:
            array = np.ascontiguousarray(array)
        stand_in = self._set_aside(array.ctypes.data, array.nbytes, array)
        return array_over, (stand_in, array.dtype, array.shape, not array.flags.c_contiguous)


def _is_foreign(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _STORAGE


def freeze(value: object) -> Frozen:
    return Freezer().freeze(value)


def inline(frozen: Frozen) -> Parcel:
    """A parcel that carries all its bytes."""
    return frozen.payload, [blob.read() for blob in frozen.blobs], frozen.uses


def buffers_of(parcel: Parcel) -> set[int]:
    return {place[0] for place in (parcel[0], *parcel[1]) if not isinstance(place, bytes)}


def thaw(parcel: Parcel, memory: Mapping[int, Any]) -> Any:
    """Rebuild the object. `memory` holds each buffer that the parcel names."""
    payload, places, uses = parcel
    storages = []
    for place in places:
        if isinstance(place, bytes):
            storage = torch.UntypedStorage(len(place), device=CPU)
            ctypes.memmove(storage.data_ptr(), place, len(place))
        else:
            storage = storage_over(memory[place[0]], place[1], place[2])
        storages.append(storage)
    if not isinstance(payload, bytes):
        buffer, offset, size = payload
        payload = memoryview(memory[buffer])[offset : offset + size]  # type: ignore[assignment]
    return pickle.loads(payload, buffers=[storages[use] for use in uses])  # type: ignore[arg-type]
