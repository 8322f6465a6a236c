"""A running digest of a stream's batches, against which a replay is checked. Any process.

Equal batches give equal digests in every process. No batch is changed, and the user's own pickling
code does not run. Saved states rely on these digests: a change makes their epochs start afresh.
"""

import ctypes
import dataclasses
import itertools
import pickle
from collections import UserDict
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from stoker import torch_internals
from stoker.introspect import walk
from stoker.introspect.fingerprints import Contents

_PARTIAL = "?"  # ends the digest of batches that could not be read whole
_MAX_PARTS = 32
_Memory = ctypes.c_char * (1 << 46)  # one type for every size: a view of it is cut to length
_LEAVES = (type(None), int, float, str, bytes, np.generic, np.ndarray, torch.Tensor)


def is_whole(digest: str | None) -> bool:
    """Return whether the digest covers everything in its batches."""
    return digest is not None and not digest.endswith(_PARTIAL)


def extend(digest: str | None, batch: Any) -> str:
    """Return the digest of the batches behind `digest`, followed by `batch`."""
    sink = _Sink(digest or "")
    pickler = _Contents(sink, protocol=5)
    pickler.sink, pickler.fast = sink, True  # no memo, which would depend on objects' identities
    try:
        pickler.dump(batch)
    except Exception:  # a cycle, or a tensor with no memory of its own
        sink.is_partial = True
    return sink.hash.hexdigest() + _PARTIAL * sink.is_partial


class _Sink:
    def __init__(self, digest: str) -> None:
        self.hash = xxh3_64(digest.encode())
        self.write = self.hash.update
        self.is_partial = digest.endswith(_PARTIAL)


class _Contents(pickle.Pickler):
    """Walks built-in values at C speed, and reduces every other object to its contents."""

    sink: _Sink

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is list else (list, (self._contents(value),))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            if array.dtype.hasobject or array.dtype.names:  # pointers, or padding
                return array.tolist()
            self.sink.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            return array.shape
        if isinstance(value, PurePath):
            return str(value)
        if (base := walk.container_type(value)) is not None:
            return list(dict.items(value) if base is dict else base.__iter__(value))
        attributes = walk.attributes(value)
        if type(pixels := attributes.get("_im", attributes.get("im"))).__name__ == "ImagingCore":
            return [Contents().pixels(pixels)]
        if isinstance(value, UserDict):
            return attributes.get("data")
        if dataclasses.is_dataclass(value):
            return attributes
        # Any other object may lead to the whole dataset, so only small ones are followed.
        is_small = len(list(itertools.islice(walk.walk({"": value}), _MAX_PARTS))) < _MAX_PARTS
        leaves = {name: x for name, x in attributes.items() if is_small or isinstance(x, _LEAVES)}
        self.sink.is_partial |= not leaves or len(leaves) < len(attributes)
        return leaves

    def _tensor(self, tensor: torch.Tensor) -> Any:
        """Hash the memory by its address, since `numpy()` would forbid resizing the storage."""
        # Reading a GPU's memory would make the loop wait for the device.
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_quantized
        if tensor.is_cpu and (tensor.is_nested or tensor.layout is not torch.strided):
            return torch_internals.dense_parts(tensor)
        if not is_plain:
            self.sink.is_partial = True
            return None
        dense = tensor.contiguous()
        address, size = dense.data_ptr(), dense.nbytes
        self.sink.is_partial |= size > 0 and not address
        if address:
            self.sink.write(memoryview(_Memory.from_address(address))[:size])
        return tuple(dense.shape)
