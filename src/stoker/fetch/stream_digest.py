"""A digest of a stream's first samples, to see whether two workers read the same. In a worker."""

import pickle
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_hexdigest

_SAMPLES = 16
_MAX_BYTES = 64 << 20
_MIN_DISTINCT = 4
"""Shards of constant data, or of a few values in turn, may begin alike without being copies."""


class _SizedHash:
    def __init__(self) -> None:
        self.hash, self.size = xxh3_64(), 0

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.hash.update(view)
        self.size += len(view)


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # A tensor's own pickle holds its storage's address, and all that it is a view of.
        raw = value.detach().reshape(-1).contiguous().view(torch.uint8)
        return tuple, ((str(value.dtype), tuple(value.shape), np.from_dlpack(raw)),)


class StreamDigest:
    def __init__(self) -> None:
        self.done = False
        self._digests: list[int] = []
        self._sink = _SizedHash()

    def see(self, samples: list[Any], *, ended: bool) -> None:
        for sample in samples:
            if self.done:
                return
            self._sink.hash.reset()
            try:
                _ByValue(self._sink, protocol=5).dump(sample)
            except Exception:
                self._digests, self.done = [], True
                return
            self._digests.append(self._sink.hash.intdigest())
            self.done = len(self._digests) == _SAMPLES or self._sink.size > _MAX_BYTES
        self.done |= ended

    def digest(self) -> str | None:
        """Return the digest, or None if the samples are too alike to tell streams apart."""
        if len(set(self._digests)) < _MIN_DISTINCT:
            return None
        return xxh3_64_hexdigest(repr(self._digests).encode())
