"""A serialized object in a file of its own, for what is sent once and not recycled. Any process."""

from typing import Any, NamedTuple

from stoker.system.memory import File, SharedMemory
from stoker.transport import codec
from stoker.transport.codec import SMALL_BYTES, Blob, Place, Serialized, SerializedBatch
from stoker.transport.tensors import lease


class SharedBlob(NamedTuple):
    batch: SerializedBatch
    file: File | None
    size: int

    @classmethod
    def of(cls, serialized: Serialized) -> "SharedBlob":
        blobs = [*serialized.blobs, Blob.of(serialized.payload)]
        size = sum(codec.aligned(blob.size) for blob in blobs)
        if size < 2 * SMALL_BYTES:
            return cls(codec.inline(serialized), None, 0)
        file, offset = File.unnamed(size), 0
        places: list[Place] = []
        for blob in blobs:
            if blob.size:
                file.write(blob.address, blob.size, offset)
            places.append((0, offset, blob.size) if blob.size else b"")
            offset += codec.aligned(blob.size)
        return cls((places.pop(), places, serialized.items, serialized.uses), file, size)

    def open(self, *, private: bool = False) -> Any:
        """Rebuild the object. With `private`, the pages are copy-on-write."""
        if self.file is None:
            return codec.deserialize(self.batch, {})
        mapping = SharedMemory(self.file, self.size, private=private, touch=not private)
        return codec.deserialize(self.batch, {0: lease(mapping)}, shared=not private)
