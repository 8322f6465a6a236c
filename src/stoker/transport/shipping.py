"""A job as plain bytes, for workers on other machines.

`ship` runs in the trainer, and `unship` in each worker. It is `packing.py`'s pickle, but for what
lives in one machine's memory: a copy of that would silently stop being shared, so it is refused.
"""

import ctypes
import socket
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128

from stoker.introspect.exclusion import Target
from stoker.system.memory import bytes_at
from stoker.transport import codec, packing
from stoker.transport.codec import SMALL_BYTES, Parcel, Place, aligned_bytes
from stoker.transport.receiving import Bytes

_C_DATA = (ctypes.Array, ctypes.Structure, ctypes.c_int.__base__ or ctypes.c_int)
_REMEDY = (
    "Make it in each worker on first use (stoker.per_worker does that), {}or leave cluster= out."
)
_views: list[Bytes] = []


class Shipment(NamedTuple):
    parcel: Parcel
    copied: list[Bytes]
    """The parcel's buffers. Each worker copies them, since it may write to them."""
    viewed: list[Bytes]
    """Read where they lie, so that a node holds them once."""
    modules: list[str]

    def digest(self) -> bytes:
        payload, places, *layout = self.parcel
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
    elif issubclass(kind, socket.socket) or (
        package == "multiprocessing" and kind.__module__ != "multiprocessing.context"
    ):
        return f"a {kind.__name__} connects only the processes of one machine"
    elif package == "ray" and kind.__name__ in ("ObjectRef", "ActorHandle"):
        return f"a worker is forked from its actor, and cannot use Ray's {kind.__name__}"
    return None


class _ShipFreezer(packing.JobFreezer):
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
        if (own_way := getattr(kind, "_stoker_ship", None)) is not None:
            self.recent.append(value)
            return own_way(value, self._in_place)
        if (reason := _why_not(value)) is not None:
            self.recent.append(value)
            raise TypeError(reason)
        return super().reducer_override(value)


def ship(
    content: object, roots: Mapping[str, Any], excluded: list[Target]
) -> tuple[Shipment, list[object]]:
    """The shipment, and what must stay alive while it is in use, since it copies nothing."""
    freezer = _ShipFreezer(excluded)
    try:
        frozen = freezer.freeze(packing.Tokens(content))
    except Exception as error:
        raise packing.Unsendable(packing.blame(roots, freezer.recent, error, _REMEDY)) from error
    places: list[Place] = []
    copied: list[Bytes] = []
    for blob in frozen.blobs:
        if blob.size < SMALL_BYTES:
            places.append(blob.read())
        else:
            places.append((len(copied), 0, blob.size))
            copied.append(np.frombuffer(bytes_at(blob.address, blob.size), np.uint8))
    parcel = frozen.payload, places, frozen.items, frozen.uses
    modules = sorted(freezer.modules - {"__main__", "__mp_main__", None})
    return Shipment(parcel, copied, freezer.viewed, modules), [frozen.blobs, *freezer.by_value]


def unship(shipment: Shipment) -> Any:
    _views[:] = shipment.viewed
    memory = {at: aligned_bytes(len(source)) for at, source in enumerate(shipment.copied)}
    for at, source in enumerate(shipment.copied):
        memory[at][:] = source
    return codec.thaw(shipment.parcel, memory)
