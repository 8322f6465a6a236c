"""Pickles a spec as plain bytes, for workers on other machines.

`ship` runs in the trainer, and `unship` in each worker. The pickle is that of `packing.py`, except
that objects in this machine's shared memory are refused: a copy would silently stop being shared.
"""

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128

from stoker.introspect.exclusion import Target
from stoker.system.connections import is_socket
from stoker.system.memory import bytes_at
from stoker.transport import codec, packing
from stoker.transport.codec import SMALL_BYTES, Place, SerializedBatch, aligned_bytes
from stoker.transport.receiving import Bytes

_C_DATA = (ctypes.Array, ctypes.Structure, ctypes.c_int.__base__ or ctypes.c_int)
_REMEDY = (
    "Make it in each worker on first use (stoker.per_worker does that), {}or leave cluster= out."
)
_views: list[Bytes] = []


class RemotePayload(NamedTuple):
    batch: SerializedBatch
    copied: list[Bytes]
    """The batch's buffers. Each worker copies them, since it may write to them."""
    viewed: list[Bytes]
    """Buffers that workers read in place, so that a node holds only one copy."""
    modules: list[str]

    def digest(self) -> bytes:
        payload, places, *layout = self.batch
        total = xxh3_128(repr(layout).encode())
        for part in (payload, *places, *self.copied, *self.viewed):
            data: Any = repr(part).encode() if isinstance(part, tuple) else part
            total.update(len(data).to_bytes(8, "little"))
            total.update(data)
        return total.digest()


class _View(NamedTuple):
    place: int


def _view(place: int) -> memoryview:
    return _views[place].data.toreadonly()


def _why_not(value: Any) -> str | None:
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, (torch.Tensor, torch.UntypedStorage)):
        if value.device.type not in ("cpu", "meta"):
            return f"it is on this machine's {value.device.type} device (.cpu() gives a copy)"
        if value.is_shared():
            return "it is in this machine's shared memory (.clone() gives a copy that is not)"
    elif issubclass(kind, _C_DATA) and hasattr(value, "_wrapper"):
        return "it is a value in this machine's shared memory"
    elif is_socket(kind) or (
        package == "multiprocessing" and kind.__module__ != "multiprocessing.context"
    ):
        return f"a {kind.__name__} connects only the processes of one machine"
    elif package == "ray" and kind.__name__ in ("ObjectRef", "ActorHandle"):
        return f"a worker is forked from its actor, and cannot use Ray's {kind.__name__}"
    return None


class _RemoteSerializer(packing.SpecSerializer):
    def __init__(self, excluded: Iterable[Target]) -> None:
        super().__init__((), excluded)
        self.viewed: list[Bytes] = []

    def _in_place(self, memory: memoryview) -> _View:
        self.viewed.append(np.frombuffer(memory, np.uint8))
        return _View(len(self.viewed) - 1)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is _View:
            return _view, (value.place,)
        if (reducer := getattr(kind, "_stoker_ship", None)) is not None:
            self.recent.append(value)
            return reducer(value, self._in_place)
        if (reason := _why_not(value)) is not None:
            self.recent.append(value)
            raise TypeError(reason)
        return super().reducer_override(value)


def ship(
    content: object, roots: Mapping[str, Any], excluded: list[Target]
) -> tuple[RemotePayload, list[object]]:
    """Return the payload, and the objects whose memory it refers to, which must stay alive."""
    serializer = _RemoteSerializer(excluded)
    try:
        serialized = serializer.serialize(packing.Tokens(content))
    except Exception as error:
        raise packing.Unsendable(packing.blame(roots, serializer.recent, error, _REMEDY)) from error
    places: list[Place] = []
    copied: list[Bytes] = []
    for blob in serialized.blobs:
        if blob.size < SMALL_BYTES:
            places.append(blob.read())
        else:
            places.append((len(copied), 0, blob.size))
            copied.append(np.frombuffer(bytes_at(blob.address, blob.size), np.uint8))
    batch = serialized.payload, places, serialized.items, serialized.uses
    modules = serializer.modules
    return RemotePayload(batch, copied, serializer.viewed, modules), [
        serialized.blobs,
        *serializer.by_value,
    ]


def unship(payload: RemotePayload) -> Any:
    _views[:] = payload.viewed
    memory = {at: aligned_bytes(len(source)) for at, source in enumerate(payload.copied)}
    for at, source in enumerate(payload.copied):
        memory[at][:] = source
    return codec.deserialize(payload.batch, memory)
