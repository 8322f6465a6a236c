"""Samples on their way from the worker that stole them to the batch's owner. Runs in workers."""

from typing import Any

import numpy as np
import torch

from stoker.fetch.interface import Samples
from stoker.transport.codec import Serializer
from stoker.transport.shared_blob import SharedBlob


class _ExactSerializer(Serializer):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is object or (issubclass(kind, np.ndarray) and kind is not np.ndarray):
            raise TypeError("its identity or its attributes would be lost on the way")
        if issubclass(kind, torch.Tensor) and (vars(value) or value.requires_grad):
            raise TypeError("its attributes or its gradient would be lost on the way")
        return super().reducer_override(value)


def pack(samples: Samples) -> SharedBlob:
    """Serialize stolen samples. Raise if the owner's collate could tell the copies apart."""
    return SharedBlob.of(_ExactSerializer().serialize(tuple(samples)))


def unpack(blob: SharedBlob) -> Samples:
    return Samples(*blob.open())
